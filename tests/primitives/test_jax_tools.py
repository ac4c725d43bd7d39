"""JAX's own tools see the layers as they see lax's. test_transforms.py tries every operation."""

import pickle
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, serialize_executable

import jaxpad
import jaxpad.linen
from tests.operations import KERNEL, OPERATIONS, X
from tests.support import assert_close, back_end, kernels_in, python, signal

CONVOLUTIONS = [name for name in OPERATIONS if "conv" in name or name == "stream"]


def products(function, platform="cuda"):
    gradient = jax.value_and_grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), (0, 1))
    text = jax.jit(gradient).trace(X, KERNEL).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)


@pytest.mark.quick(9)
@pytest.mark.parametrize("layer", CONVOLUTIONS)
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_a_precision_set_inside_jit_reaches_every_product(layer, platform):
    def exact(x, kernel):
        with jax.default_matmul_precision("highest"):
            return OPERATIONS[layer](x, kernel)

    with jax.default_matmul_precision(None), jaxpad.limit_cpu_kernels("jax"):
        assert all("HIGHEST" in line for line in products(exact, platform))
        assert not any("HIGHEST" in line for line in products(OPERATIONS[layer], platform))


@pytest.mark.parametrize("function", [jaxpad.conv, jaxpad.conv_transpose])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_precision_argument_reaches_every_product(function, platform, groups):
    def layer(x, kernel):
        return function(x, kernel[:, :, ::groups], 3, feature_group_count=groups, precision="HIGH")

    with jaxpad.limit_cpu_kernels("jax"):
        lines = products(layer, platform)
    assert len(lines) >= 3 and all(re.search(r"HIGH\b.*HIGH\b", line) for line in lines)


@pytest.mark.parametrize(
    "function",
    [
        partial(jaxpad.avg_pool, window_shape=(2,)),
        partial(jaxpad.resize, size=(1,)),
        partial(jaxpad.conv, kernel=np.ones((2, 1, 1), "f"), padding="VALID"),
        partial(jaxpad.conv_transpose, kernel=np.ones((2, 1, 1), "f")),
        lambda x: jaxpad.ragged.avg_pool(x, [2], (2,))[0],
    ],
)
def test_checkify_reports_a_sum_of_both_infinities(function, path):
    checked = jax.jit(checkify.checkify(function, checkify.nan_checks))
    assert "nan generated" in checked(signal([np.inf, -np.inf]))[0].get()


@pytest.mark.parametrize("function", [jaxpad.conv, jaxpad.conv_transpose])
@pytest.mark.parametrize(("policy", "runs"), [("dots_saveable", 1), ("nothing_saveable", 2)])
def test_a_checkpoint_policy_decides_whether_a_convolution_runs_again(function, policy, runs):
    saved = jax.checkpoint(
        lambda kernel: jnp.sin(function(X, kernel)).sum(),
        policy=getattr(jax.checkpoint_policies, policy),
    )
    text = str(jax.make_jaxpr(jax.value_and_grad(saved))(KERNEL))
    assert len(re.findall(r"= jaxpad_conv(?:_transpose)?\[", text)) == runs


@pytest.mark.parametrize("forms", ["cpu", "gpu"])
def test_the_cost_is_about_that_of_lax(forms, on_the_cpu):
    def flops(function):
        return jax.jit(function).lower(X, KERNEL).cost_analysis()["flops"]

    numbers = ("NHWC", "HWIO", "NHWC")
    plain = partial(lax.conv_general_dilated, window_strides=(1, 1), padding="SAME")
    with back_end(forms):
        assert flops(jaxpad.conv) == pytest.approx(
            flops(partial(plain, dimension_numbers=numbers)), 0.1
        )


def test_tabulate_counts_without_the_kernels(on_the_cpu):
    def table(layer):
        text = nn.tabulate(layer, jax.random.key(0), compute_flops=True)(X)
        return int(re.search(r"\D (\d{4,}) ", text)[1])

    with jaxpad.limit_cpu_kernels("jax"):
        assert table(jaxpad.linen.Conv(4, (3, 3))) == pytest.approx(table(nn.Conv(4, (3, 3))), 0.1)


def test_a_serialized_program_runs_in_a_new_process(tmp_path):
    program = jax.jit(lambda x: jaxpad.max_pool(jaxpad.conv(x, KERNEL), (2, 2))).lower(X).compile()
    (tmp_path / "program").write_bytes(pickle.dumps((serialize_executable.serialize(program), X)))
    code = f"""
import pickle, jaxpad, jax
from jax.experimental.serialize_executable import deserialize_and_load
jax.config.update("jax_num_cpu_devices", 8)  # An error, had the import started a back end.
saved, x = pickle.load(open({str(tmp_path / "program")!r}, "rb"))
print(deserialize_and_load(*saved, execution_devices=jax.devices()[:1])(x).max())
"""
    result = python(code)
    assert result.stdout.strip() == str(program(X).max()), result.stderr


@pytest.mark.parametrize("name", [*CONVOLUTIONS, "cubic resize", "adaptive avg pool"])
@pytest.mark.parametrize("preset", ["TF32_TF32_F32", "BF16_BF16_F32_X6"])
def test_a_dot_algorithm_as_the_default_precision_runs_as_in_lax(name, preset, path, on_the_cpu):
    def step():
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(OPERATIONS[name](*a)).sum(), (0, 1)))

    with jax.default_matmul_precision(preset):
        results, kernels = step()(X, KERNEL), kernels_in(step().lower(X, KERNEL))
    assert_close(results, step()(X, KERNEL), 1e-4)
    assert len(kernels) == len(kernels_in(step().lower(X, KERNEL)))
