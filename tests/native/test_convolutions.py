"""Each convolution kernel gives the stock path's results, however its work is cut up.

CI runs this file under the sanitizers too.
"""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad._native import blocking, library
from tests.support import (
    into_poison,
    ints,
    kernels_in,
    normal,
    pick,
    seeds,
    value_and_pullback,
    with_ties,
)

LEVELS = library.LEVELS[1 : library.LEVELS.index(jaxpad.cpu_kernels()) + 1]
pytestmark = pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off")
HAS_PAIRS, HAS_MATRICES = library.has_pair_products(), library.has_matrix_unit()
MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]


def draw_layer(rng, kernel):
    """A function of the input, the kernel and the bias, and those."""
    rank, first, groups = pick(rng, 1, 2, 2, 3), pick(rng, False, True), pick(rng, 1, 1, 3)
    channels, features = pick(rng, 1, 3, 8, 17, 32), pick(rng, 1, 3, 16, 21, 70)
    window = pick(rng, (3,) * rank, ints(rng, 1, (11, 5, 3)[rank - 1], rank))
    strides = pick(rng, 1, 2, ints(rng, 1, 3, rank))
    if kernel == "depthwise":
        groups, channels, features = pick(rng, 1, 16, 37), 1, 1
    if kernel == "winograd":
        window, strides = pick(rng, (3,) * rank, (5,) * rank, (*window[:-1], pick(rng, 3, 4, 9))), 1
        channels, features = max(channels, 6), max(features, 6)
    spatial = ints(rng, *[(12, 90), (6, 20), (4, 8)][rank - 1], rank)
    name = pick(rng, "conv", "conv_transpose")
    sizes = np.int32(rng.random((3, rank)) * spatial + 0.7)
    options = {
        "strides": strides,
        "padding": pick(rng, "SAME", "VALID", "CAUSAL", "CIRCULAR", 2),
        "kernel_dilation": pick(rng, 1, 1, 2, ints(rng, 1, 3, rank)),
        "feature_group_count": groups,
        "channels_first": first,
    }
    if kernel == "winograd" and rng.random() < 0.7:  # Most of its forms need centred windows.
        options["padding"] = pick(rng, "SAME", "CIRCULAR")
    shape = (*window, channels, groups * features)
    if name == "conv" and options["padding"] != "CIRCULAR":
        options["mode"] = [pick(rng, *MODES) for _ in spatial]
    if name != "conv" and pick(rng, False, True):
        options["transpose_kernel"], shape = True, (*window, features, groups * channels)
    is_ragged = rng.random() < 0.3

    def layer(x, kernel, bias, sizes):
        if is_ragged:
            return getattr(jaxpad.ragged, name)(x, sizes, kernel, bias=bias, **options)[0]
        return getattr(jaxpad, name)(x, kernel, bias=bias, **options)

    if rng.random() < 0.25:
        layer, shape = jax.vmap(layer, (0, 0, None, 0)), (3, *shape)
    x = (3, groups * channels, *spatial) if first else (3, *spatial, groups * channels)
    dtype = pick(rng, jnp.float32, jnp.float32, jnp.bfloat16)
    arrays = [draw_data(rng, s, kernel) for s in (x, shape, [groups * features])]
    if kernel == "winograd":  # It leaves a kernel with a zero to the direct sum.
        arrays[1] = rng.standard_normal(shape)
    return lambda *a: layer(*a, sizes), [array.astype(dtype) for array in arrays]


def draw_data(rng, shape, kernel):
    """Whole numbers sum exactly. Winograd's forms leave those alone, and doubt empty stretches."""
    if kernel != "winograd":
        return with_ties(rng, shape)
    return rng.standard_normal(shape) * (np.sin(np.arange(np.prod(shape)) / 999) < 0.5).reshape(
        shape
    )


def draw_choice(rng, kernel, job):
    """Half the time, tasks are far smaller than the planner would make them."""
    choices = blocking.choices(job)
    choice = pick(rng, *([c for c in choices if c.kernel == kernel] or choices[:1]))
    if pick(rng, False, True):
        return choice
    units = [f.outputs * a.dilation if f.outputs > 1 else 1 for a, f in zip(job.axes, choice.forms)]
    cuts = dict(zip(("depth", "height", "width"), np.multiply(units, ints(rng, 1, 5, 3))))
    cuts |= {"items": pick(rng, 1, 2), "parts": pick(rng, 1, 3)}
    if kernel == "depthwise":
        cuts["groups"] = 16
    elif choice.blocking.groups == 1:
        takes_all = kernel == "planes" and not job.is_gradient
        cuts |= {
            "columns": pick(rng, 16, 32),
            "channels": job.channels if takes_all else pick(rng, 6, 16),
        }
    return choice._replace(blocking=choice.blocking._replace(**cuts))


