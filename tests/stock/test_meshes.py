"""Every operation between two convolutions, under every split of a 2 x 2 mesh."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxpad
from tests.operations import KERNEL, OPERATIONS
from tests.support import assert_close, back_end, cpu_mesh, normal

SPLITS = {
    f"{'NHWC'[a]}{'NHWC'[b]}": jax.P(*({a: "a", b: "b"}.get(axis) for axis in range(4)))
    for a, b in itertools.combinations(range(4), 2)
}
PADS = {
    f"{mode} pad": lambda x, _, mode=mode: jaxpad.pad(x, (1, 1), mode=mode)
    for mode in ("reflect", "symmetric", "wrap", "pole_symmetric")
}
LAYERS = OPERATIONS | PADS
LAYERS["stride 1"] = lambda x, kernel: jaxpad.conv_transpose(x, kernel, 1)
LAYERS["conv, stride 1"] = lambda x, kernel: jaxpad.conv(x, kernel, mode="reflect")
LAYERS["circular stride 2"] = lambda x, kernel: jaxpad.conv_transpose(x, kernel, 2, "CIRCULAR")


def convolve(x, kernel, padding, size=3):
    kernel = jnp.resize(kernel, (size, size, x.shape[-1], 4))[: x.shape[1], : x.shape[2]]
    return lax.conv_general_dilated(
        x, kernel, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC")
    )


def gradients_on(mesh, spec, loss, x, *kernels):
    x = jax.device_put(x, NamedSharding(mesh, spec))
    return jax.jit(jax.value_and_grad(loss, range(1 + len(kernels))))(x, *kernels)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_between_two_convolutions(name):
    @functools.cache
    def gradients(size):
        def loss(x, before, kernel, after):
            y = LAYERS[name](convolve(x, before, "SAME", size), kernel)
            # lax alone is wrong for a VALID window that is wider than a shard.
            padding = "VALID" if y.shape[1] > 4 else "SAME"
            return jnp.square(convolve(y, after, padding, size)).mean()

        return jax.jit(jax.value_and_grad(loss, range(4)))

    x, *kernels = normal((2, 8, 12, 4)), KERNEL[::-1] / 2, KERNEL, KERNEL[:, ::-1] / 2
    mesh = cpu_mesh({"a": 2, "b": 2}, AxisType.Auto)
    for split, spec in SPLITS.items():
        # With a spatial axis and the channels split, a wider window is wrong in lax alone.
        run = gradients(1 if split in ("HC", "WC") else 3)
        actual = run(jax.device_put(x, NamedSharding(mesh, spec)), *kernels)
        chex.assert_trees_all_close(
            *jax.device_get((actual, run(x, *kernels))), rtol=1e-4, atol=1e-4, custom_message=split
        )


@pytest.mark.parametrize("mode", ["reflect", "edge", "symmetric", "wrap"])
def test_a_pad_does_not_double_the_next_kernel_gradient(mode, path):
    def loss(x, kernel):
        y = jaxpad.pad(x, (1, 1), mode=mode)
        return jnp.square(convolve(y, kernel, "VALID")[..., 0]).sum()

    mesh, ones = cpu_mesh({"a": 2, "b": 2}, AxisType.Auto), np.ones((3, 3, 1, 4), np.float32)
    x = np.ones((2, 16, 32, 1), np.float32)
    _, (_, gradient) = gradients_on(mesh, SPLITS["HW"], loss, x, ones)
    np.testing.assert_array_equal(gradient[..., 0], 18432)


@pytest.mark.quick(4)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((2, 8, 12, 4), 3, "SAME"),  # lax doubles the kernel's gradient.
        ((2, 4, 4, 4), 4, "VALID"),  # The window is wider than a shard.
        ((2, 8, 12, 8), 3, "SAME"),  # These two grids could be taken for kernels.
        ((2, 4, 4, 8), 4, "VALID"),
    ],
)
def test_an_accelerators_convolutions_are_right_on_an_automatic_mesh(split, shape, window, padding):
    def loss(x, first, second, third):
        x = jaxpad.conv(x, first[:, :, :1], feature_group_count=channels)
        x = jaxpad.conv(jaxpad.conv(x, first), second, padding=padding)
        return jnp.square(jaxpad.conv_transpose(x, third, 2)).mean()

    channels, step = shape[-1], jax.value_and_grad(loss, range(4))
    arrays = normal(shape), *(normal((k, k, channels, channels), k) / 6 for k in (3, window, 2))
    sharding = NamedSharding(cpu_mesh({"a": 2, "b": 2}, AxisType.Auto), SPLITS[split])
    with back_end("gpu"):
        placed = jax.jit(step)(jax.device_put(arrays[0], sharding), *arrays[1:])
        declared = jax.jit(step, in_shardings=(sharding, None, None, None))(*arrays)
    assert_close([placed, declared], [jax.jit(step)(*arrays)] * 2, 1e-4)


@pytest.mark.parametrize(
    "kernel_spec", [jax.P(), jax.P(None, None, "a"), jax.P(None, None, None, "a")]
)
def test_an_accelerator_keeps_laxs_convolution_for_a_split_batch_or_kernel(kernel_spec):
    mesh = cpu_mesh({"a": 2}, AxisType.Auto)
    shardings = NamedSharding(mesh, jax.P("a")), NamedSharding(mesh, kernel_spec)
    step = jax.jit(
        jax.grad(lambda *a: jnp.sin(jaxpad.conv(*a)).sum(), (0, 1)), in_shardings=shardings
    )
    with back_end("gpu"):
        text = step.lower(normal((4, 8, 8, 8)), normal((3, 3, 8, 8))).as_text()
    assert text.count("stablehlo.convolution") == 3


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
def test_shard_map_over_some_of_the_axes(name, axis_type):
    operation, x = OPERATIONS[name], normal((2, 6, 4, 4))
    mesh, batch = cpu_mesh({"a": 2, "b": 2}, axis_type), jax.P("a")
    sharded = jax.shard_map(
        operation, mesh=mesh, in_specs=(batch, jax.P()), out_specs=batch, axis_names={"a"}
    )

    def item_by_item(x, kernel):
        return jnp.sin(jnp.concatenate([operation(x[:1], kernel), operation(x[1:], kernel)])).sum()

    with jax.set_mesh(mesh):
        actual = gradients_on(
            mesh, jax.P("a", "b"), lambda *a: jnp.sin(sharded(*a)).sum(), x, KERNEL
        )
    assert_close(actual, jax.jit(jax.value_and_grad(item_by_item, (0, 1)))(x, KERNEL), 1e-4)
