"""Bytes, items of any size, Lanczos and area, and long axes at awkward ratios."""

from fractions import Fraction
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxpad
from jaxpad import ragged
from jaxpad.torchlike import functional
from tests import reference
from tests.support import (
    assert_close,
    assert_signal,
    in_layout,
    ints,
    kernels_in,
    normal,
    pick,
    seeds,
    signal,
    value_and_pullback,
)

METHODS = ["nearest", "linear", "cubic", "lanczos", "area"]


def photograph(*shape):
    return np.random.default_rng(0).choice(np.uint8([0, 3, 90, 250, 255]), shape)


def test_area(path):
    assert_signal(jaxpad.resize(signal([0, 10, 50, 0, 20]), (2,), method="area"), [14, 18])
    assert_signal(jaxpad.resize(signal([0, 6]), (3,), method="AREA"), [0, 3, 6])


@pytest.mark.parametrize("size", [(7, 9), (50, 31)])
def test_lanczos_is_that_of_jax_and_of_pillow(size):
    x = normal((23, 20, 1))
    y = jaxpad.resize(x, size, method="lanczos", antialias=True, exclude_outside=True)
    assert_close(y, jax.image.resize(x, (*size, 1), "lanczos3"), 1e-4)
    assert_close(
        y[..., 0], np.asarray(Image.fromarray(x[..., 0]).resize(size[::-1], Image.LANCZOS))
    )


