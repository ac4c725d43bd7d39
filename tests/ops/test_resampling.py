"""Resizing, shuffles, patches and filters, against known values, loops and SciPy."""

import math
from fractions import Fraction
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import jaxpad
from jaxpad import resize
from tests import reference
from tests.support import (
    assert_close,
    assert_signal,
    in_layout,
    ints,
    normal,
    pick,
    seeds,
    signal,
    value_and_pullback,
    with_ties,
)

pytestmark = pytest.mark.usefixtures("path")
RAMP = [0, 21, 42, 63, 84]


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (partial(resize, size=[4]), [0, 3], [0, 0.75, 2.25, 3]),
        (partial(resize, size=[4], coordinates="ALIGN_CORNERS"), [0, 3], [0, 1, 2, 3]),
        (partial(resize, size=[3], method="nearest"), range(5), [0, 2, 4]),
        (
            partial(resize, size=[3], method="nearest", coordinates="asymmetric", rounding="floor"),
            range(5),
            [0, 1, 3],
        ),
        (partial(resize, scale=np.array([1.5])), RAMP, [0, 10.5, 24.5, 38.5, 52.5, 66.5, 80.5]),
        (partial(resize, size=[7]), RAMP, [0, 12, 27, 42, 57, 72, 84]),
        (partial(resize, size=[1], coordinates="align_corners"), [2, 5], [2]),
        (partial(resize, size=[3], coordinates="align_corners", method="cubic"), [2], [2, 2, 2]),
        (
            partial(resize, size=[5], coordinates="align_corners"),
            [1, 2, np.nan],
            [1, 1.5, 2, np.nan, np.nan],
        ),
        (partial(jaxpad.blur_pool, window_shape=[3]), [4, 0, 8, 4], [2, 5]),
        (lambda x: jaxpad.fold(jaxpad.unfold(x, [3]), [4]), [1, 1, 1, 1], [1, 2, 2, 1]),
        (lambda x: jaxpad.fold(jaxpad.unfold(x, [2]), [3]), [1, 1, np.inf], [1, 2, np.inf]),
        (partial(jaxpad.pad_to, size=[5], center=True), [1, 2], [0, 1, 2, 0, 0]),
        (partial(jaxpad.pad_to, size=[2], center=True), [0, 1, 2, 0, 0], [1, 2]),
        (
            partial(jaxpad.pad_to, multiple=[4], mode="edge"),
            [1, 2, 3, 4, 5],
            [1, 2, 3, 4, 5, 5, 5, 5],
        ),
    ],
)
def test_known_values(function, values, expected):
    assert_signal(function(signal(list(values))), expected)


def check_matrices(function, matrices, rng, channels=None):
    """`function` applies one matrix to each spatial axis."""

    def apply(x, matrices):
        for axis, matrix in enumerate(matrices, start=-len(matrices) - 1):
            x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
        return x

    batch, channels = ints(rng, 1, 5, rng.integers(3)), channels or pick(rng, 1, 3, 16)
    x = with_ties(rng, (*batch, *(m.shape[1] for m in matrices), channels))
    cotangent = with_ties(rng, (expected := apply(x, matrices)).shape)
    function = in_layout(function, len(matrices), pick(rng, False, True))
    actual = value_and_pullback(function, cotangent, x)
    assert_close(actual, (expected, (apply(cotangent, [m.T for m in matrices]),)), 3e-5)


@seeds(24)
def test_resize(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 1, 2, 2, 3, 4)
    lengths = ints(rng, 4, {1: 200, 2: 20, 3: 8, 4: 4}[rank], rank)
    options = {
        "method": ["nearest", "linear", "cubic"][seed % 3],
        "coordinates": pick(rng, *reference.COORDINATES),
        "rounding": pick(rng, "round_prefer_ceil", "round_prefer_floor", "floor", "ceil"),
        "antialias": pick(rng, False, True),
        "cubic_coefficient": pick(rng, -0.75, -0.5),
        "exclude_outside": pick(rng, False, True),
    }
    scales = [Fraction(pick(rng, 1, 2, 3, 4, 6, 8, 11), 4) for _ in lengths]
    if rng.random() < 0.5:
        target = {"scale": list(map(float, scales))}
    else:
        target = {"size": [int(rng.integers(1, 2 * n)) for n in lengths]}
        scales = list(map(Fraction, target["size"], lengths))
    matrices = [reference.resize_matrix(n, s, **options) for n, s in zip(lengths, scales)]
    check_matrices(partial(resize, **target, **options), matrices, rng)


@pytest.mark.parametrize("method", ["linear", "cubic"])
@pytest.mark.parametrize("size", [(333, 170), (64, 401)])
def test_the_options_that_give_jax_image_resize(method, size):
    x = normal((2, 250, 301, 3))
    options = {"antialias": True, "cubic_coefficient": -0.5, "exclude_outside": True}
    expected = jax.image.resize(x, (2, *size, 3), method)
    assert_close(resize(x, size, method=method, **options), expected, 2e-4)


@pytest.mark.optimized
def test_positions_on_a_long_axis_are_exact():
    x, count = normal((480_000, 1)), 441_000
    positions = (np.arange(count) + 0.5) * len(x) / count - 0.5
    assert_close(resize(x, [count])[:, 0], np.interp(positions, np.arange(len(x)), x[:, 0]))


