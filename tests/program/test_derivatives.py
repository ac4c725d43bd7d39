"""A custom derivative is the whole call's in every client, or an error."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import ragged, streaming, tiling
from tests.layers import summed_directions, unit
from tests.programs import KERNEL, conv
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X, LENGTH = normal((1, 48, 2)), 38


def with_gradient(pullback, forward=jnp.tanh):
    layer = jax.custom_vjp(jnp.tanh)
    layer.defvjp(lambda x: (forward(x), x), lambda x, g: (pullback(x, g),))
    return layer


def with_tangent(pushforward, forward=jnp.tanh):
    layer = jax.custom_jvp(jnp.tanh)
    layer.defjvp(lambda xs, ts: (forward(xs[0]), pushforward(ts[0])))
    return layer


def two_levels(x):
    return (
        x + jnp.repeat(conv(conv(x, stride=2), stride=2, padding=[(1, 1)]), 4, 1)[:, : x.shape[1]]
    )


around_a_skip = jax.custom_vjp(two_levels)
around_a_skip.defvjp(lambda x: jax.vjp(two_levels, x), lambda pullback, g: pullback(2 * g))
straight_through = jax.custom_vjp(lambda x: conv(x))
straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g,))
# Each with whether its derivative keeps to each frame, as a stream needs.
LAYERS = {
    "linear": (with_gradient(lambda x, g: -jnp.where(x > 0, g, 0) / 3), True),
    "a tangent": (with_tangent(jnp.negative), True),
    "other results": (with_gradient(lambda x, g: g / 2, jnp.sin), True),
    "other results with a tangent": (with_tangent(jnp.negative, jnp.sin), True),
    "guided": (with_gradient(lambda x, g: jnp.where((x > 0) & (g > 0), g, 0)), True),
    "clipped": (with_gradient(lambda x, g: jnp.clip(g, -0.3, 0.3)), True),
    "shifted": (with_gradient(lambda x, g: g + jnp.sign(x) + 1), True),
    "straight through": (straight_through, True),
    "a root": (unit, True),
    "a logarithm": (lambda x: jnp.log(x**2) + jnp.sqrt(abs(x)), True),
    "a root on merged frames": (lambda x: unit(x.reshape(-1, 2)).reshape(x.shape), True),
    "centred": (with_gradient(lambda x, g: g - g.mean(1, keepdims=True)), False),
    "by the length": (with_gradient(lambda x, g: g / g.shape[1]), False),
    "a tangent by an int": (with_tangent(lambda t: t / int(t.shape[1])), False),
    "reaching further": (with_gradient(lambda x, g: conv(g)), False),
    "a tangent reaching further": (with_tangent(conv), False),
    "around a skip": (around_a_skip, False),
}


def whole(f, x, kernel):
    return f(x[:, :LENGTH], kernel)


def tiled(f, x, kernel):
    return tiling.apply(partial(f, kernel=kernel), x[:, :LENGTH], [8])


def on_a_ragged_batch(f, x, kernel):
    return ragged.apply(partial(f, kernel=kernel), x, jnp.array([[LENGTH]]))[0]


def streamed(f, x, kernel):
    stream = streaming.Stream(f, x, kernel, axis=1)
    state, first, _ = stream.step(stream.initial_state(), x, kernel, sizes=LENGTH)
    return jnp.concatenate([first, stream.step(state, x, kernel, sizes=0)[1]], 1)


def loss_and_gradients(layer, client):
    def f(x, kernel):
        return conv(layer(conv(x, kernel)))

    def loss(x, kernel):
        return jnp.sin(client(f, x, kernel)).sum()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(X, KERNEL)


@pytest.mark.quick(12)
@pytest.mark.parametrize("client", [tiled, on_a_ragged_batch, streamed])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name, client):
    layer, keeps_to_each_frame = LAYERS[name]
    if client is streamed and not keeps_to_each_frame:
        with pytest.raises(ValueError, match="has a custom derivative that"):
            loss_and_gradients(layer, client)
    else:
        assert_close(loss_and_gradients(layer, client), loss_and_gradients(layer, whole), 1e-4)


@pytest.mark.parametrize("client", [tiled, on_a_ragged_batch, streamed])
def test_the_results_are_those_of_the_rule_only_under_grad(client):
    layer = LAYERS["other results"][0]
    y = jax.jit(partial(client, lambda x, kernel: layer(x)))(X, KERNEL)
    assert_close(y[:, :LENGTH], np.tanh(X[:, :LENGTH]))
    assert_close(loss_and_gradients(layer, client), loss_and_gradients(layer, whole), 1e-4)


def test_tiles_may_overlap_only_where_a_derivative_is_linear():
    layer = LAYERS["clipped"][0]
    assert_close(loss_and_gradients(layer, tiled), loss_and_gradients(layer, whole), 1e-4)


def test_the_loop_of_a_stream_sees_no_filler():
    expected = loss_and_gradients(summed_directions, whole)
    assert_close(loss_and_gradients(summed_directions, streamed), expected, 1e-4)
