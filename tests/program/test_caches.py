"""What was made for one model is never used for another, nor after the model has changed."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpad import accelerate, streaming, tiling
from tests.programs import KERNEL, conv
from tests.support import assert_close, compiles, normal

X = normal((2, 24, 2))
pytestmark = pytest.mark.usefixtures("default_promotion")


def streamed(f, x=X):
    return np.concatenate(list(tiling.stream(f, np.split(x, [8, 16], 1), axis=1)), 1)


def with_a_cell(weights):
    cell = jax.jit(lambda carry, frame: jnp.tanh(carry @ weights + frame))

    def step(carry, frame):
        return (cell(carry, frame),) * 2

    return lambda x: lax.scan(step, jnp.zeros((2, 2)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def with_a_number_in_a_loop(number):
    def step(carry, frame):
        return (carry * np.float32(number) + frame,) * 2

    return lambda x: lax.scan(step, jnp.zeros((2, 2)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def with_a_callback(number):
    def f(x):
        gain = jax.pure_callback(lambda: np.float32(number), jax.ShapeDtypeStruct((), "f"))
        return conv(x) * gain

    return f


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        (with_a_cell, KERNEL[0], KERNEL[1]),
        (with_a_cell, jnp.asarray(KERNEL[0]), jnp.asarray(KERNEL[1])),
        (with_a_number_in_a_loop, 0.101, 0.104),
    ],
)
def test_a_stream_of_a_second_model(model, first, second):
    with np.printoptions(precision=2):
        streamed(model(first))
        assert_close(streamed(model(second)), model(second)(X))


@pytest.mark.parametrize("run", [lambda f: accelerate(f)(X), lambda f: tiling.blend(f, X, [24])])
def test_a_second_callback(run):
    run(with_a_callback(2))
    assert_close(run(with_a_callback(3)), 3 * conv(X))


@pytest.mark.parametrize(
    "run",
    [streamed, lambda f: tiling.apply(f, X, [8])],
    ids=["a stream", "tiles"],
)
def test_weights_that_are_changed_in_place(run):
    kernel = KERNEL.copy()
    run(partial(conv, kernel=kernel))
    kernel *= -2
    assert_close(run(partial(conv, kernel=kernel)), -2 * conv(X))
    assert_close(run(partial(conv, kernel=KERNEL.copy())), conv(X))


def test_two_models_that_differ_only_at_an_odd_length():
    def halved(x, after):
        return conv(x, stride=2, padding=[(1, after(x.shape[1]))])

    streamed(partial(halved, after=lambda length: 0))
    f = partial(halved, after=lambda length: length % 2)
    assert_close(streamed(f, X[:, :21]), f(X[:, :21]))


@pytest.mark.parametrize("layer", [conv, lambda x: x - x.mean()], ids=["halos", "stages"])
def test_tiles_of_numbers_that_print_alike(layer):
    scaled = jax.jit(lambda gain, x: layer(x) * gain)
    with np.printoptions(precision=2):
        for gain in np.array(0.101, "f"), np.array(0.104, "f"):
            assert_close(tiling.apply(partial(scaled, gain), X, [8]), layer(X) * gain)


class Scaled(nn.Module):
    gain: np.ndarray

    def __call__(self, x, options):
        return conv(x, padding=[(2, 0)]) * self.gain * options.gain


def test_a_linen_module_and_an_argument_that_are_changed_in_place(caplog):
    model, options = Scaled(np.ones(2, "f")), type("Options", (), {"gain": 1.0})()

    def run():
        state = streaming.initial_state(model, {}, X, options)
        return streaming.apply(model, {}, state, X, options)[1]

    first = run()
    assert compiles(caplog, run) == 0
    model.gain[...] = 2
    assert_close(run(), 2 * first)
    options.gain = 3.0
    assert_close(run(), 6 * first)
