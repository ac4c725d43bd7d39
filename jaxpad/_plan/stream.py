"""Whether a model is being streamed, and which plans can run a chunk at a time."""

import jax

from jaxpad._plan.bins import Bins
from jaxpad._plan.border import Border
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.fir import Fir
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.window import Window

COLLECTION = "stream"
# "starting" while a state is made, "running" for a chunk, or None. It is part of jit's cache key.
phase = jax.make_user_context(default_value=None)


class ChunkError(ArgumentValueError):
    def __init__(self, frames: int, stride: int) -> None:
        self.frames, self.stride = frames, stride
        self.advise("make each chunk a multiple of the product of the model's strides")

    def advise(self, advice: str) -> None:
        self.args = (
            f"a chunk reaches this layer with {self.frames} frames, which is not a positive "
            f"multiple of its stride, {self.stride}; {advice}",
        )


def check_chunk(frames: int, stride: int) -> None:
    if frames % stride or not frames:
        raise ChunkError(frames, stride)


def refusal(reason: str) -> ArgumentValueError:
    return ArgumentValueError(
        f"it cannot be streamed, as it {reason}; use a submodule from jaxpad.linen or jaxpad.nnx "
        "with padding='CAUSAL', or CausalPad. If its first spatial axis is not time, call it "
        "inside `with jaxpad.streaming.timeless():`"
    )


def refuse_stream(reason: str) -> None:
    if phase.value:
        raise refusal(reason)


def looks_back(time: Window | Bins | Border | Resampling | Fir) -> int:
    """How many frames before a chunk a causal operation reads."""
    outputs, inputs = time.period
    if time.reach(outputs - 1, outputs - 1)[1] >= inputs:
        raise refusal("looks ahead in time")
    check_chunk(time.length, inputs)
    if time.count * inputs != time.length * outputs:
        raise refusal("pads or crops each chunk")
    return max(-time.reach(0, 0)[0], 0)


def check_stateless(time: Window | Bins | Border | Resampling | Fir) -> None:
    """In a stream, an operation that keeps no state must read its own chunk and nothing else."""
    if phase.value and looks_back(time):
        raise refusal("looks back in time and keeps no state")
