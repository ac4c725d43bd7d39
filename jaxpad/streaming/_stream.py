"""Streams any function that is written for whole signals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._accelerate.rewrite import suspended
from jaxpad._arrays.arguments import Sizes, as_array, as_positions
from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad._program.errors import explained
from jaxpad._program.lengths.probes import Probes
from jaxpad._program.read.graph import Fault
from jaxpad._program.read.structure import Structure
from jaxpad.streaming import _arguments as arguments
from jaxpad.streaming._limits import Limits
from jaxpad.streaming._machine import Machine
from jaxpad.streaming._migration import Migration, is_format_1
from jaxpad.streaming._reading import ask_for_axis, find_time, read
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._state import State, restarted

_WAY_OUT = "move the layer out of f, or call f on the whole signal"


class Stream:
    """Runs `f` a chunk at a time. The valid frames, joined, are `f` of the whole signal.

    >>> smooth = lambda x: jaxpad.conv(x, jnp.ones((3, 1, 1)))
    >>> stream = jaxpad.streaming.Stream(smooth, jnp.zeros((1, 2, 1)))
    >>> state = stream.initial_state()
    >>> for frames, size in ([1.0, 2.0], 2), ([3.0, 0.0], 1):
    ...     state, y, valid = stream.step(state, jnp.array(frames).reshape(1, 2, 1), sizes=[size])
    ...     print(y[valid].ravel())
    [3.]
    [6. 5.]

    Args:
        f: A JAX function of a whole signal, or of a tree of them, and of `args`.
        chunk: An array or a `jax.ShapeDtypeStruct`, or a tree of them. Its length must be a
            multiple of the strides of `f`. Frames count in the signal that has the most.
        args: What does not vary in time, such as the weights. Only their types are read here.
        axis: Time, or a tree with it for each signal. By default it is the only axis along which
            `f` looks at neighbours.
        max_length: The most frames that an item will have. With it, attention may look back to
            the start, and `f` is traced at no greater length. A longer item is an error.

    Attributes:
        delay: The frames of input that `f` looks ahead. It is 0 if `f` is causal.
        multiple: What the length of every chunk must be a multiple of.
        max_length: The most frames that an item may have, or None if there is no limit.
    """

    @named
    def __init__(
        self,
        f: Callable[..., Any],
        chunk: Any,
        *args: Any,
        axis: Any = None,
        max_length: int | None = None,
    ) -> None:
        self._read(f, chunk, args, axis, max_length)
        self.check_chunk(chunk)

    def _read(
        self,
        f: Callable[..., Any],
        chunk: Any,
        args: Sequence[Any],
        axis: Any,
        max_length: int | None = None,
        choose: Callable[[Sequence[int]], int] = ask_for_axis,
    ) -> None:
        if not callable(f):
            raise ArgumentTypeError(f"f must be a function of a signal, got {type(f).__name__}")
        signals, structure = arguments.signal_types(chunk), jax.tree.structure(chunk)
        form, arrays = arguments.split(args)
        self._structure, self._form = structure, form
        if any(0 in signal.shape for signal in signals):
            raise ArgumentValueError(
                f"chunk holds {arguments.describe(signals)}; give one that is not empty"
            )
        dims = [] if axis is None else arguments.read_dims(axis, chunk)
        if max_length is not None:
            max_length = integer("max_length", max_length, minimum=3)
        others = list(map(arguments.type_of, arrays))
        probes = Probes(self._plain(f), signals, dims, others, max_length)
        with _explained(dims):
            timeline = find_time(probes, choose) if axis is None else read(probes)
        with _explained(timeline.probes.dims):
            if timeline.fault:
                raise timeline.fault
            if not timeline.results:
                raise ArgumentValueError(
                    "f returns no arrays; it must return a signal, or a tree of them"
                )
            limits = _past_far_offsets(Limits(Samples(timeline, timeline.probes)))
            self._machine = Machine(limits.timeline, limits, limits.held_back)
        self._migration = Migration(self._machine, self._flat(f))
        self._first = arguments.placed_type(jax.tree.leaves(chunk)[0])
        self.delay, self.multiple = self._machine.schedule.look_ahead(), limits.timeline.period
        self.max_length = limits.longest.length if limits.longest else None

    def _flat(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """As a function of the signals' arrays, and then of the others."""
        structure: Any = self._structure
        form, count = self._form, structure.num_leaves

        def flat(*leaves: jax.Array) -> Any:
            return f(jax.tree.unflatten(structure, leaves[:count]), *form.filled(leaves[count:]))

        return flat

    def _plain(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """The step is accelerated as a whole, so the state is the same whether or not `f` is."""
        flat = self._flat(f)

        def plain(*leaves: jax.Array) -> Any:
            with suspended(True):
                return flat(*leaves)

        return plain

    def _probes_of(self, f: Callable[..., Any]) -> Probes:
        return replace(self._machine.timeline.probes, f=self._plain(f))

    def initial_state(self) -> State:
        """The state before the first chunk: a tree of arrays, which keeps its shapes and dtypes."""
        return self._machine.initial_state(self._first)

    @named
    def step(
        self, state: State, chunk: Any, *args: Any, sizes: Any = None
    ) -> tuple[State, Any, Any]:
        """Takes the next chunk, and returns the new state, the output, and which of that is valid.

        It is a pure function. After an item's end, go on stepping until it has `finished`.

        Args:
            state: From `initial_state`, from `streaming.restart`, or from the step before. One
                that an earlier release saved is migrated.
            chunk: The next frames. Their number may change, but each new one is compiled anew.
            args: Of the types that the stream was made with.
            sizes: For each item, how many frames of this chunk are real. Fewer than all ends its
                signal. By default, no item ends here.

        Returns:
            The state, `y`, and `valid`, which has a bool for each item and each frame of `y`. If
            `y` is a tree, `valid` is a like tree. The other frames of `y` are zero.
        """
        self.check_chunk(chunk)
        (machine, state), signals = self._resume(state), jax.tree.leaves(chunk)
        given = None if sizes is None else self._sizes(machine, sizes, signals, state)
        after, ys, valid = machine.advance(state, signals, self._others(args), given)
        if machine.is_checked and not isinstance(after["spoiled"], jax.core.Tracer):
            taken = np.max(given, 0).reshape(machine.batch) if given else self._frames(signals)
            machine.check_step(state, after, taken)
        structure = machine.timeline.structure
        return after, jax.tree.unflatten(structure, ys), jax.tree.unflatten(structure, valid)

    @named
    def finished(self, state: State) -> jax.Array:
        """For each item, whether it has ended and all its frames have been given out."""
        machine, state = self._resume(state)
        return machine.is_finished(state)

    def _frames(self, signals: Sequence[Any]) -> int:
        return max(x.shape[dim] for x, dim in zip(signals, self._machine.timeline.probes.dims))

    def check_chunk(self, chunk: Any) -> None:
        """Raises unless `step` takes a chunk like this."""
        probes, types = self._machine.timeline.probes, arguments.signal_types(chunk)
        if not self._is_like_the_first(chunk):
            raise ArgumentValueError(
                f"chunk holds {arguments.describe(types)}, but the stream was made for "
                f"{arguments.describe(probes.signals)}; only the length of axis {probes.dims[0]} "
                "may change"
            )
        if (frames := self._frames(types)) % self.multiple or not frames:
            raise ArgumentValueError(
                f"a chunk of {frames} frames does not fit the strides of the model; make the "
                f"length of each chunk a multiple of {self.multiple}"
            )

    def check_length(self, length: int) -> None:
        """Raises unless a signal may end after so many frames."""
        _check_length(self._machine, length)

    def _is_like_the_first(self, chunk: Any) -> bool:
        probes, types = self._machine.timeline.probes, arguments.signal_types(chunk)
        if not arguments.has_structure(chunk, self._structure):
            return False
        if [t.ndim for t in types] != [t.ndim for t in probes.signals]:
            return False
        frames = self._frames(types)
        return all(
            (given.shape, given.dtype)
            == (with_lengths(first.shape, [(dim, int(frames * rate))]), first.dtype)
            for given, first, dim, rate in zip(types, probes.signals, probes.dims, probes.rates)
        )

    def _has_types_of(self, chunk: Any, args: Sequence[Any]) -> bool:
        try:
            self._others(args)
        except ArgumentValueError:
            return False
        return self._is_like_the_first(chunk)

    def _others(self, args: Sequence[Any]) -> list[Any]:
        (form, arrays), expected = arguments.split(args), self._machine.timeline.probes.others
        if form != self._form:
            raise ArgumentValueError(
                "args differ from those that the stream was made with, in their structure or in a "
                "leaf that is not an array; give a number that changes as an array, both times"
            )
        for given, first in zip(map(arguments.type_of, arrays), expected):
            if (given.shape, given.dtype) != (first.shape, first.dtype):
                raise ArgumentValueError(
                    f"args hold {arguments.describe([given])} where the stream was made with "
                    f"{arguments.describe([first])}; make another stream for these"
                )
        return arrays

    def _resume(self, state: Any) -> tuple[Machine, State]:
        machine, state = self._migration.resume(state)
        if not arguments.has_types(state, machine.state_types()):
            raise ArgumentValueError(
                "state is that of another stream; start one with this model, and with a chunk of "
                "this batch and dtype"
            )
        return machine, state

    def _sizes(
        self, machine: Machine, sizes: Any, signals: Sequence[Any], state: State
    ) -> list[jax.Array]:
        frames = self._frames(signals)
        is_tree = len(signals) > 1 and arguments.has_structure(sizes, self._structure)
        is_one_for_each_signal = is_tree and not np.isscalar(jax.tree.leaves(sizes)[0])
        given = jax.tree.leaves(sizes) if is_one_for_each_signal else [sizes]
        arrays = [self._per_item(as_positions("sizes", own)) for own in given]
        _check_length(machine, 0)  # It finds the ends, outside the compiled step.
        is_traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves((sizes, state)))
        if is_traced or len(given) > 1:
            return arrays
        known, seen = np.asarray(arrays[0]).ravel(), np.asarray(state["seen"]).ravel()
        if (wrong := (known < 0) | (known > frames)).any():
            raise ArgumentValueError(
                f"sizes holds {known[wrong][0]}, but sizes run from 0 to {frames}"
            )
        lengths = seen.astype(int) * self.multiple + known
        for length in lengths[(known < frames) & ~machine.has_ended(state).ravel()].tolist():
            _check_length(machine, length)
        return arrays

    def _per_item(self, sizes: jax.Array) -> jax.Array:
        batch, mixer = self._machine.batch, self._machine.timeline.mixer
        if sizes.shape in (batch, (*batch, 1)):
            return sizes
        if not sizes.shape:
            return jnp.broadcast_to(sizes, batch)
        why = f", because the items keep time together: {mixer}" if mixer else ", one for each item"
        raise ArgumentValueError(f"sizes has shape {sizes.shape} but needs {batch}{why}")