def imitate_products(monkeypatch, on_matrices):
    """The lower levels imitate the products of pairs and AMX, so that any CPU can test them."""

    def can(is_real):
        return lambda: jaxpad.cpu_kernels() != "avx512" or is_real

    monkeypatch.setattr(library, "has_pair_products", can(HAS_PAIRS))
    monkeypatch.setattr(
        library, "has_matrix_unit", can(HAS_MATRICES) if on_matrices else lambda: False
    )


@seeds(4)
def test_random_geometry_on_the_matrix_unit(seed, monkeypatch):
    rng = np.random.default_rng([seed, 7])
    channels, features = pick(rng, 16, 34, 70), pick(rng, 16, 38, 100)
    window, first = ints(rng, 1, 3, 2), pick(rng, False, True)
    options = {"strides": pick(rng, 1, 2), "channels_first": first}
    shapes = (2, channels, 9, 7) if first else (2, 9, 7, channels), (*window, channels, features)
    arrays = [with_ties(rng, shape).astype(jnp.bfloat16) for shape in (*shapes, [features])]

    def layer(x, kernel, bias):
        return jaxpad.conv(x, kernel, bias=bias, **options)

    cotangent = with_ties(rng, jax.eval_shape(layer, *arrays).shape).astype(jnp.bfloat16)
    run = partial(value_and_pullback, layer, jit=False)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(run)(cotangent, *arrays)
    monkeypatch.setattr(blocking, "choose", partial(draw_choice, rng, "dense"))
    imitate_products(monkeypatch, on_matrices=True)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            lowered = jax.jit(lambda *arrays: run(*arrays)).lower(cotangent, *arrays)
            uses = 3 * library.has_matrix_unit()
        assert lowered.as_text().count("matrix_unit(1)") == uses
        chex.assert_trees_all_equal(lowered.compile()(cotangent, *arrays), expected)


@pytest.mark.quick(10)
@seeds(8)
@pytest.mark.parametrize("kernel", ["dense", "winograd", "depthwise", "planes"])
def test_random_geometry(kernel, seed, monkeypatch):
    rng = np.random.default_rng([seed, *kernel.encode()])
    while True:
        layer, arrays = draw_layer(rng, kernel)
        try:
            y = jax.eval_shape(layer, *arrays)
            break
        except ValueError:  # The window does not fit.
            continue
    run = partial(value_and_pullback, layer, jit=False)
    cotangent = draw_data(rng, y.shape, kernel).astype(y.dtype)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.tree.leaves(jax.jit(run)(cotangent, *arrays))
    monkeypatch.setattr(blocking, "choose", partial(draw_choice, rng, kernel))
    imitate_products(monkeypatch, on_matrices=False)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            actual, kernels = into_poison(run, cotangent, *arrays)
        assert len([name for name in kernels if name != "channel_sums"]) >= 3
        if kernel != "winograd":
            assert (kernels.count(kernel), kernels.count(f"{kernel}_gradient")) == (2, 1)
        # Sums of small whole numbers are exact, unless they are transformed or rounded.
        tolerance = 2**-7 if y.dtype == jnp.bfloat16 else 5e-6 * (kernel == "winograd")
        for ours, theirs in zip(jax.tree.leaves(actual), expected, strict=True):
            ours, theirs = np.float32(ours), np.float32(theirs)
            np.testing.assert_allclose(
                ours, theirs, 0, tolerance * abs(theirs).max(), err_msg=level
            )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("kernel", "first"), [("depthwise", False), ("planes", True)])
def test_a_depthwise_layer_in_one_box(kernel, first, stride, monkeypatch):
    """Its inside is read in place, or its planes are filtered in long tiles."""

    def one_box(job):
        choice = next(c for c in blocking.choices(job) if c.kernel == kernel)
        return choice._replace(blocking=choice.blocking._replace(height=32, width=32, groups=16))

    def layer(x, weights, bias):
        options = {"feature_group_count": 16, "channels_first": first}
        return jaxpad.conv(x, weights, stride, 1, bias=bias, **options)

    rng = np.random.default_rng(0)
    shapes = (2, 16, 21, 23) if first else (2, 21, 23, 16), (3, 3, 1, 16), (16,)
    arrays = [np.float32(with_ties(rng, shape)) for shape in shapes]
    cotangent = np.float32(with_ties(rng, jax.eval_shape(layer, *arrays).shape))
    run = partial(value_and_pullback, layer, jit=False)
    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(run)(cotangent, *arrays)
    monkeypatch.setattr(blocking, "choose", one_box)
    actual, kernels = into_poison(run, cotangent, *arrays)
    assert {kernel, f"{kernel}_gradient"} <= set(kernels)
    chex.assert_trees_all_equal(actual, expected)