@pytest.mark.quick(5)
@seeds(15)
def test_each_item_against_the_matrix_whatever_the_filler(seed, path):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 2, 3)
    stored, size = ints(rng, 6, 60 // rank, rank), ints(rng, 1, 40 // rank, rank)
    options = {
        "method": METHODS[seed % 5],
        "coordinates": pick(rng, "half_pixel", *reference.COORDINATES),
        "rounding": pick(rng, *reference.ROUNDINGS),
        "antialias": pick(rng, False, True),
        "cubic_coefficient": -0.5,
        "exclude_outside": pick(rng, False, True),
    }
    sizes = rng.integers(1, np.add(stored, 1), (3, rank))
    origins = rng.integers(0, stored - sizes + 1)
    x, cotangent = np.full((3, *stored, 3), np.nan, "f"), normal((3, *size, 3))
    expected, gradient = np.zeros(cotangent.shape), np.zeros(x.shape)
    for i, (lengths, corner) in enumerate(zip(sizes.tolist(), origins)):
        box = (i, *map(slice, corner, corner + lengths))
        y, dx = normal((*lengths, 3), i), cotangent[i]
        x[box] = y
        for axis, (n, count) in enumerate(zip(lengths, size)):
            matrix = reference.resize_matrix(n, Fraction(count, n), **options)
            y, dx = (
                np.moveaxis(np.tensordot(m, a, (1, axis)), 0, axis)
                for m, a in [(matrix, y), (matrix.T, dx)]
            )
        expected[i], gradient[box] = y, dx

    def resize(x, channels_first):
        traced = jnp.asarray(sizes) + 0, jnp.asarray(origins) + 0
        return ragged.resize(
            x, traced[0], size, origins=traced[1], **options, channels_first=channels_first
        )[0]

    actual = value_and_pullback(in_layout(resize, rank, pick(rng, False, True)), cotangent, x)
    assert_close(actual, (expected, (gradient,)), 1e-4)
    alone = x[(0, *map(slice, origins[0], origins[0] + sizes[0]))]
    assert_close(jaxpad.resize(alone, size, **options), expected[0], 1e-4)


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_an_empty_item_and_an_axis_that_is_kept(method, path):
    x = photograph(2, 5, 4, 1)
    y, sizes = ragged.resize(
        x, [[3, 4], [2, 0]], (None, 2), origins=[[1, 0], [0, 0]], method=method
    )
    assert sizes.tolist() == [[3, 2], [2, 0]] and not y[1].any() and not y[0, 3:].any()
    chex.assert_trees_all_equal(y[0, :3], jaxpad.resize(x[0, 1:4], (None, 2), method=method))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("count", [41, 100])
def test_pytorchs_nearest_to_one_size_keeps_its_ties(mode, count):
    def f(x):
        return functional.interpolate(x.swapaxes(1, 2), count, mode=mode).swapaxes(1, 2)

    x, sizes = normal((5, 164, 1)), np.array([[5], [36], [41], [82], [164]])
    ys, _ = jax.jit(partial(ragged.apply, f))(x, sizes)
    for item, (length,), y in zip(x, sizes, ys):
        np.testing.assert_array_equal(y, f(item[None, :length])[0])


@pytest.mark.optimized
def test_nearest_is_exact_on_a_long_item():
    x, length, count = jnp.arange(3_000_000)[:, None], 2_999_994, 700_003
    y = ragged.resize(x, [length], (count,), method="nearest")[0]
    np.testing.assert_array_equal(y[:, 0], (2 * np.arange(count) + 1) * length // (2 * count))


def test_an_item_that_leaves_the_array_is_an_error_or_if_traced_is_nan():
    x, resize = signal([1, 2, 3, 4]), partial(ragged.resize, size=(1,), method="area")
    with pytest.raises(ValueError, match=r"resize: origins plus sizes must be at most \(4,\)"):
        resize(x, [3], origins=[2])
    assert_signal(jax.jit(resize)(x, np.array([3]), origins=np.array([2]))[0], [np.nan])


@pytest.mark.quick(2)
@pytest.mark.parametrize(("channels", "first"), [(3, False), (3, True), (1, False), (9, False)])
@pytest.mark.optimized
def test_large_bytes_give_what_floats_give(channels, first, path):
    x = photograph(2, 150, 1200, channels)
    resize = in_layout(
        partial(jaxpad.resize, size=(70, 101), method="cubic", antialias=True), 2, first
    )
    assert_close(jax.jit(resize)(x) / 255, jax.jit(resize)(np.float32(x)) / 255)


def test_bytes_are_clipped_after_each_axis(path):
    y = functional.interpolate(
        np.uint8([[[[0, 255], [255, 255]]]]), 4, mode="bicubic", antialias=True
    )
    assert y[0, 0, :, 0].tolist() == [0, 53, 202, 255]


@pytest.mark.torch
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("size", "antialias"), [((64, 50), True), ((200, 41), True), ((120, 260), False)]
)
def test_bytes_are_within_a_level_of_pytorchs(mode, size, antialias, path):
    torch, x = pytest.importorskip("torch"), photograph(1, 3, 93, 125)
    ours = functional.interpolate(x, size, mode=mode, antialias=antialias)
    theirs = torch.nn.functional.interpolate(torch.tensor(x), size, mode=mode, antialias=antialias)
    assert ours.dtype == np.uint8
    assert abs(np.int32(ours) - theirs.numpy()).max() <= {"bilinear": 1, "bicubic": 0}[mode]


@pytest.mark.skipif(jaxpad.cpu_kernels() == "jax", reason="needs the kernels")
@pytest.mark.parametrize(
    "resize",
    [
        partial(jaxpad.resize, size=(224, 224), antialias=True),
        partial(
            functional.interpolate, size=224, mode="bicubic", antialias=True, channels_first=False
        ),
        partial(ragged.resize, sizes=[[300, 400]], size=(224, 224), method="cubic", antialias=True),
    ],
)
@pytest.mark.optimized
def test_bytes_need_few_temporaries(resize):
    lowered = jax.jit(resize).lower(x := jax.ShapeDtypeStruct((1, 375, 500, 3), "uint8"))
    assert kernels_in(lowered) == ["bands"]
    assert lowered.compile().memory_analysis().temp_size_in_bytes < x.size


@pytest.mark.optimized
def test_a_long_axis_at_an_awkward_ratio_has_no_table():
    def run(cotangent, x):
        return value_and_pullback(
            partial(jaxpad.resize, size=[len(cotangent)], antialias=True), cotangent, x
        )

    x, cotangent = normal((480_011, 1)), normal((160_012, 1), 1)
    assert len(jax.jit(run).lower(cotangent, x).as_text()) < 250_000
    step = len(x) / len(cotangent)
    centres = (np.arange(len(cotangent))[:, None] + 0.5) * step - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-3, 5)
    weights = np.maximum(1 - abs(taps - centres) / step, 0)
    taps, weights = taps.clip(0, len(x) - 1), weights / weights.sum(1, keepdims=True)
    gradient = np.bincount(taps.ravel(), (weights * cotangent).ravel())[:, None]
    assert_close(
        jax.jit(run)(cotangent, x), ((x[taps, 0] * weights).sum(1, keepdims=True), (gradient,))
    )


@pytest.mark.quick(2)
@pytest.mark.parametrize("method", ["nearest", "linear", "area"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gradient_of_many_copies_is_summed_in_float32(method, dtype, path):
    for resize in (
        lambda x: ragged.resize(x, [1, 1], (64, 64), method=method)[0],
        lambda x: jaxpad.resize(x, (64, 64), method=method),
        lambda x: ragged.pad(x, [1, 1], [(0, 63)] * 2, mode="edge")[0],
        lambda x: jaxpad.pad(x, [(0, 63)] * 2, mode="wrap"),
    ):
        gradient = jax.grad(lambda x, f=resize: f(x).sum())(jnp.ones((1, 1, 1), dtype))
        assert gradient.item() == 4096
