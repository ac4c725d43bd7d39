"""A stream is right up to the length at which its function becomes another, and fails there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import tiling
from jaxpad.streaming import Stream
from jaxpad.torchlike import functional
from tests.layers import attention
from tests.programs import conv
from tests.streaming.feeding import assert_streams, feed
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((2, 9600, 2))


def louder_past(length):
    return lambda x: conv(x) * (2 if x.shape[1] > length else 1)


def with_positions_from_numpy(x):
    return x + np.arange(x.shape[1], dtype="f")[:, None] * (2 if x.shape[1] > 8000 else 1)


LONG = {
    "a branch": louder_past(8000),
    "a range of lengths": lambda x: conv(x) * (2 if 8000 < x.shape[1] < 8100 else 1),
    "one length": lambda x: conv(x) * (2 if x.shape[1] == 8001 else 1),
    "a crop": lambda x: conv(x)[:, :8000],
    "a branch in NumPy": with_positions_from_numpy,
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", LONG)
def test_a_signal_may_reach_the_longest_length_and_no_more(name):
    stream = assert_streams(LONG[name], X, 320, [8000, 7001])
    place = "f" if name == "a crop" else r".*limits.py:\d+"
    with pytest.raises(ValueError, match=f"8001 frames, but with more than 8000, {place} does"):
        feed(stream, X, 320, [8001, 7001])
    too_long, right = feed(stream, X, 320, [8001, 7001], step=jax.jit(stream.step))
    assert np.isnan(too_long[-1]).all()
    assert_close(right, jax.jit(LONG[name])(X[:, :7001])[1])


def test_an_endless_signal_stops_at_the_longest_length():
    stream = Stream(louder_past(100_000), X, axis=1)
    state, step = stream.initial_state(), jax.jit(stream.step)
    for _ in range(10):
        state, y, _ = stream.step(state, X)
    assert np.isfinite(y).all() and np.isnan(step(state, X)[1]).all()
    with pytest.raises(ValueError, match="105600 frames, but with more than 100000"):
        stream.step(state, X)


def test_a_signal_may_end_at_the_shortest_length_and_no_sooner():
    stream = assert_streams(louder_past(2048), X, 1600, [2049, 3000])
    with pytest.raises(ValueError, match=r"2048 frames, but with fewer than 2049, mul at"):
        feed(stream, X, 1600, [2048, 3000])
    too_short, right = feed(stream, X, 1600, [2048, 3000], step=jax.jit(stream.step))
    assert len(too_short) and np.isnan(too_short).all() and np.isfinite(right).all()


def test_a_signal_may_not_end_where_only_a_very_short_one_is_padded():
    def f(x):  # As EnCodec's first layer.
        extra = max(7 - x.shape[1], 0)
        x = jnp.pad(x, [(0, 0), (0, extra), (0, 0)]) if extra else x
        x = jnp.pad(x, [(0, 0), (6, 0), (0, 0)], "reflect")
        return conv(x[:, : x.shape[1] - extra], normal((7, 2, 2)), padding="VALID")

    stream = assert_streams(f, X, 4, [7, 30])
    with pytest.raises(ValueError, match="5 frames, but with fewer than 7"):
        feed(stream, X, 4, [5, 30])


def test_an_echo_that_no_short_trace_shows():
    assert_streams(lambda x: x.at[:, 8000:].add(x[:, :-8000] / 2), X, 1600, [9600, 5000])


def counting(f, lengths):
    return lambda x: lengths.append(x.shape[1]) or f(x)


def test_a_loop_in_python_is_refused_after_short_traces():
    def f(x):
        return jnp.stack([x[:, : t + 1].sum(1) for t in range(x.shape[1])], 1)

    lengths = []
    with pytest.raises(ValueError, match="does something else"):
        Stream(counting(f, lengths), X[:, :4], axis=1)
    assert max(n for n in lengths if isinstance(n, int)) <= 2048


def test_a_known_end_is_traced():
    stream = assert_streams(lambda x: x * {121: 3}.get(x.shape[1], 1), X, 16, [90, 150])
    with pytest.raises(ValueError, match=r"after 121 frames, and at that length mul at .* does"):
        feed(stream, X, 16, [121, 150])


def test_a_range_of_real_ints_is_found_before_any_step():
    def f(x):
        return x * (3 if 100 < int(x.shape[1]) < 140 else 1)

    stream = assert_streams(f, X, 16, [140, 150])
    inside, past = feed(stream, X, 16, [121, 150], step=jax.jit(stream.step))
    assert np.isnan(inside).all()
    assert_close(past, X[1, :150])


def test_a_remainder_of_a_real_int_is_refused():
    with pytest.raises(ValueError, match=r"cannot be streamed.* mul at .* does something else"):
        Stream(lambda x: x * (3 if int(x.shape[1]) % 7 == 2 else 1), X[:, :4], axis=1)


def test_a_mask_from_numpy_stays_small():
    def hide(scores, n):
        return jnp.where(np.triu(np.tri(n, dtype=bool), -4), scores, -1e9)

    lengths = []
    assert_streams(counting(attention(hide), lengths), X, 14, [60, 9])
    assert max(n for n in lengths if isinstance(n, int)) <= 4096


@pytest.mark.quick(1)
@pytest.mark.parametrize("stride", [1, 2048])
def test_a_long_hop_takes_a_few_traces(stride):
    def f(x):
        y = conv(
            jnp.pad(x, [(0, 0), (0, -x.shape[1] % 2048), (0, 0)]), stride=stride, padding=[(2, 0)]
        )
        return jnp.repeat(y, stride, 1)[:, : x.shape[1]]

    lengths = []
    assert_streams(counting(f, lengths), X, 2048, [4097, 3000])
    assert len(lengths) < 50


def test_a_signal_may_not_end_where_python_pads_it():
    def f(x):
        return conv(jnp.pad(x, [(0, 0), (0, 1), (0, 0)]) if x.shape[1] % 2 else x, stride=2)

    stream = assert_streams(f, X, 320, [400, 320])
    with pytest.raises(ValueError, match="ended after 401 frames"):
        feed(stream, X, 320, [401, 320])


def test_a_generator_does_not_take_a_function_for_one_with_other_limits():
    def joined(f, x):
        return np.concatenate(list(tiling.stream(f, np.split(x, 30, 1), axis=1)), 1)

    assert_close(joined(lambda x: conv(x) * 1, X), conv(X))
    with pytest.raises(ValueError, match=r"^stream: .* with more than 8000"):
        joined(louder_past(8000), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.image.resize(x, (2, x.shape[1] // 10, 2), "linear"),
        lambda x: jax.image.resize(x, (2, x.shape[1] * 2, 2), "nearest"),
        lambda x: functional.interpolate(x.swapaxes(1, 2), scale_factor=3).swapaxes(1, 2),
    ],
)
def test_a_resize_sets_no_limit(f):
    Stream(f, X[:, :10], axis=1).check_length(10**8)


@pytest.mark.slow
def test_a_resize_by_a_fraction_that_has_no_ties():
    def f(x):
        return jax.image.resize(x, (2, x.shape[1] * 5 // 3, 2), "nearest")

    assert_streams(f, X, 6, [165, 60])


@pytest.mark.slow
def test_a_difference_over_a_far_distance():
    assert_streams(lambda x: x[:, 8000:] - x[:, :-8000], X, 1600, [9600, 8100])


def test_integers_are_not_valid_once_a_table_has_run_out():
    tokens, table = np.ones((1, 4), "int32"), jnp.arange(6, dtype="int32")
    stream = Stream(lambda x: x + table[: x.shape[1]], tokens[:, :2], axis=1)
    state, y, valid = stream.step(stream.initial_state(), tokens)
    assert y.tolist() == [[1, 2, 3, 4]] and valid.all()
    assert not jax.jit(stream.step)(state, tokens)[2].any()
    with pytest.raises(ValueError, match="longer than a table"):
        stream.step(state, tokens)