class ReusableStream(Stream):
    """One that a cache holds. Python can change any model, so only a new trace shows what it is."""

    def _read(self, *args: Any, **kwargs: Any) -> None:
        super()._read(*args, **kwargs)
        self._program = self._program_in(self._machine.timeline.probes)

    def is_reading_of(self, f: Callable[..., Any]) -> bool:
        try:
            return self._program_in(self._probes_of(f)) == self._program
        except Exception:  # A function may refuse a shape in any way.
            return False

    def _program_in(self, probes: Probes) -> tuple[Structure, object]:
        program, results = probes.trace(self._machine.timeline.length)
        return Structure.of(program), results


@named
def restart(state: State, items: Sizes) -> State:
    """Makes some items of the batch start again, while the others go on.

    Args:
        state: The state of a stream.
        items: Bools with the shape of the batch, True where an item restarts. They may be traced.
    """
    items = as_array("items", items)
    if items.dtype != jnp.bool_:
        raise ArgumentTypeError(
            f"items must be bool, got {items.dtype}; for item i, use jnp.arange(batch) == i"
        )
    if is_format_1(state):
        raise ArgumentValueError(
            "state is not that of a stream; one that was saved in format 1 must take a step first"
        )
    if items.shape != state["seen"].shape:
        raise ArgumentValueError(
            f"items has shape {items.shape} but needs that of the batch, {state['seen'].shape}"
        )
    return restarted(state, items)


def _check_length(machine: Machine, length: int) -> None:
    with _explained(machine.timeline.probes.dims):
        table = machine.table
        machine.limits.check_end(length)
    if length and not table.is_allowed[length % table.cycle]:
        remainder = machine.timeline.length % table.cycle
        raise ArgumentValueError(
            f"a signal ended after {length} frames, but {table.cause(length % table.cycle)}; "
            f"pad the signal to a multiple of {table.cycle}"
            + (f" plus {remainder}" if remainder else "")
        )
    if length:
        machine.limits.check_trace(length)


def _past_far_offsets(limits: Limits) -> Limits:
    """An echo shows only in a long trace. That reading is taken if it holds for short ones too."""
    if limits.change:
        with contextlib.suppress(Fault):
            longer = read(limits.timeline.probes, least=limits.change.length)
            if not longer.fault and longer.length > limits.timeline.length:
                others = Limits(Samples(longer, longer.probes))
                return limits if others.shortest else _past_far_offsets(others)
    return limits


def _explained(dims: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    return explained(f"f cannot be streamed{f' along axis {dims[0]}' if dims else ''}", _WAY_OUT)
