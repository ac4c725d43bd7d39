"""Spatial axes that are split over devices, under plain `jit`. Only halos travel."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxpad
from tests.operations import KERNEL
from tests.support import assert_close, back_end, collectives, cpu_mesh, normal, with_ties
from unet import UNet

SPLIT, SHAPE = jax.P(None, "a", "b"), (1, 48, 64, 4)
LAYERS = {
    "max 2/2": lambda x, _: jaxpad.max_pool(x, (2, 2), 2),
    "max 3/2": lambda x, _: jaxpad.max_pool(x, (3, 3), 2, 1),
    "max 7/1": lambda x, _: jaxpad.max_pool(x, (7, 7), 1, "SAME"),
    "circular max": lambda x, _: jaxpad.max_pool(x, (3, 3), 1, ("SAME", "CIRCULAR")),
    "circular max 3/2": lambda x, _: jaxpad.max_pool(x, (3, 3), 2, "CIRCULAR"),
    "avg 3/2": lambda x, _: jaxpad.avg_pool(x, (3, 3), 2, "SAME", False),
    "circular avg": lambda x, _: jaxpad.avg_pool(x, (4, 4), 2, "CIRCULAR"),
    "lp 3/2": lambda x, _: jaxpad.lp_pool(x, (3, 3), 2, "SAME"),
    "circular lp": lambda x, _: jaxpad.lp_pool(x, (3, 3), 2, "CIRCULAR"),
    "adaptive avg": lambda x, _: jaxpad.adaptive_avg_pool(x, (12, 16)),
    "blur": lambda x, _: jaxpad.blur_pool(x, (3, 3)),
    "conv 3/1": lambda x, k: jaxpad.conv(x, k, bias=k[0, 0, 0]),
    "conv 3/2": lambda x, k: jaxpad.conv(x, k, 2, mode=("reflect", "wrap")),
    "depthwise conv": lambda x, k: jaxpad.conv(x, k[:, :, :1], feature_group_count=4),
    "up 2/2": lambda x, k: jaxpad.conv_transpose(x, k[:2, :2], 2),
    "up 3/2": lambda x, k: jaxpad.conv_transpose(x, k, 2, 1, output_padding=1, bias=k[0, 0, 0]),
    "up 3/1": lambda x, k: jaxpad.conv_transpose(x, k, 1),
    "circular up": lambda x, k: jaxpad.conv_transpose(x, k, 2, ("SAME", "CIRCULAR")),
    "depth to space": lambda x, _: jaxpad.depth_to_space(x, (2, 2)),
    "space to depth": lambda x, _: jaxpad.space_to_depth(x, (2, 2), order="crd"),
    "nearest x2": lambda x, _: jaxpad.resize(x, scale=(2, 2), method="nearest"),
    "cubic x3": lambda x, _: jaxpad.resize(x, scale=(3, 2), method="cubic"),
    "aligned x2": lambda x, _: jaxpad.resize(x, scale=(2, 2), coordinates="align_corners"),
    "linear / 2": lambda x, _: jaxpad.resize(x, scale=(0.5, 0.25), antialias=True),
}
QUICK = ["max 3/2", "circular avg", "conv 3/2", "up 3/2", "depth to space", "cubic x3"]


def with_gradients(layer):
    def run(x, kernel):
        y, pullback = jax.vjp(layer, x, kernel)
        return y, *pullback(jnp.cos(y))

    return run


def compile_split(function, axis_type, x, shards=(2, 2), parameters=KERNEL):
    mesh = cpu_mesh(dict(zip("ab", shards)), axis_type)
    with jax.set_mesh(mesh):
        arguments = jax.device_put((x, parameters), (SPLIT, jax.P()))
        program = jax.jit(function).lower(*arguments).compile()
    return program, program(*arguments), NamedSharding(mesh, SPLIT)


def largest_transfer(program):
    return max((count for _, count in collectives(program)), default=0)


@pytest.mark.parametrize(
    ("name", "forms", "shards"),
    [
        pytest.param(
            name, forms, shards, marks=[pytest.mark.slow] * (name not in QUICK or forms == "cpu")
        )
        for name in LAYERS
        for forms, shards in [("cpu", (2, 2)), ("gpu", (4, 2))]
    ],
)
@pytest.mark.parametrize(
    "axis_type", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_only_halos_travel(name, forms, shards, axis_type):
    x, run = normal(SHAPE), with_gradients(LAYERS[name])
    has_kernel = "up" in name or "conv" in name
    with back_end(forms):
        program, results, sharding = compile_split(run, axis_type, x, shards)
    assert_close(results, jax.jit(run)(x, KERNEL), 1e-3 if has_kernel else 1e-5)
    for result in results[:2]:
        assert result.sharding.is_equivalent_to(sharding, 4)
    assert {kind for kind, _ in collectives(program)} <= {"collective-permute", "all-reduce"}
    assert largest_transfer(program) < max(x.size, results[0].size) // np.prod(shards)


@pytest.mark.quick(4)
@pytest.mark.parametrize("forms", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda x, k: jaxpad.conv_transpose(x, k, 2),
            lambda x, k: lax.conv_transpose(x, k, (2, 2), "SAME"),
        ),
        (lambda x, _: jaxpad.max_pool(x, (3, 3), 2), lambda x, _: nn.max_pool(x, (3, 3), (2, 2))),
        (
            lambda x, _: jaxpad.adaptive_max_pool(x, (1, 1)),
            lambda x, _: x.max((1, 2), keepdims=True),
        ),
        (
            lambda x, _: jaxpad.pad(x, (1, 1), mode="wrap"),
            lambda x, _: jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap"),
        ),
    ],
)
def test_an_automatic_mesh_gathers_no_more_than_for_lax(ours, theirs, forms):
    def gathered(layer, transform):
        with back_end(forms):
            program = compile_split(transform(layer), AxisType.Auto, normal(SHAPE))[0]
        sizes = [n for kind, n in collectives(program) if kind in ("all-gather", "all-to-all")]
        return sum(n for n in sizes if n > 64)

    for transform in partial, with_gradients:
        assert gathered(ours, transform) <= gathered(theirs, transform)


@pytest.mark.parametrize("padding", [1, "CIRCULAR"])
def test_padding_never_wins_at_a_shards_edge_and_indices_are_global(padding, path):
    x = with_ties(np.random.default_rng(0), SHAPE) - 3
    x[x < -3] = -np.inf

    def pool(x, _):
        return jaxpad.max_pool_with_indices(x, (3, 3), 2, padding)

    assert_close(compile_split(pool, AxisType.Explicit, x)[1], pool(x, None))


def test_an_axis_that_no_longer_divides_comes_back_whole():
    x = normal(SHAPE)
    _, y, _ = compile_split(lambda x, _: jaxpad.max_pool(x, (2, 3)), AxisType.Explicit, x)
    assert y.sharding.spec == jax.P(None, None, "b", None)
    assert_close(y, jaxpad.max_pool(x, (2, 3)))


@pytest.mark.quick(1)
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_whole_unet(axis_type):
    x, model = normal((1, 64, 64, 3)), UNet(widths=(4, 6, 8))
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda a: normal(a.shape, a.size) / 5, shapes)
    run = with_gradients(lambda x, variables: model.apply(variables, x))
    program, results, sharding = compile_split(run, axis_type, x, parameters=variables)
    assert_close(results, jax.jit(run)(x, variables), 2e-3)
    assert all(result.sharding.is_equivalent_to(sharding, 4) for result in results[:2])
    assert {kind for kind, _ in collectives(program)} == {"collective-permute", "all-reduce"}
    assert max(n for kind, n in collectives(program) if kind != "all-reduce") < x.size // 4
