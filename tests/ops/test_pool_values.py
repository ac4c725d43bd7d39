"""Pooling at the edges, with values worked out from the definitions."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import adaptive_avg_pool, avg_pool, lp_pool, max_pool, max_pool_with_indices, min_pool
from tests.support import assert_close, assert_signal, gradient_of_sum, normal, signal

NAN, INF = np.nan, np.inf
pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.parametrize(
    ("pool", "x", "arguments", "options", "expected"),
    [
        (max_pool, [1, 2, 3, 4, 5, 6], ((3,), 2), {"ceil_mode": True}, [3, 5, 6]),
        (max_pool, [1, 2, 3, 4, 5], ((2,), 2, 1), {"ceil_mode": True}, [1, 3, 5]),
        (max_pool, [1, 2], ((3,), 2), {"ceil_mode": True}, [2]),
        (max_pool, [1, 5, 2, 4, 3], ((2,),), {"window_dilation": 2}, [2, 5, 3]),
        (max_pool, [1, 5, 2, 4], ((2,), 1, "causal"), {}, [1, 5, 5, 4]),
        (min_pool, [1, 5, 2, 4], ((2,), 1, "SAME"), {}, [1, 2, 2, 4]),
        (avg_pool, [3, 6, 9, 12], ((3,), 2, 1), {"ceil_mode": True}, [3, 9, 6]),
        (avg_pool, [3, 6, 9], ((3,), 1, 1), {}, [3, 6, 5]),
        (avg_pool, [3, 6, 9], ((3,), 1, 1), {"count_include_pad": False}, [4.5, 6, 7.5]),
        (avg_pool, [3, 6, 9], ((2,),), {"divisor": 1}, [9, 15]),
        (avg_pool, [2, 4, 6, NAN], ((2,), 2), {"mask": np.arange(4) < 3}, [3, 6]),
        (max_pool, [-2, -4, NAN, 9], ((2,), 2), {"mask": np.arange(4) < 2}, [-2, 0]),
        (adaptive_avg_pool, [1, 2, 3, 4, 5], ((3,),), {}, [1.5, 3, 4.5]),
        (adaptive_avg_pool, [1, 3], ((3,),), {}, [1, 2, 3]),
        (adaptive_avg_pool, [1, 3], ((None,),), {}, [1, 3]),
        (lp_pool, [-3, 4], ((2,),), {"p": 1}, [7]),
        (lp_pool, [-5, 4], ((2,),), {"p": INF}, [5]),
        (lp_pool, [3e30, 4e30], ((2,),), {}, [5e30]),
        (lp_pool, [INF, 1, NAN], ((2,),), {}, [INF, NAN]),
    ],
)
def test_values(variant, pool, x, arguments, options, expected):
    assert_signal(variant(lambda x: pool(x, *arguments, **options))(signal(x)), expected)


@pytest.mark.parametrize(
    ("pool", "x", "options", "expected"),
    [
        (max_pool, [0, 0, 0, 0], {"strides": 2}, [1, 0, 1, 0]),
        (max_pool, [1, 9, 2], {}, [0, 2, 0]),
        (max_pool, [1, 5, 2, 4, 3], {"window_dilation": 2}, [0, 1, 1, 0, 1]),
        (max_pool, [NAN, NAN, 9, NAN], {"strides": 2}, [0, 1, 0, 1]),
        (min_pool, [NAN, NAN, 3, 3], {"strides": 2}, [0, 1, 1, 0]),
        (lp_pool, [0, 0, 3, 4], {"strides": 2}, [0, 0, 0.6, 0.8]),
        (lp_pool, [0, 0, 0, 4], {"strides": 2, "p": 0.5}, [0, 0, 0, 1]),
        (lp_pool, [0, 0, 0, -4], {"strides": 2, "p": 1}, [0, 0, 0, -1]),
        (lp_pool, [3e30, 4e30, -3e-30, 4e-30], {"strides": 2}, [0.6, 0.8, -0.6, 0.8]),
    ],
)
def test_gradients(variant, pool, x, options, expected):
    gradient = variant(gradient_of_sum(partial(pool, window_shape=(2,), **options)))
    assert_signal(gradient(signal(x)), expected)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -INF), ("int8", -128), ("bool", 0)])
def test_padding_never_wins(dtype, lowest):
    values, indices = max_pool_with_indices(signal([lowest] * 3, dtype), (3,), 1, 1)
    chex.assert_type([values, indices], [jnp.dtype(dtype), jnp.dtype("int32")])
    assert_signal(values, [lowest] * 3)
    assert_signal(indices, [0, 0, 1])


def test_masked_entries_never_win():
    mask = np.array([False, True, False, False])
    values, indices = max_pool_with_indices(signal([5, -INF, 1, 2]), (2,), 2, mask=mask)
    assert_signal(values, [-INF, 0])
    assert_signal(indices, [1, -1])


@pytest.mark.parametrize(
    "pool",
    [
        partial(max_pool, window_shape=(2, 2), strides=2),
        partial(min_pool, window_shape=(3, 3), strides=2, padding=1),
        partial(max_pool, window_shape=(64, 64), strides=64),
        partial(lp_pool, window_shape=(2, 2), strides=2, p=INF),
        partial(jaxpad.adaptive_max_pool, output_size=(1, 1)),
        partial(jaxpad.adaptive_max_pool, output_size=(7, 7)),
    ],
)
@pytest.mark.optimized
def test_nan_survives_in_a_large_array(pool):
    x = normal((2, 128, 128, 8))
    x[1, 42, 78, 3] = NAN
    assert np.isnan(pool(x)).sum() == 1
    assert gradient_of_sum(pool)(x)[1, 42, 78, 3] != 0


@pytest.mark.quick(3)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(dtype):
    ones = jnp.ones((64, 64, 1), dtype)
    for y in avg_pool(ones, (32, 32), 32), adaptive_avg_pool(ones, (1, 1)):
        chex.assert_trees_all_equal(y, jnp.ones_like(y, dtype), strict=True)
    assert gradient_of_sum(partial(avg_pool, window_shape=(32, 32)))(ones)[31, 31, 0] == 1
    peak = ones.at[31, 31].set(2)
    assert gradient_of_sum(partial(max_pool, window_shape=(32, 32)))(peak)[31, 31, 0] == 1024


@pytest.mark.optimized
def test_long_sums_stay_accurate():
    assert_signal(adaptive_avg_pool(jnp.full((100_003, 1), 0.1), (1,)) / 1000, [1e-4])


def test_integers():
    x = signal([200, 200], jnp.uint8)
    chex.assert_trees_all_equal(avg_pool(x, (2,)), signal([200]), strict=True)
    chex.assert_trees_all_equal(max_pool(x, (2,)), x[:1], strict=True)
    lowest = signal([-128, 127], jnp.int8)
    chex.assert_trees_all_equal(min_pool(lowest, (2,), 1, "SAME"), lowest, strict=True)


def test_the_euclidean_norm_curves_at_a_zero_entry():
    hessian = jax.hessian(lambda x: lp_pool(x[:, None], (2,)).sum())
    assert_close(hessian(jnp.array([0.0, 4.0])), np.array([[0.25, 0], [0, 0]]))
    assert_close(hessian(jnp.zeros(2)), np.zeros((2, 2)))


@pytest.mark.parametrize("channels_first", [False, True])
def test_global_mean_of_many_channels(channels_first):
    x = normal((2, 17, 70, 90))
    expected = x.mean((2, 3) if channels_first else (1, 2), keepdims=True)
    assert_close(adaptive_avg_pool(x, (1, 1), channels_first=channels_first), expected)


def test_complex_input_has_a_mean_and_a_norm():
    x = signal([3j, 4], jnp.complex64)
    assert_close(avg_pool(x, (2,)), signal([2 + 1.5j], jnp.complex64))
    assert_signal(lp_pool(x, (2,)), [5])


@pytest.mark.parametrize("pool", [max_pool, avg_pool, lp_pool])
def test_spellings(pool):
    x = normal((7, 8, 2))
    expected = pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    assert_close(pool(x, [3, 3], 2, 1), expected)
    assert_close(pool(x.tolist(), np.array([3, 3]), np.int64(2), np.ones((2, 2), int)), expected)
    assert_close(pool(x, (3, 3), 2, "same"), pool(x, (3, 3), 2, "SAME"))


def test_one_program_serves_every_length():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def mean(x, length):
        return adaptive_avg_pool(x, (1,), mask=jnp.arange(4) < length)

    chex.clear_trace_counter()
    for length in range(1, 5):
        assert_signal(mean(signal([2, 4, 6, 8]), length), [length + 1])


@pytest.mark.parametrize("zeros", [0, 1, 40])
@pytest.mark.parametrize(
    ("values", "cotangent", "expected"),
    [([1.8e38, 2.4e38], 1, [0.6, 0.8]), ([3e-35, 0], 65536, [65536, 0])],
)
@pytest.mark.optimized
def test_the_gradient_of_a_norm_at_the_ends_of_the_range(values, cotangent, expected, zeros, path):
    x, window = signal(values + [0] * zeros), (2 + zeros // 2,)
    gradient = jax.grad(lambda x: cotangent * jaxpad.lp_pool(x, window)[0, 0])(x)
    assert_signal(gradient, expected + [0] * zeros)


@pytest.mark.parametrize("extra", [0, 5])
@pytest.mark.optimized
def test_a_long_mean_does_not_drift(extra, path):
    x = jnp.full((1_000_003 + extra, 1), 0.1)
    assert_signal(jaxpad.avg_pool(x, (1_000_003,), 5), [0.1] * (1 + extra // 5))
    assert_signal(jaxpad.adaptive_avg_pool(x, (5,)), [0.1] * 5)


@pytest.mark.quick(3)
@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("stride", [1, 2])
def test_circular_pools_wrap_as_flax_convolutions_do(size, stride, path):
    x = np.random.default_rng(0).standard_normal((6, 7, 2), np.float32)
    wrapped = np.pad(x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0)], "wrap")
    for pool in jaxpad.avg_pool, jaxpad.lp_pool, jaxpad.max_pool:
        expected = pool(wrapped, (3, size), stride, ("SAME", "VALID"))
        np.testing.assert_allclose(
            pool(x, (3, size), stride, ("same", "circular")), expected, 1e-6, 1e-6
        )
    indices = jaxpad.max_pool_with_indices(x, (3, size), stride, ("SAME", "CIRCULAR"))[1]
    np.testing.assert_array_equal(x.reshape(-1, 2)[indices, [0, 1]], expected)