def chosen(shape, kernel_shape, dtype="float32", **options):
    types = (jax.ShapeDtypeStruct(s, dtype) for s in (shape, kernel_shape))
    step = jax.value_and_grad(lambda *a: jaxpad.conv(*a, **options).sum(), (0, 1))
    return set(kernels_in(jax.jit(step).lower(*types)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kernel", "shape", "kernel_shape", "options"),
    [
        ("winograd", (4, 56, 56, 64), (3, 3, 64, 64), {}),
        ("winograd", (2, 4096, 128), (11, 128, 128), {"kernel_dilation": 3}),
        ("dense", (4, 56, 56, 64), (3, 3, 64, 64), {"precision": "highest"}),
        ("dense", (4, 56, 56, 64), (3, 3, 64, 128), {"strides": 2}),
        ("dense", (4, 64, 56, 56), (1, 1, 64, 128), {"channels_first": True}),
        ("depthwise", (4, 56, 56, 96), (3, 3, 1, 96), {"feature_group_count": 96}),
        ("planes", (4, 96, 96, 2), (7, 7, 2, 2), {}),
    ],
)
def test_which_kernel_runs(kernel, shape, kernel_shape, options, dtype):
    if kernel == "winograd" and dtype == "bfloat16" and HAS_PAIRS:
        pytest.skip("two products to a lane may beat it")
    assert chosen(shape, kernel_shape, dtype, **options) == {kernel, f"{kernel}_gradient"}


def test_the_highest_default_precision_keeps_the_direct_sum():
    with jax.default_matmul_precision("highest"):
        assert chosen((4, 56, 56, 64), (3, 3, 64, 64)) == {"dense", "dense_gradient"}


@pytest.mark.optimized
def test_large_patches_with_many_features():
    y = jaxpad.conv(np.ones((4, 448, 448, 1), "f"), np.ones((32, 32, 1, 1024), "f"), 32)
    np.testing.assert_array_equal(y, np.full((4, 14, 14, 1024), 1024))


def test_what_the_kernels_leave_to_the_stock_forms():
    assert not chosen((1, 4, 4, 4, 4, 2), (2, 2, 2, 2, 2, 2))
    assert not chosen((1, 2, 2), (3, 2, 2), padding=200, mode="wrap")
    assert not chosen((1, 2**23, 2), (2, 2, 2), kernel_dilation=2**23 - 1, padding="VALID")


@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 32, 32, 64), (3, 3)), ((2, 32, 32, 32), (5, 5)), ((2, 1024, 64), (11,))],
)
def test_fewer_products_round_little_more(shape, window):
    x = normal(shape)
    kernel = normal((*window, shape[-1], shape[-1]), 1)
    cotangent = normal(shape, 2)

    def results(dtype, **options):
        arrays = (a.astype(dtype) for a in (cotangent, x, kernel))
        return jax.tree.leaves(
            jax.device_get(value_and_pullback(partial(jaxpad.conv, **options), *arrays))
        )

    with jax.enable_x64(True):
        exact = results("float64")
    assert chosen(x.shape, kernel.shape) == {"winograd", "winograd_gradient"}
    for fast, direct, true in zip(
        results("float32"), results("float32", precision="highest"), exact
    ):
        assert np.linalg.norm(fast - true) < 4 * np.linalg.norm(direct - true)


def test_a_nan_in_the_cotangent_keeps_to_its_windows_in_both_gradients():
    x, kernel, cotangent = normal((2, 32, 32, 32)), normal((3, 3, 32, 32)), normal((2, 32, 32, 32))
    cotangent[1, 9, 9, 5] = np.inf
    dx, dk = value_and_pullback(jaxpad.conv, cotangent, x, kernel)[1]
    assert np.isinf(dx).sum() == np.isinf(dk).sum() == 9 * 32
    assert not np.isnan(dx).any() and not np.isnan(dk).any()


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.optimized
def test_a_step_needs_no_temporaries(mode, first):
    def layer(x, kernel):
        return jaxpad.conv(x, kernel, mode=mode, channels_first=first)

    x, kernel = (jax.ShapeDtypeStruct(s, "float32") for s in [(2, 64, 64, 64), (3, 3, 64, 64)])
    program = jax.jit(partial(value_and_pullback, layer, jit=False)).lower(x, x, kernel).compile()
    assert program.memory_analysis().temp_size_in_bytes == 0
