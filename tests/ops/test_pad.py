from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from tests import reference
from tests.support import (
    assert_close,
    assert_signal,
    gradient_of_sum,
    in_layout,
    ints,
    normal,
    pick,
    seeds,
    signal,
    value_and_pullback,
)

MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]
pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize(
    ("mode", "amounts", "expected"),
    [
        ("reflect", (-2, 2), [3, 4, 3, 2]),
        ("symmetric", (-3, 2), [4, 4, 3]),
        ("edge", (-5, 3), [4, 4]),
        ("wrap", (-2, 2), [3, 4, 3, 4]),
        ("reflect", (0, 7), [1, 2, 3, 4, 3, 2, 1, 2, 3, 4, 3]),
        ("CIRCULAR", (5, 0), [4, 1, 2, 3, 4, 1, 2, 3, 4]),
        ("Replicate", (1, 1), [1, 1, 2, 3, 4, 4]),
        ("constant", (-5, 2), [9]),
        ("constant", (-2, -2), []),
        ("wrap", (-2, -2), []),
    ],
)
def test_known_values(variant, mode, amounts, expected):
    pad = variant(partial(jaxpad.pad, padding=[amounts], mode=mode, value=9))
    assert_signal(pad(signal([1, 2, 3, 4])), expected)


def draw_amounts(rng, length, mode):
    while True:
        before, after = ints(rng, *pick(rng, (0, length - 1), (-length, 2 * length + 1)), 2)
        kept = length + min(before, 0) + min(after, 0)
        if length + before + after >= 0 and (mode != "wrap" or kept > 0):
            return before, after


