"""A state belongs to its program, whatever the weights are and whether or not it is accelerated."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax import lax

import jaxpad
from jaxpad import streaming
from jaxpad.streaming import Stream
from tests.programs import KERNEL, conv
from tests.releases import streams
from tests.support import ROOT, assert_close, normal

X = normal((2, 8, 2))
pytestmark = pytest.mark.usefixtures("default_promotion")
causal = partial(conv, padding=[(2, 0)])


def recurrence(activation):
    def step(carry, frame):
        return (activation(carry + frame),) * 2

    return lambda x: lax.scan(step, jnp.zeros((2, 2)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


@pytest.mark.parametrize(
    ("f", "other"),
    [
        (causal, lambda x: conv(x, KERNEL[:2], padding=[(2, 0)], dilation=2)),
        (causal, lambda x: conv(x, padding=[(1, 1)])),
        (lambda x: causal(jnp.tanh(x)), lambda x: causal(jax.nn.relu(x))),
        (lambda x: causal(x).cumsum(1), lambda x: causal(x.cumsum(1))),
        (partial(lax.cumsum, axis=1), partial(lax.cummax, axis=1)),
        (recurrence(jnp.tanh), recurrence(jnp.sin)),
    ],
)
def test_the_state_of_another_program_with_the_same_shapes_is_refused(f, other):
    state, stream = Stream(f, X, axis=1).initial_state(), Stream(other, X, axis=1)
    shapes = ([a.shape for a in jax.tree.leaves(s)] for s in (state, stream.initial_state()))
    assert next(shapes) == next(shapes)
    for step in stream.step, jax.jit(stream.step):
        with pytest.raises(ValueError, match="state is that of another stream"):
            step(state, X)


def test_the_weights_and_the_length_of_a_chunk_change_no_key():
    def f(x, kernel):
        return causal(jnp.tanh(conv(x, kernel))).cumsum(1)

    state = Stream(f, X, KERNEL).initial_state()
    assert sorted(state["kept"]) == ["past_0", "past_1", "total_0"]
    chex.assert_trees_all_equal(state, Stream(partial(f, kernel=-KERNEL), X[:, :3]).initial_state())


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "edge_pads" else [pytest.mark.slow]) for n in streams.MODELS],
)
def test_a_plain_and_an_accelerated_stream_take_turns(name):
    f = streams.MODELS[name]
    both = [streams.stream_of(g) for g in (f, jaxpad.accelerate(f))]
    state, pieces = both[0].initial_state(), []
    while not both[0].finished(state).all():
        state, *piece = streams.take_a_step(both[len(pieces) % 2], state, len(pieces))
        pieces.append(piece)
    y, valid = (np.concatenate(parts, 1) for parts in zip(*pieces))
    assert_close(y[0, valid[0]], jax.jit(f)(streams.X[:1])[0], 1e-4)


# Saved states have these as keys, so a change to one needs a migration.
FINGERPRINTS = {
    "residual_stack": "5eed409472094525",
    "looking_ahead": "b1a39639e2f3fdc8",
    "gated": "ff4889ded41b55d7",
    "codec": "4bb90e8a5c684965",
    "unet": "d1285dfcf6c630eb",
    "resizes": "635cdce7f86e244e",
    "pools": "ea770638ca16f60a",
    "own_layers": "7e6f954e6235af44",
    "conformer": "1a04a4d0cbae18f9",
    "recurrent": "36efaaf50448fa45",
    "layers_in_a_scan": "4f1029e0f056c78d",
    "running_sums": "6a9121f0146f0e2f",
    "other_orders": "5d46a0c81c276e04",
    "video": "a4db6d43071165c8",
    "spectral": "f1ce242deb5baa13",
    "joined": "f4239736c16b8622",
    "constant_pads": "2e69cc841609a159",
    "reflect_pads": "defdf1a7d865a448",
    "edge_pads": "3304ae2da070024b",
    "causal_attention": "c62d269abffcdda0",
    "attention_ahead": "6336e9ac5233e9ea",
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_fingerprint_is_the_same_on_every_jax(name):
    assert list(streams.stream_of(streams.MODELS[name]).initial_state()["format"]) == [
        FINGERPRINTS[name]
    ]


def saved_in_format_2(name, way):
    file = ROOT / "tests/data/43dbeee/states" / f"{name}.msgpack"
    return serialization.msgpack_restore(file.read_bytes())[way]["2"]["state"]


def test_a_state_of_format_2_restarts_and_is_migrated_under_jit():
    f, chunk = streams.residual_stack, streams.X[:, :8]
    state = streaming.restart(saved_in_format_2("residual_stack", "plain"), [True] * 3)
    assert_close(jax.jit(streams.stream_of(f).step)(state, chunk)[1], f(chunk))


def test_a_state_of_format_2_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="format 2, but does not fit this model"):
        streams.stream_of(streams.joined).finished(saved_in_format_2("pools", "plain"))
