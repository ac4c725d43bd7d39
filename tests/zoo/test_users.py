"""The manual's page on other libraries, the examples that need those, and what is fused."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxpad
from tests import manual
from tests.support import ROOT, assert_close, normal
from tests.zoo import in_jax, in_torch
from tests.zoo.model import load
from tests.zoo.test_zoo import pytestmark  # noqa: F401

FUSED, SUMS, SCALE = "fused into the layer before it", "sums over positions", "a scale for each"


def test_the_page():
    load("torchax")
    manual.run(in_torch.PAGE, downloads=False)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_the_recipe_for_recurrent_layers(kind, options):
    torch, x = load("torch"), normal((7, 2, 3))
    layer = getattr(torch.nn, kind)(3, 4, **options)
    expected = jax.tree.map(lambda t: t.detach().numpy(), layer(torch.tensor(x)))
    f = in_torch.recipes()["from_torch"](layer)
    assert_close(jax.jit(f)(x), expected)
    assert "scan" in str(jax.make_jaxpr(f)(x))


@pytest.mark.parametrize(
    "call", [["stream_gpt2", "--tokens", "8"], ["tile_resnet", "--side", "700"]], ids=lambda c: c[0]
)
def test_example(call, tmp_path):
    load("torchax")
    command = [sys.executable, ROOT / "examples" / f"{call[0]}.py", *call[1:]]
    assert ": match" in subprocess.check_output(command, text=True, cwd=tmp_path)


def in_pytorch(*names):
    nn = load("torch.nn")
    kinds = {"batch": lambda: nn.BatchNorm2d(32), "group": lambda: nn.GroupNorm(4, 32)}
    kinds |= {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "mish": nn.Mish}

    def build():
        return nn.Sequential(nn.Conv2d(8, 32, 3), *(kinds[name]() for name in names))

    return in_torch.from_torch(build, (2, 8, 18, 18), (), 0)[:2]


def in_keras(*names):
    def build(keras):
        layers = keras.layers
        kinds = {"batch": layers.BatchNormalization(), "group": layers.GroupNormalization(4)}
        others = (kinds.get(name) or layers.Activation(name) for name in names)
        return keras.Sequential([keras.Input((18, 18, 8)), layers.Conv2D(32, 3), *others])

    return in_jax.from_keras(build, (2, 18, 18, 8), (), 0)[:2]


def in_equinox(*names):
    eqx = load("equinox")
    conv = eqx.nn.Conv2d(8, 32, 3, key=in_jax.KEY)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(32, "b", mode="ema", inference=True)
    kinds = {"batch": lambda x: norm(x, state)[0], "group": eqx.nn.GroupNorm(4, 32)}
    layers = (eqx.nn.Lambda(kinds.get(name) or getattr(jax.nn, name)) for name in names)
    return jax.vmap(eqx.nn.Sequential([conv, *layers])), normal((2, 8, 18, 18))


def replacements(f, x):
    fast = jaxpad.accelerate(f)
    assert_close(jax.jit(fast)(x), jax.jit(f)(x), 1e-4)
    return [finding.replacement or "" for finding in fast.explain(x)]


@pytest.mark.parametrize("build", [in_pytorch, in_keras, in_equinox])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "mish"])
def test_a_batch_norm_and_an_activation_are_fused(build, activation):
    f, x = build("batch", activation)
    assert replacements(f, x).count(FUSED) == 1
    program = jax.make_jaxpr(jaxpad.accelerate(f))(x)
    on_grids = {e.primitive.name for e in program.eqns if e.outvars[0].aval.size == 2 * 32 * 16**2}
    assert on_grids <= {"jaxpad_fused", "copy", "reduce_sum"}  # The last two do nothing.


@pytest.mark.parametrize("build", [in_pytorch, in_keras, in_equinox])
def test_a_group_norm_is_found(build):
    found = replacements(*build("group"))
    assert SUMS in found and any(SCALE in name for name in found)


def test_a_dense_layer_of_equinox_is_fused():
    eqx = load("equinox")
    mlp = eqx.nn.MLP(16, 16, 32, 2, jax.nn.gelu, key=in_jax.KEY)
    found = replacements(jax.vmap(jax.vmap(mlp)), np.asarray(normal((2, 24, 16))))
    assert found.count("a dense layer, with its bias") == 3
    assert found.count(FUSED) == 2