@seeds(21)
def test_matches_reference(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 3, 4)
    spatial = ints(rng, 1, 5, rank)
    x = normal((*ints(rng, 1, 2, rng.integers(3)), *spatial, pick(rng, 1, 3)), seed)
    modes = pick(rng, [MODES[seed % 5]] * rank, [pick(rng, *MODES) for _ in range(rank)])
    amounts = [draw_amounts(rng, *axis) for axis in zip(spatial, modes)]

    def pad(x, value, channels_first):
        return jaxpad.pad(x, amounts, mode=modes, value=value, channels_first=channels_first)

    expected, pullback = reference.pad(x, amounts, modes, 0.5)
    cotangent = np.round(normal(expected.shape) * 4)
    function = in_layout(pad, rank, pick(rng, False, True))
    actual = value_and_pullback(function, cotangent, x, jnp.float32(0.5), jit=seed % 2)
    assert_close(actual, (expected, pullback(cotangent)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.optimized
def test_large_array(mode):
    x, amounts = normal((2, 150, 131, 17)), [(3, 2), (7, 0)]
    expected, pullback = reference.pad(x, amounts, [mode] * 2)
    cotangent = normal(expected.shape, 1)
    actual = value_and_pullback(partial(jaxpad.pad, padding=amounts, mode=mode), cotangent, x)
    assert_close(actual, (expected, pullback(cotangent)[:1]))


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float8_e4m3fn",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ],
)
def test_keeps_every_dtype(mode, dtype):
    with jax.enable_x64(True):
        x = np.array([[0], [1], [2]]).astype(jnp.dtype(dtype))
        y = jaxpad.pad(x, [(1, 2)], mode=mode)
        chex.assert_trees_all_equal(y, np.pad(x, [(1, 2), (0, 0)], mode), strict=True)


@pytest.mark.parametrize(("value", "expected"), [(-0.57, 0), (42.0, 42), (np.int64(-128), -128)])
def test_fill_truncates_on_integers(value, expected):
    assert_signal(jaxpad.pad(signal([1], jnp.int8), [(0, 1)], value=value), [1, expected])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_fill_may_be_non_finite(value):
    assert_signal(jaxpad.pad(signal([1]), [(1, 0)], value=value), [value, 1])


@pytest.mark.parametrize(
    "padding",
    [
        [1, 2],
        ((1, 1), 2),
        np.array([1, 2]),
        np.array([[1, 1], [2, 2]], np.uint8),
        [np.int64(1), jnp.array(2)],
        jnp.array([1, 2]),
    ],
)
def test_spellings_of_amounts(padding):
    x = normal((3, 4, 2))
    assert_close(jaxpad.pad(x, padding), np.pad(x, [(1, 1), (2, 2), (0, 0)]))


def test_channels_first_may_pad_every_axis():
    x = normal((3, 4))
    assert_close(jaxpad.pad(x, (1, 1), mode="edge", channels_first=True), np.pad(x, 1, "edge"))


def test_half_precision_gradient_is_summed_in_float32():
    pad = partial(jaxpad.pad, padding=[(1023, 0)], mode="edge")
    gradient = gradient_of_sum(pad)(jnp.ones((1024, 1), jnp.bfloat16))
    assert_signal(gradient[:2], [1024, 1])


@seeds(6)
def test_sizes_pad_each_item_at_its_own_end(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2)
    modes = [MODES[seed % 5], pick(rng, *MODES)][:rank]
    amounts = [pick(rng, ints(rng, 0, 7, 2), (-1, 2), (3, -1)) for _ in range(rank)]
    sizes = rng.integers(2, 6, (3, rank))
    x = np.full((3, *[5] * rank, 2), np.nan, np.float32)
    expected = np.full((3, *(5 + sum(pair) for pair in amounts), 2), 7.0)
    cotangent, gradient = normal(expected.shape), np.zeros(x.shape)
    for i, size in enumerate(sizes):
        inside = (i, *map(slice, size))
        x[inside] = normal(x[inside].shape, i)
        padded, pullback = reference.pad(x[inside], amounts, modes, 7)
        corner = (i, *map(slice, padded.shape))
        expected[corner], gradient[inside] = padded, pullback(cotangent[corner])[0]

    pad = partial(jaxpad.pad, padding=amounts, mode=modes, value=7)
    traced = jax.jit(
        lambda x, sizes, **layout: pad(x, sizes=sizes, **layout), static_argnames="channels_first"
    )
    function = in_layout(traced, rank, pick(rng, False, True))
    actual = value_and_pullback(lambda x: function(x, sizes), cotangent, x)
    assert_close(actual, (expected, (gradient,)))


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_item_is_all_fill(mode):
    assert_signal(jaxpad.pad(signal([1, 2]), [1], mode=mode, value=7, sizes=[0]), [7] * 4)


@pytest.mark.parametrize(
    ("mode", "row"), [("pole_symmetric", [3, 4, 1, 2]), ("pole_reflect", [7, 8, 5, 6])]
)
def test_a_row_past_the_pole(mode, row, path):
    x = jnp.arange(1.0, 9).reshape(2, 4, 1)
    assert jaxpad.pad(x, [(1, 0), 0], mode=mode)[0, :, 0].tolist() == row
    with pytest.raises(ValueError, match="even number of longitudes, but there are 3"):
        jaxpad.pad(x[:, :3], [1, 1], mode=mode)


@pytest.mark.parametrize("mode", ["symmetric", "reflect"])
def test_a_meridian_goes_round_both_poles(mode, path):
    x = np.arange(24.0, dtype=np.float32).reshape(4, 6, 1)
    if mode == "reflect":
        x[0], x[-1] = -1, -2  # A row on a pole is one point.
    far_side = np.roll(x, 3, 1)[::-1] if mode == "symmetric" else np.roll(x, 3, 1)[-2:0:-1]
    circle = np.concatenate([x, far_side])
    expected = np.pad(circle[np.arange(-9, 15) % len(circle)], [(0, 0), (2, 2), (0, 0)], "wrap")
    assert_close(jaxpad.pad(x, [(9, 11), 2], mode=(f"pole_{mode}", "wrap")), expected)
