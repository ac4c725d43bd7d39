"""Streams a causal model, whose chunks give as many outputs as they would in one shot."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxpad._plan.errors import ArgumentError, ArgumentTypeError, ArgumentValueError, named
from jaxpad.streaming import _arguments as arguments
from jaxpad.streaming._migration import is_format_1
from jaxpad.streaming._state import State
from jaxpad.streaming._stream import ReusableStream

Run = Callable[..., Any]  # It takes a model, its weights, the chunk, and further arguments.
_recent: collections.deque[CausalStream] = collections.deque(maxlen=16)


@named
def initial_state(module: Any, variables: Any, chunk: Any, *args: Any, **kwargs: Any) -> State:
    """The state before the first chunk. Only the shape and the dtype of `chunk` are used.

    Further arguments go to `module.apply`.
    """
    return stream_of(_apply_linen, module, variables, chunk, args, kwargs).state_for(chunk)


@named
def apply(
    module: Any, variables: Any, state: Any, chunk: Any, *args: Any, **kwargs: Any
) -> tuple[State, Any]:
    """Runs a causal `module` on the next chunk. Returns the new state and the output.

    Put `jax.jit` around it, because each call traces the module again.

    >>> model = jaxpad.linen.MaxPool((2,), padding="CAUSAL")
    >>> state = jaxpad.streaming.initial_state(model, {}, jnp.zeros((2, 1)))
    >>> for chunk in jnp.array([[[-4.0], [-1.0]], [[-3.0], [-5.0]]]):
    ...     state, y = jaxpad.streaming.apply(model, {}, state, chunk)
    ...     print(y[:, 0])
    [-4. -1.]
    [-1. -3.]

    Args:
        module: A linen module that never looks ahead. Time is the first axis that it looks along.
        variables: Those of `module.init`, or a checkpoint.
        state: From `initial_state`, or from the call for the chunk before.
        chunk: A whole number of the model's strides. Its length may change from call to call.
        args, kwargs: Further arguments of `module.apply`, such as `method`.
    """
    stream = stream_of(_apply_linen, module, variables, chunk, args, kwargs)
    return stream.advance(state, variables, chunk, args, kwargs)


def _apply_linen(module: Any, variables: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
    return module.apply(variables, chunk, *args, **kwargs)


class CausalStream(ReusableStream):
    """`varies` says which of the further arguments' arrays are signals too, as a mask may be."""

    def __init__(
        self, run: Run, model: Any, weights: Any, chunk: Any, rest: Any, varies: list[bool]
    ) -> None:
        self.run, self.model, self.varies = run, model, varies
        self.rest = arguments.split([rest])[0]
        signals, *others = self.arranged(weights, chunk, rest)
        self._read(self._function(model, rest), signals, others, axis=None, choose=min)
        self._check_causal()

    @property
    def is_reusable(self) -> bool:
        """Whether it may outlive the transform that it was made in: it closes over no tracer."""
        return all(node.is_known for node in self._machine.constants)

    def serves(self, run: Run, model: Any, weights: Any, chunk: Any, rest: Any) -> bool:
        # A trace does not show custom derivatives, so the model must be equal too.
        if run is not self.run or not _is_same(model, self.model):
            return False
        if arguments.split([rest])[0] != self.rest:
            return False
        signals, *others = self.arranged(weights, chunk, rest)
        fits = self._has_types_of(signals, others)
        return fits and self.is_reading_of(self._function(model, rest))

    def _function(self, model: Any, rest: Any) -> Callable[..., Any]:
        run, varies, form = self.run, self.varies, arguments.split([rest])[0]

        def f(signals: Any, weights: Any, fixed: list[Any]) -> Any:
            (chunk, timed), untimed = signals, iter(fixed)
            timed = iter(timed)
            ((args, kwargs),) = form.filled([next(timed if is_so else untimed) for is_so in varies])
            return run(model, weights, chunk, *args, **kwargs)

        return f

    def state_for(self, chunk: Any) -> State:
        return self._machine.initial_state(arguments.placed_type(jax.tree.leaves(chunk)[0]))

    def advance(
        self, state: Any, weights: Any, chunk: Any, args: Any, kwargs: Any
    ) -> tuple[State, Any]:
        if is_format_1(state):
            state = self._migration.from_format_1(state, self.state_for(chunk))
        return self.step(state, *self.arranged(weights, chunk, (args, kwargs)))[:2]

    def arranged(self, weights: Any, chunk: Any, rest: Any) -> tuple[Any, Any, list[Any]]:
        arrays = list(zip(arguments.split([rest])[1], self.varies))
        return (
            (chunk, [a for a, is_so in arrays if is_so]),
            weights,
            [a for a, is_so in arrays if not is_so],
        )

    def _check_causal(self) -> None:
        timeline, schedule = self._machine.timeline, self._machine.schedule
        if self.delay:
            late = (s for s in timeline.steps if len(s.axes) == 1 and schedule.delays[s][0] > 0)
            problem = f"{next(late).node.place} looks ahead in time"
        elif any(schedule.offset(result, result.axes[0]) for result in timeline.results):
            uneven = [
                s for s in timeline.steps if s.looks_at and s.axes and schedule.offset(s, s.axes[0])
            ]
            problem = f"{(uneven or timeline.results)[-1].node.place} pads or crops the signal"
        else:
            return
        raise ArgumentValueError(
            f"the model is not causal, as {problem}; use jaxpad.streaming.Stream, which runs it "
            "unchanged and says which frames are valid"
        )


def stream_of(
    run: Run, model: Any, weights: Any, chunk: Any, args: Any, kwargs: Any
) -> CausalStream:
    """Reading a model takes a moment, so the last few are remembered."""
    if run is _apply_linen and not (hasattr(model, "apply") and isinstance(weights, Mapping)):
        raise ArgumentTypeError(
            f"a stream needs a linen module and its variables, got {type(model).__name__} and "
            f"{type(weights).__name__}; for an NNX model use jaxpad.nnx.Stream"
        )
    rest = args, kwargs
    stream = next((s for s in tuple(_recent) if s.serves(run, model, weights, chunk, rest)), None)
    if stream is None:
        stream = _read(run, model, weights, chunk, rest)
        if stream.is_reusable:
            _recent.appendleft(stream)
    stream.check_chunk(stream.arranged(weights, chunk, rest)[0])
    return stream


def _read(run: Run, model: Any, weights: Any, chunk: Any, rest: Any) -> CausalStream:
    arrays, signal = arguments.split([rest])[1], arguments.signal_types(chunk)[0]
    try:
        return CausalStream(run, model, weights, chunk, rest, [False] * len(arrays))
    except ArgumentError:
        leading = signal.shape[: min(2, max(signal.ndim - 1, 1))]
        varies = [array.shape[: len(leading)] == leading for array in arrays]
        if not any(varies):
            raise
        return CausalStream(run, model, weights, chunk, rest, varies)


def _is_same(model: Any, other: Any) -> bool:
    try:
        return model is other or (hash(model) == hash(other) and model == other)
    except TypeError:  # It holds a list or an array.
        return False
