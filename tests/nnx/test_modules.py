import inspect

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import linen, torchlike
from tests.support import assert_close, normal

# Flax 0.12.12 cannot import its own NNX beside JAX 0.12.2.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
from jaxpad.nnx import ConvTranspose  # noqa: E402

X = normal((2, 7, 6, 4))


def test_has_flax_arguments_in_order():
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(module.__init__).parameters.values()
        ]
        for module in (ConvTranspose, nnx.ConvTranspose)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2, "bias_init": nnx.initializers.normal(1)},
        {"strides": (3, 1), "padding": "VALID", "use_bias": False, "transpose_kernel": True},
        {"kernel_dilation": 2, "mask": jnp.float32(normal((3, 2, 4, 5)) > 0)},
    ],
)
def test_swapping_keeps_state_values_and_gradients(options):
    @nnx.jit
    def step(layer):
        return layer(X), nnx.to_pure_dict(nnx.grad(lambda layer: jnp.sin(layer(X)).sum())(layer))

    ours, theirs = (
        module(4, 5, (3, 2), **options, rngs=nnx.Rngs(0))
        for module in (ConvTranspose, nnx.ConvTranspose)
    )
    chex.assert_trees_all_equal(*(nnx.to_pure_dict(nnx.state(layer)) for layer in (ours, theirs)))
    assert_close(step(ours), step(theirs), 1e-4)


def test_added_arguments():
    options = {"padding": 1, "feature_group_count": 2, "channels_first": True}
    layer = ConvTranspose(4, 6, [3, 3], [2, 2], output_padding=1, **options, rngs=nnx.Rngs(0))
    x = np.moveaxis(X, -1, 1)
    expected = jaxpad.conv_transpose(x, layer.kernel[...], 2, output_padding=1, **options)
    assert_close(layer(x), expected)
    assert_close(layer(x, output_size=(13, 11)), expected[..., :13, :11])


def test_modules_without_parameters_work_as_they_are():
    model = nnx.Sequential(
        linen.Pad([1, 1], "reflect"),
        ConvTranspose(4, 3, (2, 2), 2, rngs=nnx.Rngs(0)),
        torchlike.MaxPool2d(2, channels_first=False),
        linen.FractionalMaxPool((2, 2), (5, 5)),
    )
    y = nnx.jit(lambda model, rngs: model(X, rngs=rngs))(model, nnx.Rngs(1))
    chex.assert_shape(y, (2, 5, 5, 3))
    gradients = nnx.grad(lambda model: model(X, rngs=nnx.Rngs(1)).sum())(model)
    assert_close(gradients["layers"][1]["bias"][...], np.full(3, 50))


def test_errors_name_the_layer():
    with pytest.raises(ValueError, match="ConvTranspose: out_features must be at least 1, got 0"):
        ConvTranspose(4, 0, 3, rngs=nnx.Rngs(0))


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d"])
def test_the_attributes_are_pytorchs(name):
    import torch

    arguments, options = (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2, "bias": None}
    ours = getattr(jaxpad.nnx, name)(*arguments, **options, rngs=nnx.Rngs(0))
    theirs = getattr(torch.nn, name)(*arguments, **options)
    for attribute in {*theirs.__constants__, "transposed", "bias"}:
        assert getattr(ours, attribute) == getattr(theirs, attribute), attribute


def test_none_turns_a_bias_off():
    for layer in jaxpad.nnx.Conv, jaxpad.nnx.ConvTranspose:
        assert layer(2, 3, 3, use_bias=None, rngs=nnx.Rngs(0)).bias is None


def test_weight_norm_that_would_miss_the_weight_is_an_error():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"PathContains\('weight'\)"):
        nnx.WeightNorm(jaxpad.nnx.Conv1d(4, 2, 3, rngs=rngs), rngs=rngs)(normal((1, 4, 5)))
