"""Random programs of the layers that are hardest to read. Each client is right, or refuses."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpad import ragged, streaming, tiling
from tests.layers import unit
from tests.program.test_derivatives import LAYERS as CUSTOM
from tests.programs import assert_most_are_taken, batches_of_programs, conv
from tests.streaming.feeding import feed
from tests.support import assert_close, normal, pick

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((3, 240, 2))


def attend(x, mask):
    scores = jnp.where(mask, x @ x.swapaxes(1, 2), -1e9)
    return jax.nn.softmax(scores) @ x


def draw_layer(rng):
    n, k, far = int(rng.integers(20, 230)), int(rng.integers(2, 9)), int(rng.integers(40, 90))
    number = pick(rng, lambda n: n, int)  # With `int`, the function takes no symbol.

    def ages(x):
        t = jnp.arange(x.shape[1])
        return t[:, None] - t

    def in_a_band_of_the_data(x):
        is_heard = (x[:, None, :, 0] > 0) | (ages(x) == 0)
        return attend(x, is_heard & (ages(x) >= 0) & (ages(x) < k))

    def recurrence(x):
        def step(h, frame):
            return (jnp.tanh(h / 2 + unit(frame)),) * 2

        return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return pick(
        rng,
        *[conv, partial(conv, padding=[(2, 0)]), jnp.tanh, unit] * 2,
        partial(conv, stride=2, padding=[(2, 0)]),
        lambda x: x * (2 if number(x.shape[1]) > n else 1),
        lambda x: jnp.sin(x) if x.shape[1] < n // 4 else x,
        lambda x: jnp.pad(x, [(0, 0), (0, -number(x.shape[1]) % k), (0, 0)]),
        lambda x: x / number(x.shape[1]),
        lambda x: x.at[:, far:].add(x[:, :-far] / 2) if x.shape[1] > far else x,
        lambda x: x[:, :n],
        lambda x: attend(x, (abs(ages(x)) < k) | (ages(x) % far == 0)),
        in_a_band_of_the_data,
        recurrence,
        *[pick(rng, *CUSTOM.values())[0]] * 2,
    )


def on_a_ragged_batch(f, lengths):
    ys, sizes = ragged.apply(f, X, np.array(lengths)[:, None])
    return [y[:size] for y, (size,) in zip(ys, sizes.tolist())]


def as_a_stream(f, lengths):
    stream = streaming.Stream(f, X[:, :16], axis=1)
    return feed(stream, X, 16, lengths)


def in_tiles(f, lengths):
    return [tiling.apply(f, x[None, :n], [16])[0] for x, n in zip(X[:1], lengths)]


@pytest.mark.parametrize("client", [on_a_ragged_batch, as_a_stream, in_tiles])
@batches_of_programs(quick=4, slow=30, floor=0.25)
def test_values(client, seeds, floor):
    def check(seed):
        rng = np.random.default_rng([seed, 21])
        layers = [draw_layer(rng) for _ in range(3)]

        def f(x):
            return reduce(lambda x, layer: layer(x), layers, x)

        lengths = rng.integers(100, 241, len(X)).tolist()
        for y, x, length in zip(client(f, lengths), X, lengths):
            assert_close(y, jax.jit(f)(x[None, :length])[0], 1e-4)

    assert_most_are_taken(check, seeds, floor, r"f cannot|f does not take|a signal (has|ended)")
