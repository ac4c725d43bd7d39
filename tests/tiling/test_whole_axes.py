"""Operations on a whole tiled axis: searches, running totals, ranks, and any on a small grid."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpad import tiling
from jaxpad.tiling._devices import Program
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 70, 53, 2))
HARD = X.round(1)
HARD[0, 40:42, 7, 0], HARD[1, 9, 9], HARD[1, 60, 3] = np.nan, -np.inf, np.inf


def pooled(x):
    return nn.avg_pool(x, (4, 4), (4, 4))


def indexed(x):
    i, j = np.arange(2 * x.shape[1]) // 2, jnp.arange(3 * x.shape[2]) // 3
    return x[:, i[:, None], j]


def with_a_class_token(x):
    tokens = pooled(x).reshape(len(x), -1, 1, 2)
    tokens = jnp.concatenate([jnp.ones((len(x), 1, 1, 2)), tokens], 1)
    y = nn.dot_product_attention(tokens, tokens, tokens)
    return y[:, 0], y[:, 1:].reshape(pooled(x).shape)


WITHOUT_A_WHOLE_GRID = {
    "argmax": lambda x: (x.argmax(1), x.argmin(2), x.argmax(), x.reshape(2, -1, 2).argmin(1)),
    "running sums": lambda x: x.cumsum(1).cumsum(2),
    "a flat running sum": lambda x: x.reshape(2, -1, 2).cumsum(1).reshape(x.shape),
    "running extremes": lambda x: lax.cummax(x, 1, reverse=True) + lax.cumlogsumexp(x, 2),
    "percentiles": lambda x: (
        x / jnp.percentile(x, jnp.array([2, 98]), axis=(1, 2))[1, :, None, None]
    ),
    "a median": lambda x: x - jnp.median(x),
    "percentiles with gaps": lambda x: jnp.nanpercentile(
        jnp.where(x > 1, np.nan, x).reshape(2, -1, 2), jnp.array([2, 50, 98]), axis=1
    ),
    "medians with gaps": lambda x: [
        jnp.nanmedian(jnp.where(x > 1, np.nan, x), axis, keepdims=keeps)
        for axis, keeps in [(None, False), ((1, 2), True)]
    ],
    "a sorted row": lambda x: x.sort(1)[:, -2:],
    "indices that form a grid": indexed,
}
OTHERS = {
    "an FFT of a small grid": lambda x: jnp.fft.rfft2(pooled(x), axes=(1, 2)).real,
    "a small grid between large ones": lambda x: (
        x[:, :68, :52] + pooled(x).sort(1).repeat(4, 1).repeat(4, 2)
    ),
    "a recurrence over a small grid": lambda x: lax.scan(
        lambda c, a: (c / 2 + a, c), jnp.zeros((2, 13, 2)), pooled(x).swapaxes(0, 1)
    )[1],
    "a class token": with_a_class_token,
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("name", WITHOUT_A_WHOLE_GRID)
def test_the_device_never_holds_a_whole_grid(name, monkeypatch):
    def noting(program, device):
        sizes.extend(t.size for t in (*program.jaxpr.in_avals, *program.jaxpr.out_avals))
        return on(program, device)

    sizes, on, f = [], Program.on, WITHOUT_A_WHOLE_GRID[name]
    monkeypatch.setattr(Program, "on", noting)
    assert_close(tiling.apply(f, X, (16, 16)), jax.jit(f)(X), 1e-4)
    assert max(sizes) < X.size / 2


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", OTHERS)
def test_a_grid_that_has_become_small(name):
    assert_close(tiling.apply(OTHERS[name], X, (16, 16)), jax.jit(OTHERS[name])(X), 1e-4)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["running sums", "a median", "indices that form a grid", *OTHERS])
def test_gradients(name):
    def gradient(f):
        return jax.jit(jax.grad(lambda x: sum(jnp.sin(y / 9).sum() for y in jax.tree.leaves(f(x)))))

    f = (WITHOUT_A_WHOLE_GRID | OTHERS)[name]
    assert_close(gradient(lambda x: tiling.apply(f, x, (16, 16)))(X), gradient(f)(X), 2e-4)


def test_a_search_takes_the_first_tie_or_the_first_nan():
    actual = tiling.apply(lambda x: (x.argmax(1), x.reshape(2, -1).argmin(1)), HARD, (16, 16))
    np.testing.assert_equal(jax.device_get(actual), (HARD.argmax(1), HARD.reshape(2, -1).argmin(1)))


@pytest.mark.quick(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint8"])
def test_ranks_are_those_of_numpy(dtype):
    def f(x):
        ranks = x.reshape(2, -1).sort(1)
        return ranks[:, np.array([0, 3000, -3, -1])]

    x = HARD.astype(dtype) if "float" in dtype else (30 * X).astype("int32").astype(dtype)
    actual = np.float32(tiling.apply(f, x, (32, 32)))
    np.testing.assert_equal(actual, np.sort(np.float32(x).reshape(2, -1), 1)[:, [0, 3000, -3, -1]])
