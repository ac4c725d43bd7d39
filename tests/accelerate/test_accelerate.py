"""An accelerated function means what it meant, and has none of lax's windows left in it."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.jet import jet

from jaxpad import accelerate, tiling
from tests.programs import KERNEL, conv, draw_layer, draw_program
from tests.streaming.feeding import assert_streams
from tests.support import assert_close, cpu_mesh, ints, normal, pick, seeds, with_ties

X = normal((4, 12, 2))


pytestmark = pytest.mark.usefixtures("default_promotion")


def windows_of_lax(f, *arguments):
    text = str(jax.make_jaxpr(f)(*arguments))
    return re.findall(r"conv_general_dilated|reduce_window\w*|select_and_scatter_add", text)


def with_gradients(f, count):
    return jax.value_and_grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), range(count))


def assert_accelerates(f, *arrays, tolerance=1e-4):
    """Around the model, and around its whole training step."""
    step = with_gradients(f, len(arrays))
    expected = jax.jit(step)(*arrays)
    for fast in with_gradients(accelerate(f), len(arrays)), accelerate(step):
        assert_close(jax.jit(fast)(*arrays), expected, tolerance)
        assert windows_of_lax(fast, *arrays) == []


@pytest.mark.quick(12)
@seeds(24)
def test_a_convolution_in_any_order_of_dimensions(seed, path):
    rng = np.random.default_rng(seed)
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 4)
    strides, ones = ints(rng, 1, 3, rank), (1,) * rank
    strides, spacings = pick(rng, (strides, ones), (ones, strides), (ones, ones))
    grid = pick(rng, tuple(range(rank + 2)), (0, rank + 1, *range(1, rank + 1)))
    specs = [pick(rng, grid, tuple(rng.permutation(rank + 2).tolist())) for _ in range(3)]
    x = normal((3, 4, *ints(rng, 8, 11, rank))).transpose(np.argsort(specs[0]))
    kernel = normal((8, 4 // groups, *ints(rng, 1, 3, rank)), 1).transpose(np.argsort(specs[1])) / 6
    padding, dilations = [ints(rng, -1, 4, 2) for _ in ones], ints(rng, 1, 2, rank)

    def f(x, kernel):
        numbers = lax.ConvDimensionNumbers(*specs)
        return lax.conv_general_dilated(
            x, kernel, strides, padding, spacings, dilations, numbers, groups
        )

    step = with_gradients(f, 2)
    for fast in with_gradients(accelerate(f), 2), accelerate(step):
        assert_close(jax.jit(fast)(x, kernel), jax.jit(step)(x, kernel), 5e-4)
    assert windows_of_lax(with_gradients(accelerate(f), 2), x, kernel) == []


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(4, (3, 3)),
        nn.Conv(4, (3, 3), 2, feature_group_count=4),
        *(nn.Conv(4, (3, 4), 2, padding) for padding in ("REFLECT", "CIRCULAR")),
        nn.ConvTranspose(4, (4, 3), (2, 2)),
    ],
)
def test_flaxs_convolutions_take_in_their_pad_and_their_bias(layer):
    x = normal((2, 9, 10, 4))
    variables = jax.tree.map(lambda a: normal(a.shape) / 4, layer.init(jax.random.key(0), x))
    assert_accelerates(layer.apply, variables, x)
    (finding,) = accelerate(layer.apply).explain(variables, x)
    assert "with its bias" in finding.replacement
    assert ("with its pad" in finding.replacement) == (layer.padding != "SAME")


@pytest.mark.parametrize("pool", [nn.max_pool, nn.pooling.min_pool, nn.avg_pool])
@pytest.mark.parametrize("window", [(3, 2), (3, 1)])
def test_pools_with_ties(pool, window, path):
    x = with_ties(np.random.default_rng(0), (2, 9, 10, 3))
    assert_accelerates(partial(pool, window_shape=window, strides=(2, 1), padding="SAME"), x)


@pytest.mark.quick(4)
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic", "lanczos3"])
@pytest.mark.parametrize(
    ("shape", "antialias"), [((2, 16, 20, 3), True), ((2, 4, 7, 3), True), ((2, 8, 4, 5), False)]
)
def test_resizes(method, shape, antialias):
    f = partial(jax.image.resize, shape=shape, method=method, antialias=antialias)
    x = normal((2, 8, 10, 3))
    assert [finding.replacement for finding in accelerate(f).explain(x)] == ["resize"]
    assert_accelerates(f, x)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("widths", [[(0, 0), (2, 3), (0, 0)], [(1, 0), (14, 2), (0, 1)]])
def test_pads(mode, widths):
    f = partial(jnp.pad, pad_width=widths, mode=mode)
    assert_accelerates(f, X)
    (finding,) = accelerate(f).explain(X)
    assert finding.replacement == "pad" or (mode, widths[1]) == ("wrap", (14, 2))


def by_hand(x, weight):
    """An instance norm as a port would write it, and a gate."""
    x = (x - x.mean((1, 2), keepdims=True)) / jnp.sqrt(x.var((1, 2), keepdims=True) + 1e-5)
    x = weight * x + weight**2
    return x * jax.nn.sigmoid((x * jnp.cos(x)).mean((1, 2), keepdims=True))


def in_flax(norm):
    def apply(x, weight):
        variables = norm.init(jax.random.key(0), x)
        parameters = jax.tree.map(lambda ones: ones + weight, variables["params"])
        return nn.silu(norm.apply(variables | {"params": parameters}, x, mutable=True)[0])

    return apply


NORMS = {
    "batch": in_flax(nn.BatchNorm(False)),
    "batch at inference": in_flax(nn.BatchNorm(True)),
    "group": in_flax(nn.GroupNorm(2)),
    "instance": in_flax(nn.InstanceNorm(use_fast_variance=False)),
    "root mean square": in_flax(nn.RMSNorm(reduction_axes=(1, 2))),
    "by hand": by_hand,
}


@pytest.mark.parametrize("norm", NORMS)
def test_norms(norm, path):
    f, x, weight = NORMS[norm], normal((2, 5, 7, 6)) + 1, normal((6,))
    assert_accelerates(f, x, weight, tolerance=2e-4)
    assert "a scale for each channel" in [a.replacement for a in accelerate(f).explain(x, weight)]


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(), nn.LayerNorm(use_fast_variance=False), nn.RMSNorm(use_scale=False)]
)
def test_norms_over_the_channels(norm, path):
    def f(x, weight):
        variables = jax.tree.map(lambda ones: ones + weight, norm.init(jax.random.key(0), x))
        return norm.apply(variables, x)

    x, weight = normal((2, 5, 7, 21)) + 1, normal((21,))
    assert_accelerates(f, x, weight, tolerance=2e-4)
    sums, scale = [finding.replacement for finding in accelerate(f).explain(x, weight)][-2:]
    assert sums == "sums over positions" and scale.startswith("a scale for each")


def test_a_norm_with_channels_first(path):
    def f(x, weight):
        x = (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3), keepdims=True))
        return x * weight[:, None, None] + 1

    assert_accelerates(f, normal((2, 3, 5, 7)), normal((3,)), tolerance=2e-4)


@pytest.mark.parametrize("subscripts", ["btc,cd->btd", "btc,dc->btd"])
def test_a_dense_layer(subscripts, path):
    def f(x, weights, bias):
        summed = subscripts[4:6].index("c")
        return lax.dot_general(x, weights, (([2], [summed]), ([], []))) + bias

    arrays = normal((2, 13, 20)), normal((20, 20), 1) / 4, normal((20,), 2)
    assert_accelerates(f, *arrays)
    assert accelerate(f).explain(*arrays)[0].replacement == "a dense layer, with its bias"


def test_a_dense_layer_is_saved_by_the_policy_that_saves_products():
    def loss(x, weights):
        return jnp.sin(x @ weights).sum()

    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    step = jax.value_and_grad(accelerate(jax.checkpoint(loss, policy=policy)), 1)
    assert (
        str(jax.make_jaxpr(step)(normal((2, 9, 16)), normal((16, 16)))).count("jaxpad_conv[") == 1
    )


@pytest.mark.parametrize("shape", [(1, 150, 151, 6), (3, 9, 40, 130), (70, 3, 3, 34)])
@pytest.mark.optimized
def test_the_sums_of_a_large_grid(shape, path):
    x, y = normal(shape) + 100, normal(shape, 1)
    for axes in (1, 2), (0, 1, 2), (1, 3), (3,), (2, 3):
        sums = accelerate(
            lambda x, y, axes=axes: (x.sum(axes), (x * x).sum(axes), (y * y).sum(axes))
        )
        for ours, terms in zip(jax.jit(sums)(x, y), (x, x * x, y * y)):
            np.testing.assert_allclose(ours, np.float64(terms).sum(axes), 3e-6)


@pytest.mark.parametrize("norm", ["batch", "by hand"])
def test_a_norm_under_other_transforms(norm):
    x, weight = normal((2, 4, 5, 6)), normal((6,))

    def results(f):
        gradient = jax.grad(lambda x, weight: jnp.sin(f(x, weight)).sum(), (0, 1))
        curvature = jax.jvp(gradient, (x, weight), (jnp.cos(x), weight))
        second = jax.grad(lambda x: jnp.square(gradient(x, weight)[0]).sum())(x)
        each = jax.vmap(gradient, (None, 0))(x, jnp.stack([weight, -weight]))
        return curvature, second, each, jax.vjp(jax.checkpoint(f), x, weight)[1](x)

    ours, theirs = (jax.jit(partial(results, f))() for f in (accelerate(NORMS[norm]), NORMS[norm]))
    assert_close(ours, theirs, 2e-3)


def test_linear_maps_keep_their_transposes_and_squares_their_series():
    x, weight = normal((2, 4, 5, 6)), normal((1, 1, 1, 6))

    def linear(x):
        mean = x.mean((1, 2), keepdims=True)
        return (x - mean) * weight + (x * normal(x.shape)).sum((1, 2), keepdims=True)

    assert_close(*(jax.linear_transpose(f, x)(x) for f in (accelerate(linear), linear)))

    def cubic(x):
        return x * (x * x).sum((1, 2), keepdims=True)

    assert_close(*(jet(f, [x], [[x, -x]]) for f in (accelerate(cubic), cubic)), 1e-4)


def test_an_infinity_does_not_reach_the_gradient_of_a_sum():
    gradient = jax.grad(accelerate(lambda x: x.sum(1).sum()))(jnp.asarray(X).at[0, 0].set(jnp.inf))
    assert (gradient == 1).all()


@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, "a")])
def test_batch_statistics_are_those_of_the_whole_mesh(spec):
    x, weight = normal((4, 6, 5, 6)) + np.arange(4, dtype="f").reshape(4, 1, 1, 1), normal((6,))

    def f(x, weight):
        return NORMS["group"](NORMS["batch"](x, weight), weight)

    expected = jax.jit(with_gradients(f, 2))(x, weight)
    with jax.set_mesh(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto)):
        arrays = jax.device_put((x, weight), (spec, jax.P()))
        assert_close(jax.jit(with_gradients(accelerate(f), 2))(*arrays), expected, 2e-4)


def test_the_transpose_of_a_resize_is_not_taken_for_a_resize():
    x, y = normal((1, 4, 8, 2)), normal((1, 8, 4, 2))
    f = jax.linear_transpose(partial(jax.image.resize, shape=y.shape, method="linear"), x)
    assert_close(accelerate(f)(y), f(y))


def test_a_zero_pad_and_a_resize_to_the_same_size():
    def f(x):
        x = jax.image.resize(x, x.shape, "cubic")
        return conv(jnp.pad(x, [(0, 0), (2, 0), (0, 0)]), padding="VALID")

    assert_accelerates(f, X)


def test_a_users_function_with_the_name_of_one_of_jaxs():
    @jax.jit
    def _resize(x):
        return jax.image.resize(x, (4, 24, 2), "linear") / 255

    @jax.jit
    def _pad(x):
        for _ in range(2):
            x = jnp.concatenate([x[:, 1:3][:, ::-1], x], 1)
        return x

    assert_accelerates(lambda x: _pad(_resize(x)) * 255, X)


@jax.custom_jvp
def doubled_tangent(x, kernel):
    return conv(x, kernel)


doubled_tangent.defjvp(
    lambda xs, ts: (doubled_tangent(*xs), 2 * conv(ts[0], xs[1]) + conv(xs[0], ts[1]))
)


@jax.custom_vjp
def clipped_gradient(x, kernel, index):
    return conv(x, kernel), index + 1


def clipped(saved, cotangents):
    return *jax.vjp(conv, *saved)[1](jnp.clip(cotangents[0], -0.5, 0.5)), None


clipped_gradient.defvjp(
    lambda x, kernel, index: ((conv(x, kernel), index + 1), (x, kernel)), clipped
)
WRAPPERS = {
    "jit": jax.jit(conv),
    "remat": jax.checkpoint(
        lambda x, k: jnp.tanh(conv(x, k)), policy=jax.checkpoint_policies.dots_saveable
    ),
    "scan": lambda x, k: lax.scan(lambda x, k: (conv(x, k) / 2, None), x, jnp.stack([k, -k]))[0],
    "cond": lambda x, k: lax.cond(x[0, 0, 0] > 0, conv, lambda x, k: x, x, k),
    "vmap": lambda x, k: jax.vmap(conv, (None, 0))(x, jnp.stack([k, -k])),
    "custom_jvp": doubled_tangent,
    "custom_vjp": lambda x, k: clipped_gradient(x, k, jnp.int32(1))[0],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_every_kind_of_call(wrapper):
    f = WRAPPERS[wrapper]
    assert_accelerates(f, X, KERNEL)

    def curvature(f):
        return jax.jit(jax.grad(lambda k: jnp.square(with_gradients(f, 1)(X, k)[1][0]).sum()))(
            KERNEL
        )

    assert_close(curvature(accelerate(f)), curvature(f), 1e-3)


def test_inside_a_while_loop_and_with_effects():
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x[0, 0, 0], ordered=True)
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, conv(c[1]) / 2), (0, x))[1]

    assert_close(jax.jit(accelerate(f))(X), f(X))
    jax.effects_barrier()
    assert len(seen) == 2 and windows_of_lax(accelerate(f), X) == []


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_on_a_mesh_and_inside_shard_map(axis_type):
    def f(x, kernel):
        y = (
            nn.max_pool(conv(x, kernel), (2,), (2,))
            if axis_type.name == "Auto"
            else conv(x, kernel)
        )
        return y - y.mean((0, 1))

    sharded = jax.shard_map(WRAPPERS["scan"], in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    expected = [jax.jit(with_gradients(g, 2))(X, KERNEL) for g in (f, WRAPPERS["scan"])]
    with jax.set_mesh(cpu_mesh({"a": 2}, axis_type)):
        arrays = jax.device_put((X, KERNEL), (jax.P("a"), jax.P()))
        steps = [with_gradients(accelerate(g), 2) for g in (f, sharded)]
        assert_close([jax.jit(step)(*arrays) for step in steps], expected, 1e-4)
        assert_close(jax.jit(accelerate(with_gradients(sharded, 2)))(*arrays), expected[1], 1e-4)
        assert [windows_of_lax(step, *arrays) for step in steps] == [[], []]


@seeds(12)
def test_random_programs(seed):
    rng, rank = np.random.default_rng([seed, 5]), 1 + seed % 3
    f, x = draw_program(
        rng, rank, [60, 20, 8][rank - 1], partial(draw_layer, rng, rank, hides=True)
    )
    step = jax.value_and_grad(lambda x: jnp.sin(f(x)).mean())
    assert_close(jax.jit(accelerate(step))(x), jax.jit(step)(x))
    assert_close(jax.jit(jax.vmap(accelerate(f)))(x[None])[0], f(x))


def test_what_is_left_is_explained():
    def f(x):
        x = conv(x.astype("float16"), KERNEL.astype("float16")).astype("float32")
        x = conv(x, stride=2, spacing=2, padding=[(1, 1)])
        return jax.image.resize(x, (4, 30, 2), "lanczos5")

    findings = sorted(map(str, accelerate(f).explain(X)), key=lambda text: text.split(": ")[1])
    assert_close(accelerate(f)(X), f(X), 0)
    assert [text.split(": left, as ")[1] for text in findings] == [
        "it has both a stride and a dilation of its input",
        "jaxpad has no method with these weights",
        "the kernels serve float32 and bfloat16, and this is float16",
    ]
    assert all(re.search(r" at .*tests/[\w/]+.py:\d+:", text) for text in findings)


def test_it_composes_with_tiles_and_streams():
    def f(x):
        x = (x - KERNEL[0, 0]) * KERNEL[1, 0]
        x = x * jnp.stack([x, conv(x)], 2).mean(2)
        return nn.max_pool(
            conv(jnp.pad(nn.relu(conv(x)), [(0, 0), (1, 1), (0, 0)], "reflect"), padding="VALID"),
            (2,),
        )

    x = normal((2, 40, 2))
    assert_close(tiling.apply(accelerate(f), x, [4]), f(x))
    assert_streams(accelerate(f), x, 4, [40, 13])
