"""A stream as a generator, over chunks of any length."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad.streaming._limits import Limits
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._stream import ReusableStream


def stream(
    f: Callable[[Any], Any],
    chunks: Iterable[Any],
    *,
    axis: int | None = None,
    block: int | None = None,
    max_length: int | None = None,
) -> Iterator[Any]:
    """Yields pieces of `f(the whole signal)`, as its blocks arrive. It runs `streaming.Stream`.

    `f` is compiled once, and not again for a later signal in blocks of the same shape.

    Args:
        f: A JAX function of one array. It may return a tree of signals.
        chunks: Arrays of any length along `axis`, none included.
        axis: Time, in the chunks. By default it is the only axis along which `f` looks at
            neighbours.
        block: The new frames for each step. By default it is the first chunk's length. It is
            rounded up to a multiple of the strides.
        max_length: As in `streaming.Stream`.
    """
    pieces, done = _pieces(f, chunks, axis, block, max_length), object()
    advance = named(lambda: next(pieces, done), "stream")
    while (piece := advance()) is not done:
        yield piece


def _pieces(
    f: Any, chunks: Iterable[Any], axis: int | None, block: int | None, max_length: int | None
) -> Iterator[Any]:
    axis = None if axis is None else integer("axis", axis)
    block = None if block is None else integer("block", block, minimum=1)
    # They are copied, as a caller may reuse one buffer.
    arrays = (chunk for chunk in map(np.array, chunks) if chunk.size)
    if (first := next(arrays, None)) is None:
        return
    reader, is_reused = _BlockStream.of(f, first, axis, max_length)
    dim, block = reader.dim, block or first.shape[reader.dim]
    block += -block % reader.multiple
    state, held, served = reader.initial_state(), [], 0
    unanswered: list[np.ndarray] | None = []  # The whole signal, until a piece has been given out.
    for chunk in itertools.chain([first], arrays):
        _check_alike(chunk, first, dim)
        held.append(chunk)
        if unanswered is not None:
            unanswered.append(chunk)
        if sum(part.shape[dim] for part in held) >= block:
            frames = np.concatenate(held, dim)
            *blocks, rest = np.split(frames, range(block, frames.shape[dim] + 1, block), dim)
            held, served = [rest], served + len(blocks) * block
            for each in blocks:
                state, pieces = reader.advance(state, each, block)
                unanswered = None if pieces else unanswered
                yield from pieces

    rest = np.concatenate(held, dim)
    length = served + rest.shape[dim]
    if is_reused and not reader.ends_as(f, length):  # The two agree only at other lengths.
        reader = _BlockStream(f, first, axis, max_length)
    try:
        reader.check_length(length)
        last_pieces = reader.flush(state, rest, block)
    except ArgumentValueError:
        if unanswered is None:
            raise
        last_pieces = [f(jnp.concatenate(unanswered, dim))]
    yield from last_pieces


def _check_alike(chunk: np.ndarray, first: np.ndarray, dim: int) -> None:
    def kind(array: np.ndarray) -> tuple[Any, ...]:
        return array.shape[:dim], array.shape[dim + 1 :], jax.dtypes.canonicalize_dtype(array.dtype)

    if kind(chunk) != kind(first):
        raise ArgumentValueError(
            f"a {chunk.dtype} chunk of shape {chunk.shape} follows a {first.dtype} one of shape "
            f"{first.shape}; they may differ only in the length of axis {dim}, so if time is "
            "another, give that as axis"
        )


class _BlockStream(ReusableStream):
    """All items keep time together. Pieces are cut on the host, where that compiles nothing."""

    _recent: ClassVar[collections.deque["_BlockStream"]] = collections.deque(maxlen=4)

    def __init__(self, f: Any, first: np.ndarray, axis: int | None, max_length: int | None) -> None:
        self._read(f, first, (), axis, max_length)
        self.options, self.dim = (axis, max_length), self._machine.timeline.probes.dims[0]

    @classmethod
    def of(
        cls, f: Any, first: np.ndarray, axis: int | None, max_length: int | None
    ) -> tuple["_BlockStream", bool]:
        """Also whether it is an earlier one, with its compiled step, that has the same program."""
        for reader in tuple(cls._recent):
            fits = reader.options == (axis, max_length) and reader._has_types_of(first, ())
            if fits and reader.is_reading_of(f) and reader._has_limits_of(f):
                return reader, True
        reader = cls(f, first, axis, max_length)
        cls._recent.appendleft(reader)
        return reader, False

    def ends_as(self, f: Any, length: int) -> bool:
        return self._machine.table.holds_for(self._samples_of(f), length)

    def _has_limits_of(self, f: Any) -> bool:
        ours = self._machine.limits
        theirs = Limits(self._samples_of(f), self._machine.table)
        return (theirs.shortest, theirs.longest) == (ours.shortest, ours.longest)

    def _samples_of(self, f: Any) -> Samples:
        return Samples(self._machine.timeline, self._probes_of(f))

    def advance(self, state: Any, frames: np.ndarray, block: int) -> tuple[Any, list[Any]]:
        """Also a list with the piece that is valid, if any is."""
        machine, size = self._machine, frames.shape[self.dim]
        if size < block:
            filler = np.zeros(with_lengths(frames.shape, [(self.dim, block - size)]), frames.dtype)
            frames = np.concatenate([frames, filler], self.dim)
        sizes = np.full(machine.batch, size, np.int32)
        after, ys, valid = machine.advance(state, [frames], [], [sizes])
        machine.check_step(state, after, sizes)
        parts = []
        for y, is_real, result in zip(ys, valid, machine.timeline.results):
            of_the_first_item = np.asarray(is_real).reshape(-1, is_real.shape[-1])[0]
            parts.append(np.compress(of_the_first_item, np.asarray(y), result.axes[0].dim))
        piece = jax.tree.unflatten(machine.timeline.structure, jax.device_put(parts))
        return after, [piece] if any(part.size for part in parts) else []

    def flush(self, state: Any, frames: np.ndarray, block: int) -> list[Any]:
        """Ends the signal with `frames`, which are fewer than a block."""
        pieces = []
        while not self._machine.is_finished({"ends": np.asarray(state["ends"])}).all():
            state, new = self.advance(state, frames, block)
            frames = np.take(frames, [], self.dim)
            pieces += new
        return pieces
