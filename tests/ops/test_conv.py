"""Convolution, against worked values, a NumPy loop and its own transpose."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import ragged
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

X, KERNEL = signal([1, 2, 3, 4]), np.float32([1, 10, 100])[:, None, None]
MODES = ["constant", "reflect", "symmetric", "edge", "wrap"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "VALID"}, [321, 432]),
        ({}, [210, 321, 432, 43]),
        ({"strides": 2}, [321, 43]),
        ({"strides": 2, "padding": "same_lower"}, [210, 432]),
        ({"padding": "CAUSAL"}, [100, 210, 321, 432]),
        ({"mode": "reflect"}, [212, 321, 432, 343]),
        ({"mode": "EDGE"}, [211, 321, 432, 443]),
        ({"mode": "wrap"}, [214, 321, 432, 143]),
        ({"strides": 2, "padding": "CIRCULAR"}, [214, 432]),
        ({"strides": 2, "mode": "wrap"}, [321, 143]),
        ({"padding": [(4, 0)], "bias": [0.5]}, [0.5, 0.5, 100.5, 210.5, 321.5, 432.5]),
    ],
)
def test_worked_values(options, expected, path):
    assert_signal(jaxpad.conv(X, KERNEL, **options), expected)


def draw(rng, longest=7):
    rank, groups = pick(rng, 1, 2, 2, 3, 4), pick(rng, 1, 1, 2, 3)
    sizes = ints(rng, 1, (5, 3, 2, 2)[rank - 1], rank)
    kernel = with_ties(rng, (*sizes, pick(rng, 1, 2, 17), groups * pick(rng, 1, 3)))
    options = {
        "strides": ints(rng, 1, 3, rank),
        "padding": [ints(rng, 0, 3, 2) for _ in sizes],
        "mode": [pick(rng, *MODES) for _ in sizes],
        "kernel_dilation": ints(rng, 1, 2, rank),
        "feature_group_count": groups,
    }
    spatial = [2 * size + rng.integers(longest // rank + 1) for size in sizes]
    x = with_ties(rng, (*pick(rng, (), (2,), (2, 2)), *spatial, groups * kernel.shape[-2]))
    return x, kernel, with_ties(rng, kernel.shape[-1:]), options


@seeds(12)
def test_against_the_loop(seed, path):
    rng = np.random.default_rng(seed)
    x, kernel, bias, options = draw(rng)

    def loop(x, kernel):
        return reference.conv(x, kernel, *options.values())

    def conv(x, kernel, bias, channels_first):
        return jaxpad.conv(x, kernel, bias=bias, **options, channels_first=channels_first)

    expected = loop(x, kernel) + bias
    cotangent = with_ties(rng, expected.shape)
    function = in_layout(conv, kernel.ndim - 2, pick(rng, False, True))
    y, (dx, dk, db) = value_and_pullback(function, cotangent, x, kernel, bias)
    assert_close(y, expected)
    # It is linear in each, so a random direction checks a gradient.
    u, v = normal(x.shape), normal(kernel.shape)
    assert np.vdot(dx, u) == pytest.approx(np.vdot(loop(u, kernel), cotangent), 1e-4, 1e-3)
    assert np.vdot(dk, v) == pytest.approx(np.vdot(loop(x, v), cotangent), 1e-4, 1e-3)
    assert_close(db, cotangent.reshape(-1, len(bias)).sum(0))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint8", "complex64", "float16", "bfloat16"])
def test_dtypes(dtype, path):
    x, kernel = np.arange(12).reshape(6, 2) % 3, np.arange(8).reshape(2, 2, 2) % 3
    y = jaxpad.conv(
        x.astype(dtype), kernel.astype(dtype), 2, 1, mode="edge", bias=np.ones(2, dtype)
    )
    chex.assert_type(y, dtype)
    assert_close(np.complex64(y), reference.conv(x, kernel, [2], [(1, 1)], ["edge"], [1], 1) + 1)


def test_a_wider_result_does_not_overflow():
    x = np.full((3, 1), 100, np.int8)
    assert jaxpad.conv(x, x[:, None], padding="VALID", preferred_element_type="int32") == 30000


@pytest.mark.parametrize("mode", ["pole_reflect", "pole_symmetric"])
def test_the_poles(mode, path):
    x, kernel = normal((2, 5, 8, 3)), normal((3, 3, 3, 2))
    expected = jaxpad.conv(jaxpad.pad(x, (1, 1), mode=mode), kernel, padding="VALID")
    assert_close(jaxpad.conv(x, kernel, mode=mode), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (32, 32), (32, 8)])
@pytest.mark.optimized
def test_a_large_input_keeps_a_nan_to_its_windows(value, channels, groups, path):
    x, kernel = normal((2, 40, 40, channels)), normal((3, 3, channels // groups, channels))
    x[1, 17, 22] = value
    with jax.default_matmul_precision(None):
        y = jaxpad.conv(x, kernel, feature_group_count=groups)
    expected = np.zeros(y.shape, bool)
    expected[1, 16:19, 21:24] = True
    np.testing.assert_array_equal(~np.isfinite(y), expected)


@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", 1])
def test_the_transpose_is_the_gradient(padding, path):
    x, kernel = normal((2, 8, 6, 4)), normal((4, 3, 2, 6))
    options = {"strides": (2, 1), "padding": padding, "feature_group_count": 2}
    y, pullback = jax.vjp(partial(jaxpad.conv, kernel=kernel, **options), x)
    transposed = jaxpad.conv_transpose(y, kernel, transpose_kernel=True, **options)
    assert_close(transposed, pullback(y)[0], 1e-4)


@pytest.mark.quick(4)
@seeds(9)
def test_a_ragged_item_is_as_it_is_alone_whatever_the_filler(seed, path):
    rng = np.random.default_rng(seed)
    x, kernel, bias, options = draw(rng)
    rank = kernel.ndim - 2
    x = with_ties(rng, (3, *x.shape[-rank - 1 :]))
    options["padding"] = pick(
        rng, "SAME", "SAME", "VALID", "CAUSAL", "SAME_LOWER", options["padding"]
    )
    options["mode"] = pick(rng, "constant", options["mode"])
    sizes = np.maximum(np.array(x.shape[1:-1]) - rng.integers(4, size=(3, rank)), 0)
    x[~np.asarray(ragged.mask(sizes, x.shape[1:-1]))] = np.nan

    def together(x, kernel, bias):
        y, counts = ragged.conv(x, sizes, kernel, bias=bias, **options)
        return jnp.sin(y).sum(), (y, counts)

    def alone(x, kernel, bias):
        y, counts = jnp.zeros_like(stored), []
        for i, size in enumerate(sizes):
            try:
                item = jaxpad.conv(x[(i, *map(slice, size))], kernel, bias=bias, **options)
            except ValueError:  # It is too short.
                counts.append(0)
                continue
            y = y.at[(i, *map(slice, item.shape))].set(item)
            counts.append(np.prod(item.shape[:-1]))
        return jnp.sin(y).sum(), (y, jnp.array(counts))

    def results(function):
        return jax.jit(jax.grad(function, (0, 1, 2), has_aux=True))(x, kernel, bias)

    gradients, (stored, counts) = results(together)
    assert_close((gradients, (stored, counts.prod(-1))), results(alone), 1e-4)


def test_an_item_shorter_than_the_window_has_size_zero():
    y, sizes = ragged.conv(np.ones((2, 4, 1), "f"), [[1], [4]], KERNEL, padding="VALID", bias=[1.0])
    assert (y[..., 0].tolist(), sizes.tolist()) == ([[0, 0], [112, 112]], [[0], [2]])


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_the_names_of_lax_work_on_a_ragged_batch(name):
    expected = getattr(jaxpad, name)(X, KERNEL, rhs_dilation=2)
    assert_close(getattr(ragged, name)(X, [4], KERNEL, rhs_dilation=2)[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"padding": "VALID", "kernel_dilation": 2},
            r"kernel of size \(3,\) with kernel_dilation \(2,\) exceeds",
        ),
        ({"padding": "CIRCULAR", "mode": "edge"}, "wraps around, but mode is 'edge'"),
        ({"padding": -1}, "padding must be at least 0"),
        ({"mode": "mirror"}, "mode must be one of"),
        ({"mode": "pole_reflect"}, "needs an axis of longitude"),
        ({"bias": [1.0, 2.0]}, r"bias has shape \(2,\) but needs \(1,\)"),
        ({"feature_group_count": 2}, "does not fit 1 input channels"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=f"^conv: .*{message}"):
        jaxpad.conv(X, KERNEL, **options)
