"""Models that the reader is known to get wrong, or to refuse though it need not.

Each is a strict expected failure, so a change that mends one must move it among the other tests.
"""

import contextlib
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import ragged, streaming, tiling
from tests.layers import attention, band
from tests.programs import KERNEL, conv
from tests.ragged.test_apply import assert_each_alone, assert_gradients
from tests.streaming.feeding import assert_streams
from tests.support import assert_close, normal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xfail(strict=True),
    pytest.mark.usefixtures("default_promotion"),
]
X = normal((2, 48, 2))


@contextlib.contextmanager
def refusal_allowed(is_allowed=True):
    try:
        yield
    except ValueError as error:
        if not (is_allowed and "f cannot" in str(error)):
            raise


def padded_pool_from_one(x):
    return lax.reduce_window(x, 1.0, lax.add, (1, 3, 1), (1, 1, 1), "SAME")


def mask_with_wide_rows(scores, n):
    is_wide = (jnp.arange(n) % 128 == 100)[:, None]
    return jnp.where(band(n, 3) | (is_wide & band(n, 50)), scores, -1e9)


def mask_from_the_first_position(scores, n):
    t = jnp.arange(n)
    age = (t - t[:1])[:, None] - t
    return jnp.where((age >= 0) & (age < 4), scores, -1e9)


# A function, the length of its signal, and whether an error would do.
STREAMS = {
    "an echo": (lambda x: x.at[:, 8000:].add(x[:, :-8000] / 2), 9600, False),
    "a crop to a length": (lambda x: x[:, :8000], 9600, True),
    "a far difference": (lambda x: x[:, 8000:] - x[:, :-8000], 9600, True),
    "a branch for short signals": (lambda x: x * (2 if x.shape[1] > 2048 else 1), 320, True),
    "a branch for long signals": (lambda x: x * (2 if x.shape[1] > 8192 else 1), 9600, True),
    "a mask with wide rows": (attention(mask_with_wide_rows), 480, True),
    "a mask from the first position": (attention(mask_from_the_first_position), 320, False),
    "a pool that starts from 1": (padded_pool_from_one, 320, False),
    "a maximum in one channel": (lambda x: x.at[..., 0].max(x[..., 1]), 320, False),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream(name):
    f, length, may_refuse = STREAMS[name]
    with refusal_allowed(may_refuse):
        assert_streams(f, normal((1, length, 2)), 160, [length])


def over_frames(cell):
    return lambda x: lax.scan(lambda c, a: (c + cell(a),) * 2, 0 * x[:, 0], x.swapaxes(0, 1))[
        1
    ].swapaxes(0, 1)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


ITEMS = {
    "a test for an int": (lambda x: x / (x.shape[1] if isinstance(x.shape[1], int) else 1), False),
    "a length in a set": (lambda x: x * (2 if x.shape[1] in {16, 32} else 1), True),
    "a length against a float": (lambda x: x * (2 if x.shape[1] == 32.0 else 1), True),
    "two strides": (lambda x: x[:, ::2] + jnp.repeat(x[:, ::4], 2, 1), False),
    "a ceiling": (lambda x: x[:, : math.ceil(x.shape[1] / 3)], False),
    "positions from NumPy": (lambda x: x * np.arange(x.shape[1])[:, None], False),
    "a pool that starts from 1": (padded_pool_from_one, False),
}


@pytest.mark.parametrize("name", ITEMS)
def test_a_ragged_batch(name):
    f, may_refuse = ITEMS[name]
    with refusal_allowed(may_refuse):
        assert_each_alone(f, X, np.array([[48], [32]]))


def test_a_length_whose_formula_overflows_int32():
    def f(x):
        return jaxpad.resize(x, [x.shape[1] * 16000 // 44100])

    run = jax.jit(partial(ragged.apply, f))
    assert run(np.zeros((1, 220_500, 1), "f"), np.array([[220_500]]))[1].tolist() == [[80_000]]


def test_the_gradient_of_a_loop_over_a_ragged_item():
    def f(kernel, x):
        return over_frames(lambda frame: unit(frame @ kernel[0]))(x)

    assert_gradients(f, KERNEL, X, np.array([[48], [32]]))


def test_the_gradient_of_a_stream_through_a_root():
    def f(x, kernel):
        return unit(conv(x, kernel))

    def streamed(kernel):
        x = np.pad(X, [(0, 0), (0, 4), (0, 0)])
        stream = streaming.Stream(f, x, kernel)
        return stream.step(stream.initial_state(), x, kernel, sizes=48)[1].sum()

    assert_close(jax.grad(streamed)(KERNEL), jax.grad(lambda k: f(X, k).sum())(KERNEL), 1e-4)


def test_a_streamed_sum_in_bfloat16():
    chunks = [np.ones((1, 1, 1), jnp.bfloat16)] * 600
    *_, last = tiling.stream(partial(jnp.cumsum, axis=1), chunks, axis=1)
    assert last.item() == 600


def test_a_gradient_over_many_tiles_in_bfloat16():
    def loss(kernel):
        y = tiling.apply(partial(conv, kernel=kernel), jnp.ones((1, 4096, 2), kernel.dtype), [4])
        return y.astype("float32").sum()

    gradient = jax.jit(jax.grad(loss))(KERNEL.astype(jnp.bfloat16))
    assert_close(np.float32(gradient), np.full(KERNEL.shape, 4096), 1e-2)


@pytest.mark.parametrize(
    "run",
    [
        lambda f: list(tiling.stream(f, [X], axis=1)),
        lambda f: tiling.apply(lambda x: f(x - x.mean()), X, [16]),
        lambda f: ragged.apply(f, X, [[48], [32]]),
    ],
    ids=["stream", "stages", "ragged"],
)
def test_an_effect(run):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x)
        return conv(x)

    with refusal_allowed():
        run(f)
        jax.effects_barrier()
        assert seen
