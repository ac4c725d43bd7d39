"""With a `max_length`, attention may look back to the start, and tables may be cut to fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import tiling
from jaxpad.streaming import Stream, restart
from tests.layers import attention
from tests.programs import conv
from tests.streaming.feeding import feed
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X, TRIANGLE = normal((2, 48, 2)), np.tri(64, dtype=bool)


def hiding(mask):
    return attention(lambda scores, n: jnp.where(mask(n), scores, -1e9))


def by_running_sums(n):
    ones = jnp.ones((n, n), "int32")
    return ones.cumsum(0) >= ones.cumsum(1)


def by_counted_positions(n):
    positions = jnp.ones(n, "int32").cumsum() - 1
    return positions[:, None] >= positions


CAUSAL = hiding(lambda n: jnp.tri(n, dtype=bool))
MODELS = {
    "a triangle": lambda x: CAUSAL(CAUSAL(x)),
    "cut from a constant": hiding(lambda n: jnp.asarray(TRIANGLE)[:n, :n]),
    "cut by NumPy": hiding(lambda n: TRIANGLE[:n, :n]),
    "as in Keras": hiding(by_running_sums),
    "as in transformers": hiding(by_counted_positions),
    "blocks from NumPy": hiding(lambda n: np.arange(n)[:, None] // 3 >= np.arange(n) // 3),
    "after a prompt": lambda x: CAUSAL(jnp.concatenate([jnp.ones((len(x), 9, 2)), x], 1)),
    "after a stride": lambda x: CAUSAL(conv(x, stride=2, padding=[(2, 0)])),
    "sines from NumPy": lambda x: CAUSAL(x * np.sin(np.arange(x.shape[1], dtype="f"))[:, None]),
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("name", MODELS)
def test_an_item_may_reach_max_length_and_no_trace_goes_past_it(name):
    def f(x):
        lengths.append(x.shape[1])
        return MODELS[name](x)

    lengths = []
    stream = Stream(f, X[:, :2], axis=1, max_length=40)
    for item, (y, length) in enumerate(zip(feed(stream, X, 2, [40, 17]), [40, 17])):
        assert_close(y, jax.jit(f)(X[:, :length])[item], 1e-4)
    assert max(n for n in lengths if isinstance(n, int)) == stream.max_length == 40


def test_an_item_that_goes_past_it_is_an_error_or_nan():
    stream = Stream(CAUSAL, X[:, :4], axis=1, max_length=np.int64(10))
    with pytest.raises(ValueError, match=r"reached 12 frames.* more than 10.*max_length"):
        feed(stream, X, 4, [12, 5])
    past, within = feed(stream, X, 4, [12, 10], step=jax.jit(stream.step))
    assert np.isnan(past[8:]).all()
    assert_close(within, CAUSAL(X[:, :10])[1])


def test_a_restart_empties_the_cache_of_one_item():
    stream = Stream(CAUSAL, X[:, :8], axis=1, max_length=16)
    state = restart(stream.step(stream.initial_state(), X[:, :8])[0], np.array([False, True]))
    y = stream.step(state, X[:, 8:16])[1]
    assert_close(y, np.stack([CAUSAL(X[:, :16])[0, 8:], CAUSAL(X[:, 8:16])[1]]))


def test_a_generator_takes_it_too():
    pieces = tiling.stream(CAUSAL, np.split(X, 2, 1), axis=1, max_length=48)
    assert_close(np.concatenate(list(pieces), 1), CAUSAL(X))


def test_a_table_from_numpy_sets_a_limit_of_its_own():
    def f(x):
        return x * np.sin(np.arange(x.shape[1], dtype="f"))[:, None]

    stream = Stream(f, X[:, :4], axis=1)
    assert stream.max_length > 10**5
    assert_close(feed(stream, X, 4, [48, 9])[0], f(X)[0])


def test_attention_that_looks_to_the_end_is_refused_all_the_same():
    with pytest.raises(ValueError, match="looks at all positions"):
        Stream(hiding(lambda n: jnp.tri(n, dtype=bool).T), X[:, :4], axis=1, max_length=40)


@pytest.mark.parametrize("value", [0, 2.5, "64", True])
def test_a_bad_max_length(value):
    with pytest.raises((TypeError, ValueError), match="max_length"):
        Stream(CAUSAL, X[:, :4], axis=1, max_length=value)
