"""A mask counts as a band only if that follows from how it is computed."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad.streaming import Stream
from tests.layers import attention, band
from tests.streaming.feeding import assert_streams, feed
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 480, 2))
LOOKUP = np.array([False] * 3 + [True] * 5 + [False])


def hiding(mask):
    def hide(scores, n):
        return jnp.where(mask(jnp.arange(n)[:, None], jnp.arange(n)), scores, -1e9)

    return attention(hide)


BANDS = {
    "a distance": lambda i, j: abs(i - j) <= 3,
    "a clipped distance": lambda i, j: jnp.clip(i - j, -1, 6) % 7 < 6,
    "blocks": lambda i, j: i // 5 == j // 5,
    "blocks by their starts": lambda i, j: (j >= i - i % 4 - 4) & (j <= i),
    "blocks in floats": lambda i, j: abs(jnp.floor(i / 4) - jnp.floor(j / 4)) <= 1,
    "every other key": lambda i, j: ((i - j) % 2 == 0) & (j <= i) & ~(i - j > 8),
    "a table": lambda i, j: jnp.asarray(LOOKUP)[jnp.clip(i - j + 4, 0, 8)],
    "a sum": lambda i, j: 1.0 * (j <= i) + (j > i - 3) > 1.5,
    "wider for every 128th": lambda i, j: (j <= i) & (i - j <= jnp.where(i % 128 == 100, 50, 3)),
    "wider for one": lambda i, j: (abs(i - j) < 2) | ((i == 300) & (abs(i - j) < 40)),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", BANDS)
def test_a_band(name):
    assert_streams(hiding(BANDS[name]), X, 160, [480, 333], tolerance=1e-4)


@pytest.mark.parametrize("name", BANDS)
def test_the_state_holds_just_the_keys_of_the_band(name):
    i, j = np.arange(480)[:, None], np.arange(480)
    ages = np.where(BANDS[name](i, j), i - j, 0)
    kept = Stream(hiding(BANDS[name]), X[:, :7], axis=1).initial_state()["kept"]
    assert max(array.shape[1] for array in kept.values()) == np.ptp(ages)


@pytest.mark.parametrize(
    "is_global",
    [
        lambda i, j: i == 100_000,
        lambda i, j: (i - j == 70_000) & (j % 3 == 1),
        lambda i, j: jnp.sin(i * 1e-5) > 0.99,
    ],
)
def test_a_far_key_of_a_late_query_is_no_band(is_global):
    with pytest.raises(ValueError, match=r"looks (at all positions|back to the start)"):
        Stream(hiding(lambda i, j: (abs(i - j) < 3) | is_global(i, j)), X[:, :4], axis=1)


def test_a_query_whose_keys_a_fixed_mask_hides_is_nan():
    f = hiding(lambda i, j: (abs(i - j) < 3) & (i != 7))
    y, _ = feed(Stream(f, X[:, :4], axis=1), X, 4, [20, 20])
    assert np.flatnonzero(np.isnan(y).any(1)).tolist() == [7]
    assert_close(np.delete(y, 7, 0), np.delete(f(X[:1, :20])[0], 7, 0))


def test_a_query_whose_keys_the_data_hide_is_nan_and_spoils_no_other():
    def f(x):
        is_real = x[..., 0] < 1
        mask = nn.make_attention_mask(is_real, is_real, dtype=bool) & band(x.shape[1], 3)
        y = x[:, :, None]
        for _ in range(2):
            y = nn.dot_product_attention(y, y, y, mask=mask)
        return y[:, :, 0]

    y, _ = feed(Stream(f, X[:, :4], axis=1), X, 4, [40, 40])
    is_real = X[0, :40, 0] < 1
    assert (np.isfinite(y).all(1) == is_real).all() and not is_real.all()
    assert_close(y[is_real], jax.jit(f)(X[:1, :40])[0][is_real])


IN_BLOCKS = {
    "its own block": (lambda i, j: i // 14 == j // 14, 0),
    "three blocks": (lambda i, j: (j // 14 <= i // 14) & (i // 14 - j // 14 < 3), 0),
    "in floats": (lambda i, j: jnp.floor(i / 14) == jnp.floor(j / 14), 0),
    "up to its end": (lambda i, j: (j < (i // 14 + 1) * 14) & (i - j < 20), 0),
    "by a remainder": (lambda i, j: i - i % 14 == j - j % 14, 0),
    "the next block too": (lambda i, j: abs(i // 14 - j // 14) <= 1, 3 * 14),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", IN_BLOCKS)
def test_blocks_that_the_chunks_hold_whole_add_no_delay(name):
    mask, delay = IN_BLOCKS[name]
    layer = hiding(mask)
    stream = assert_streams(lambda x: layer(layer(layer(x))), X, 28, [99, 70], tolerance=1e-4)
    assert (stream.delay, stream.multiple) == (delay, 14)


def test_blocks_that_are_out_of_step_with_the_chunks_are_a_band():
    f = hiding(lambda i, j: (i + 3) // 14 == (j + 3) // 14)
    assert assert_streams(f, X, 14, [99, 70], tolerance=1e-4).delay == 13


def cut_from_a_wider_mask(scores, n):
    """As transformers makes it, with room for one more key."""
    mask = jnp.triu(jnp.full((n, n + 1), -1e9), 1) + jnp.tril(jnp.full((n, n + 1), -1e9), -4)
    return scores + mask[:, :n]


def written_over(scores, n):
    mask = jnp.where(band(n, 3), 0, -1e9)
    return scores + jnp.zeros((n, n)).at[:, :n].set(mask)


@pytest.mark.parametrize("hide", [cut_from_a_wider_mask, written_over])
def test_a_mask_that_is_cut_or_copied(hide):
    assert_streams(attention(hide), X, 5, [33, 12], tolerance=1e-4)


@pytest.mark.parametrize(("queries", "keys"), [(0, 2), (3, 0), (3, 2)])
def test_scores_whose_ends_are_cut(queries, keys):
    def f(x):
        n = x.shape[1]
        scores = jnp.where(band(n, 4), x @ x.mT, 0)[:, : n - queries, : n - keys]
        return scores @ x[:, : n - keys]

    assert_streams(f, X, 5, [33, 12], tolerance=1e-4)


def test_a_bias_that_counts_from_the_end_is_refused():
    """MPT's is the end of a table."""
    f = attention(lambda s, n: jnp.where(band(n, 3), s + jnp.arange(9999.0)[-n:], -1e9))
    with pytest.raises(ValueError, match=r"slice.*test_masks.py.*another length"):
        Stream(f, X[:, :4], axis=1)


def with_alibi(hidden):
    """As BLOOM in Flax, which adds the bias to the mask before the scores."""
    return attention(lambda s, n: s + (jnp.where(band(n, 3), 0, hidden) + jnp.arange(n) / 8))


def test_a_bias_that_grows_is_hidden_only_by_a_mask_that_it_cannot_offset():
    assert_streams(with_alibi(np.finfo("f").min), X, 5, [33, 12], tolerance=1e-4)
    with pytest.raises(ValueError, match="looks at all positions"):
        Stream(with_alibi(-1e4), X[:, :4], axis=1)
