"""Models that the reader is known to get wrong, or to refuse though it need not.

Each is a strict expected failure, so a change that mends one must move it among the other tests.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import streaming
from tests.layers import attention, unit
from tests.programs import KERNEL, conv
from tests.ragged.test_apply import assert_each_alone
from tests.streaming.feeding import assert_streams
from tests.support import assert_close, normal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xfail(strict=True),
    pytest.mark.usefixtures("default_promotion"),
]
X = normal((2, 48, 2))


@contextlib.contextmanager
def refusal_allowed(is_allowed):
    try:
        yield
    except ValueError as error:
        if not (is_allowed and "f cannot" in str(error)):
            raise


def mask_from_the_first_position(scores, n):
    t = jnp.arange(n)
    age = (t - t[:1])[:, None] - t
    return jnp.where((age >= 0) & (age < 4), scores, -1e9)


STREAMS = {
    "an echo": (lambda x: x.at[:, 8000:].add(x[:, :-8000] / 2), 9600),
    "a mask from the first position": (attention(mask_from_the_first_position), 320),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream(name):
    f, length = STREAMS[name]
    assert_streams(f, normal((1, length, 2)), 160, [length])


ITEMS = {
    "a test for an int": (lambda x: x / (x.shape[1] if isinstance(x.shape[1], int) else 1), False),
    "a length in a set": (lambda x: x * (2 if x.shape[1] in {16, 32} else 1), True),
    "two strides": (lambda x: x[:, ::2] + jnp.repeat(x[:, ::4], 2, 1), False),
    "a ceiling": (lambda x: x[:, : math.ceil(x.shape[1] / 3)], False),
    "positions from NumPy": (lambda x: x * np.arange(x.shape[1])[:, None], False),
}


@pytest.mark.parametrize("name", ITEMS)
def test_a_ragged_batch(name):
    f, may_refuse = ITEMS[name]
    with refusal_allowed(may_refuse):
        assert_each_alone(f, X, np.array([[48], [32]]))


def test_the_gradient_of_a_stream_through_a_root():
    def f(x, kernel):
        return unit(conv(x, kernel))

    def streamed(kernel):
        x = np.pad(X, [(0, 0), (0, 4), (0, 0)])
        stream = streaming.Stream(f, x, kernel)
        return stream.step(stream.initial_state(), x, kernel, sizes=48)[1].sum()

    assert_close(jax.grad(streamed)(KERNEL), jax.grad(lambda k: f(X, k).sum())(KERNEL), 1e-4)
