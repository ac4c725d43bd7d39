"""Whether a model is being streamed, and which plans can run a chunk at a time."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, TypeAlias

from jaxpad._plan.bins import Bins
from jaxpad._plan.border import Border
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.fir import Fir
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.window import Window

Phase: TypeAlias = Literal["starting", "running", None]
phase: ContextVar[Phase] = ContextVar("phase", default=None)

CAUSAL_ADVICE = (
    "use a module of jaxpad.linen or jaxpad.nnx with padding='CAUSAL', or CausalPad; if its first "
    "spatial axis is not time, call it inside `with jaxpad.streaming.timeless():`"
)


@contextlib.contextmanager
def in_phase(value: Phase) -> Iterator[None]:
    token = phase.set(value)
    try:
        yield
    finally:
        phase.reset(token)


def check_chunk(frames: int, stride: int) -> None:
    if frames % stride:
        raise ArgumentValueError(
            f"a chunk reaches this layer with {frames} frames, which is not a multiple of its "
            f"stride, {stride}; make each chunk a multiple of the product of the model's strides"
        )


def refuse_stream(reason: str) -> None:
    if phase.get():
        raise ArgumentValueError(f"it cannot be streamed, as it {reason}; {CAUSAL_ADVICE}")


def check_stateless(time: Window | Bins | Border | Resampling | Fir) -> None:
    """In a stream, an operation that keeps no state must read its own chunk and nothing else."""
    if not phase.get():
        return
    outputs, inputs = time.period
    if time.reach(outputs - 1, outputs - 1)[1] >= inputs:
        refuse_stream("looks ahead in time")
    if time.reach(0, 0)[0] < 0:
        refuse_stream("looks back in time and keeps no state")
    check_chunk(time.length, inputs)
    if time.count * inputs != time.length * outputs:
        refuse_stream("pads or crops each chunk")