@pytest.mark.parametrize(
    ("length", "count"), [(48_000, 72_000), (10**7, 15 * 10**6), (10**7, 10**6)]
)
@pytest.mark.optimized
def test_temporaries_follow_the_arrays(length, count):
    x, cotangent = (jax.ShapeDtypeStruct((n, 1), "float32") for n in (length, count))
    run = partial(value_and_pullback, partial(resize, size=[count], antialias=True), jit=False)
    memory = jax.jit(run).lower(cotangent, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 2 * 4 * (length + count)


@pytest.mark.parametrize(
    ("dtype", "method", "expected"),
    [
        ("bool", "nearest", "bool"),
        ("int8", "nearest", "int8"),
        ("uint8", "linear", "float32"),
        ("complex64", "cubic", "complex64"),
        ("float16", "cubic", "float16"),
    ],
)
def test_result_types(dtype, method, expected):
    y = resize(jnp.ones((3, 1), dtype), [7], method=method)
    chex.assert_type(y, expected)
    assert_close(y.astype("complex64"), np.ones((7, 1)))


def fir_matrix(length, taps, up, down, before, after):
    stuffed = np.kron(np.eye(length), np.eye(up)[:, :1])
    padded = reference.pad(stuffed, [(before, after)], ["constant"])[0]
    return scipy.signal.convolve(padded, np.array(taps)[:, None], "valid", "direct")[::down]


@seeds(8)
def test_upfirdn(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 3)
    taps = [with_ties(rng, n) for n in ints(rng, 1, 6, rank)]
    up, down, padding = ints(rng, 1, 3, rank), ints(rng, 1, 3, rank), rng.integers(-1, 5, (rank, 2))
    axes = zip(ints(rng, 8, 12, rank), taps, up, down, *padding.T)
    function = partial(jaxpad.upfirdn, taps=taps, up=up, down=down, padding=padding)
    check_matrices(function, [fir_matrix(*axis) for axis in axes], rng)


@pytest.mark.optimized
def test_a_long_signal_and_filter_match_scipy():
    x, taps = normal((50_000, 2)), scipy.signal.firwin(201, 0.2)
    expected = scipy.signal.upfirdn(taps, x, 3, 5, axis=0)
    assert_close(jaxpad.upfirdn(x, [taps], up=3, down=5, padding=[(200, 198)]), expected)


@seeds(4)
def test_blur_pool(seed):
    rng = np.random.default_rng(seed)
    sizes, strides, mode = ints(rng, 1, 7, 2), ints(rng, 1, 3, 2), pick(rng, "reflect", "wrap")
    matrices = [
        fir_matrix(n + k - 1, [math.comb(k - 1, i) / 2 ** (k - 1) for i in range(k)], 1, s, 0, 0)
        @ np.pad(np.eye(n), [((k - 1) // 2, k // 2), (0, 0)], mode)
        for n, k, s in zip((9, 70), sizes, strides)
    ]
    check_matrices(
        partial(jaxpad.blur_pool, window_shape=sizes, strides=strides, mode=mode), matrices, rng
    )


@seeds(10)
def test_unfold_and_its_adjoint(seed):
    rng = np.random.default_rng(seed)
    rank, first = pick(rng, 1, 2, 2, 3), pick(rng, False, True)
    sizes = ints(rng, 1, pick(rng, 3, [40, 3, 3][rank - 1]), rank)
    strides, dilations, padding = (
        ints(rng, 1, 3, rank),
        ints(rng, 1, 2, rank),
        rng.integers(3, size=(rank, 2)),
    )
    spatial = [2 * k + int(rng.integers(5)) for k in sizes]
    x = with_ties(rng, (2, *spatial, pick(rng, 1, 20)))
    padded, unpad = reference.pad(x, padding, ["constant"] * rank)
    extents = [(k - 1) * d + 1 for k, d in zip(sizes, dilations)]
    view = np.lib.stride_tricks.sliding_window_view(
        np.arange(padded.size).reshape(padded.shape), extents, range(1, rank + 1)
    )
    sources = np.moveaxis(view, rank + 1, -1)[
        :, *(slice(None, None, n) for n in strides + dilations)
    ]
    patches = with_ties(rng, sources.shape)
    folded = unpad(np.bincount(sources.ravel(), patches.ravel(), padded.size))[0]

    turned = partial(np.moveaxis, source=-1, destination=1 if first else -1)
    options = {
        "strides": strides,
        "padding": padding,
        "window_dilation": dilations,
        "channels_first": first,
    }
    unfolded, (gradient,) = value_and_pullback(
        partial(jaxpad.unfold, window_shape=sizes, **options), turned(patches), turned(x)
    )
    assert_close([unfolded, gradient], [turned(padded.ravel()[sources]), turned(folded)])
    assert_close(jaxpad.fold(turned(patches), spatial, **options), turned(folded))


@pytest.mark.parametrize("order", ["dcr", "CRD"])
@pytest.mark.parametrize("block", [(3,), (2, 3), (2, 1, 2)])
def test_shuffles(order, block):
    rank, taps = len(block), math.prod(block)
    x = normal((2, *[3] * rank, 2 * taps))
    expected = np.zeros((2, *(3 * k for k in block), 2))
    for number, place in enumerate(np.ndindex(block)):
        channels = (
            slice(2 * number, 2 * number + 2) if order == "dcr" else slice(number, None, taps)
        )
        expected[:, *map(slice, place, [None] * rank, block)] = x[..., channels]
    for first in False, True:
        assert_close(
            in_layout(partial(jaxpad.depth_to_space, block=block, order=order), rank, first)(x),
            expected,
        )
        assert_close(
            in_layout(partial(jaxpad.space_to_depth, block=block, order=order), rank, first)(
                expected
            ),
            x,
        )
