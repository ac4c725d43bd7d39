"""Whether a model is being streamed, and which plans can run a chunk at a time."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax

from jaxpad._plan.errors import ArgumentValueError

COLLECTION = "stream"
PAST_SCOPE = "past_frames"  # It names the equations that put a layer's past before a chunk.
# "starting" while a state is made, "running" for a chunk, or None. It is part of jit's cache key.
phase = jax.make_user_context(default_value=None)
# The length of the latest `CausalPad`'s result, and how many of those frames are past ones.
lead: ContextVar[tuple[int, int] | None] = ContextVar("lead", default=None)


class ChunkError(ArgumentValueError):
    def __init__(self, frames: int, stride: int) -> None:
        self.frames, self.stride = frames, stride
        self.advise("make each chunk a multiple of the product of the model's strides")

    def advise(self, advice: str) -> None:
        self.args = (
            f"a chunk reaches this layer with {self.frames} frames, which is not a positive "
            f"multiple of its stride, {self.stride}; {advice}",
        )


@contextlib.contextmanager
def streamed(name: str) -> Iterator[None]:
    """Around one call of a model."""
    token = lead.set(None)
    try:
        with phase(name):
            yield
    finally:
        lead.reset(token)


def check_chunk(frames: int, stride: int) -> None:
    if frames % stride or not frames:
        raise ChunkError(frames, stride)


ADVICE = (
    "jaxpad.tiling.stream runs a trained model unchanged. A causal layer streams here as a "
    "submodule from jaxpad.linen or jaxpad.nnx; padding='CAUSAL' makes a layer causal, but shifts "
    "its output, so it needs training. If its first spatial axis is not time, call it inside "
    "`with jaxpad.streaming.timeless():`"
)


def refusal(reason: str) -> ArgumentValueError:
    return ArgumentValueError(f"it cannot be streamed, as it {reason}; {ADVICE}")


def refuse_stream(reason: str) -> None:
    if phase.value:
        raise refusal(reason)


def looks_back(time: Any) -> int:
    """How many frames before a chunk a causal operation reads. `time` is a stencil's plan."""
    outputs, inputs = time.period
    if time.reach(outputs - 1, outputs - 1)[1] >= inputs:
        if _has_its_past(time):
            return 0
        raise refusal("looks ahead in time")
    check_chunk(time.length, inputs)
    if time.count * inputs != time.length * outputs:
        raise refusal("pads or crops each chunk")
    return max(-time.reach(0, 0)[0], 0)


def _has_its_past(time: Any) -> bool:
    """Whether `time` is a VALID window, on the result of a `CausalPad` that fits it."""
    (length, past), (outputs, inputs) = lead.get() or (None, 0), time.period
    first, last = time.reach(0, 0)
    is_valid = length == time.length and outputs == 1 and first == 0
    return is_valid and last < past + inputs and time.count * inputs == time.length - past


def check_stateless(time: Any) -> None:
    """In a stream, an operation that keeps no state must read its own chunk and nothing else."""
    if phase.value and looks_back(time):
        raise refusal("looks back in time and keeps no state")
