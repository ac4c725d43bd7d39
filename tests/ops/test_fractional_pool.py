from functools import partial

import jax
import numpy as np
import pytest

import jaxpad
from tests import reference
from tests.support import (
    assert_close,
    in_layout,
    ints,
    normal,
    pick,
    seeds,
    value_and_pullback,
    with_ties,
)

pytestmark = pytest.mark.usefixtures("path")


@pytest.mark.quick(5)
@seeds(12)
def test_matches_reference(seed):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    rank = seed % 3 + 1
    spatial = ints(rng, 4, [3000, 12, 6][rank - 1], rank)
    sizes = ints(rng, 1, 3, rank)
    counts = [ints(rng, 1, n - k + 1, 1)[0] for n, k in zip(spatial, sizes)]
    x = with_ties(rng, (2, *spatial, 3))
    x[rng.random(x.shape) < pick(rng, 0, 0.2)] = np.nan

    samples = np.asarray(jax.random.uniform(key, (2, 3, rank)))
    cotangent = with_ties(rng, (2, *counts, 3))
    expected, indices, gradient = (
        np.zeros(cotangent.shape),
        np.zeros(cotangent.shape),
        np.zeros(x.shape),
    )
    for item, channel in np.ndindex(2, 3):
        starts = map(reference.fractional_starts, spatial, sizes, counts, samples[item, channel])
        cells = [
            [reference.Cell(range(s, s + k), k) for s in axis] for axis, k in zip(starts, sizes)
        ]
        plane = (item, ..., slice(channel, channel + 1))
        expected[plane], indices[plane], pullback = reference.pool(
            reference.maximum, x[plane], cells
        )
        gradient[plane] = pullback(cotangent[plane])

    def bind(pool):
        return in_layout(
            partial(pool, key, window_shape=sizes, output_size=counts), rank, seed % 2 == 1
        )

    actual = value_and_pullback(bind(jaxpad.fractional_max_pool), cotangent, x)
    assert_close(actual, (expected, (gradient,)))
    assert_close(bind(jaxpad.fractional_max_pool_with_indices)(x), (expected, indices))


def test_the_key_decides_the_windows():
    pool = partial(
        jaxpad.fractional_max_pool, x=normal((20, 20, 4)), window_shape=(2, 2), output_size=13
    )
    assert_close(pool(jax.random.key(0)), pool(jax.random.PRNGKey(0)))
    assert (pool(jax.random.key(0)) != pool(jax.random.key(1))).any()
