"""Where a percentile's rank is a whole number, every client takes the whole call's element."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import ragged, tiling
from tests.streaming.feeding import assert_streams
from tests.support import normal

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.parametrize("percentile", [jnp.percentile, jnp.nanpercentile]),
    pytest.mark.parametrize("method", ["higher", "lower"]),
]


@pytest.mark.quick(1)
def test_over_the_positions(percentile, method):
    def f(x):
        return x * 0 + percentile(x, 30, 1, method=method, keepdims=True)

    x = np.random.default_rng(0).permutation(100_001).astype("f").reshape(1, -1, 1)
    np.testing.assert_array_equal(tiling.apply(f, x, 30_000), jax.jit(f)(x))


@pytest.mark.quick(1)
def test_over_the_channels(percentile, method):
    def f(x):
        return jnp.stack([percentile(x, q, -1, method=method) for q in (15, 30, 53, 60)], -1)

    x = normal((1, 24, 101))
    np.testing.assert_array_equal(tiling.apply(f, x, 8), expected := jax.jit(f)(x))
    y, _ = jax.jit(partial(ragged.apply, f))(x, np.array([[24]]))
    np.testing.assert_array_equal(y, expected)
    assert_streams(f, x, 4, [24])
