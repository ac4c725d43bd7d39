import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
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


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([1, 2], [0, 5, 4, 0, 0]),
        ([-1, 5], [0] * 5),
        ([-5, 4], [0, 0, 0, 0, 4]),
        ([2, 2], [0, 0, 4, 0, 0]),
    ],
)
def test_known_values(variant, indices, expected):
    unpool = variant(lambda x, indices: jaxpad.max_unpool(x, indices, (5,)))
    assert_signal(unpool(signal([5, 4]), signal(indices, "int32")), expected)


@pytest.mark.parametrize("x64", [False, True])
def test_a_far_int64_index_does_not_wrap_into_range(x64):
    with jax.enable_x64(x64):
        assert_signal(jaxpad.max_unpool(signal([5]), np.array([[2**32 + 1]]), (2,)), [0, 0])


def test_pool_then_unpool_has_the_true_gradient(path):
    def round_trip(x):
        return jaxpad.max_unpool(*jaxpad.max_pool_with_indices(x, (2,)), (3,))

    assert_signal(gradient_of_sum(round_trip)(signal([1, 9, 2])), [0, 1, 0])


@seeds(10)
def test_matches_a_loop(seed):
    rng = np.random.default_rng(seed)
    rank, batch = pick(rng, 1, 2, 3), ints(rng, 1, 2, rng.integers(3))
    pooled, full = (
        ((70, 70), (99, 99)) if seed == 0 else (ints(rng, 1, 4, rank), ints(rng, 1, 5, rank))
    )
    x = normal((*batch, *pooled, 3), seed)
    indices = rng.integers(-2, np.prod(full) + 2, x.shape)
    cotangent = normal((*batch, *full, 3))
    writers = {
        (*i[: len(batch)], *np.unravel_index(indices[i], full), i[-1]): i
        for i in np.ndindex(x.shape)
        if 0 <= indices[i] < np.prod(full)
    }
    expected, gradient = np.zeros(cotangent.shape), np.zeros(x.shape)
    for output, i in writers.items():
        expected[output], gradient[i] = x[i], cotangent[output]

    def unpool(x, channels_first):
        moved = np.moveaxis(indices, -1, len(batch)) if channels_first else indices
        return jaxpad.max_unpool(x, moved, full, channels_first=channels_first)

    actual = value_and_pullback(in_layout(unpool, len(full), seed % 2 == 1), cotangent, x)
    assert_close(actual, (expected, (gradient,)))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("index", [np.uint64(2**32 + 1), np.int64(2**32 + 1), np.int64(1 - 2**32)])
def test_a_wide_index_does_not_wrap_into_range(index, x64, path):
    with jax.enable_x64(x64):
        indices = np.full((1, 1), index)
        y = jaxpad.max_unpool(
            np.ones((1, 1), np.float32), jnp.asarray(indices) if x64 else indices, (3,)
        )
    assert not y.any()
