"""A stream, as tiles along one axis whose length is not known until it ends."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad._program.graph import Fault
from jaxpad.tiling._compare import compare
from jaxpad.tiling._reach import Analysis, scale_of
from jaxpad.tiling._traces import Traces

_PROBE = 2**8 * 3 * 5 * 7  # A length that most models take.
_WAY_OUT = "move the layer out of f, or call f on the whole signal"


def stream(
    f: Callable[[Any], Any], chunks: Iterable[Any], *, axis: int = -2, block: int | None = None
) -> Iterator[Any]:
    """Yields pieces of `f(the whole signal)`, each as soon as the input that it needs has come.

    `f` is compiled twice: for the blocks, and for what is left at the end.

    Args:
        f: A JAX function of one array. It may return a tree of grids.
        chunks: Arrays of any length along `axis`, none included.
        axis: Time, in the chunks.
        block: The new frames for each call of `f`. By default it is the first chunk's length. It
            is rounded up to `Reach.multiple`.
    """
    pieces, done = _pieces(f, chunks, axis, block), object()
    advance = named(lambda: next(pieces, done), "stream")
    while (piece := advance()) is not done:
        yield piece


def _pieces(f: Any, chunks: Iterable[Any], axis: int, block: int | None) -> Iterator[Any]:
    axis, block = (
        integer("axis", axis),
        None if block is None else integer("block", block, minimum=1),
    )
    arrays = _checked(chunks, axis)
    if (first := next(arrays, None)) is None:
        return
    running = _Stream(f, first, axis % first.ndim, block or first.shape[axis])
    for chunk in itertools.chain([first], arrays):
        running.add(chunk)
        while running.is_ready():
            yield running.next_block()
    yield running.flush()


def _checked(chunks: Iterable[Any], axis: int) -> Iterator[np.ndarray]:
    """Those that are not empty. They are copied, as a caller may reuse one buffer."""
    expected = None
    for chunk in map(np.array, chunks):
        if not -chunk.ndim <= axis < chunk.ndim:
            raise ArgumentValueError(
                f"a chunk of shape {chunk.shape} has no axis {axis}; give the axis of time"
            )
        if chunk.shape[axis]:
            kind = (
                with_lengths(chunk.shape, [(axis, 0)]),
                jax.dtypes.canonicalize_dtype(chunk.dtype),
            )
            if kind != (expected := expected or kind):
                raise ArgumentValueError(
                    f"a {kind[1]} chunk of shape {chunk.shape} follows {expected[1]} ones of shape "
                    f"{expected[0]}; they may differ only in the length of axis {axis}"
                )
            yield chunk


class _Stream:
    def __init__(self, f: Any, first: np.ndarray, dim: int, block: int) -> None:
        self.traces, self.dim, self.first_shape = Traces(f, first.dtype, _WAY_OUT), dim, first.shape
        self.plan = self._probe(block)
        self.block = block + -block % self.plan.reach.multiple
        self.window = self.plan.tile_length(self.block)
        self.traces.check(self.plan, self._shape(self.plan.length), dim, self.window)
        self.run = self.traces.compiled(self._shape(self.window))
        self.held: list[np.ndarray] = []
        self.dropped = self.arrived = self.served = 0  # Frames of input, all three.

    def add(self, chunk: np.ndarray) -> None:
        self.held.append(chunk)
        self.arrived += chunk.shape[self.dim]

    def is_ready(self) -> bool:
        return self.arrived >= max(
            self.served + self.block + self.plan.reach.after, self.plan.start_needs
        )

    def next_block(self) -> Any:
        start = max(self.served - self.plan.halo()[0], 0)
        frames = self._frames(start, start + self.window)
        missing = with_lengths(
            [0] * frames.ndim, [(self.dim, self.window - frames.shape[self.dim])]
        )
        y = self.run(np.pad(frames, [(0, n) for n in missing], "edge"))  # No output reads those.
        piece = self._outputs(y, self.served - start, self.served - start + self.block)
        self.served += self.block
        keep = max(self.served - self.window - self.plan.reach.multiple, 0)
        self.held, self.dropped = [self._frames(keep, self.arrived)], keep
        return piece

    def flush(self) -> Any:
        """The last tile ends where the signal does, so `f` pads it as it pads the whole."""
        multiple, start = (
            self.plan.reach.multiple,
            self.dropped + -self.dropped % self.plan.reach.multiple,
        )
        if self.served:
            try:
                self._check_end(self.arrived - start)
            except Exception as error:  # A function may refuse a shape in any way.
                cause = error.node.place if isinstance(error, Fault) and error.node else repr(error)
                raise ArgumentValueError(
                    f"the stream ended after {self.arrived} frames, for which f aligns its windows "
                    f"otherwise than it did so far ({cause}); pad the signal to a "
                    f"multiple of {multiple}"
                    + f" plus {self.plan.length % multiple}"
                    * bool(self.plan.length % multiple)
                ) from error
        frames = self._frames(start, self.arrived)
        return self._outputs(self.traces.compiled(frames.shape)(frames), self.served - start, None)

    def _check_end(self, length: int) -> None:
        """The far end follows the remainder, so a long signal that leaves the same one shows it."""
        multiple = self.plan.reach.multiple
        longer = length + max(self.plan.length - length, 0) // multiple * multiple
        whole = self.traces.analyse(self._shape(longer), self.dim)
        compare(self.plan, whole, with_ends=False)
        if self.arrived - self.served < whole.lag:
            raise Fault("", whole.results[0])
        if length < self.arrived:
            self.traces.check(whole, self._shape(longer), self.dim, length)

    def _probe(self, block: int) -> Analysis:
        """Prefers a multiple of the strides. Layers that crop may need some remainder."""
        errors = []
        for length in (_PROBE, 11 * 13 * _PROBE, *range(_PROBE + 1, _PROBE + 64), block):
            try:
                self.traces.program(self._shape(length))
            except Exception as error:  # A function may refuse a shape in any way.
                errors.append(error)
                continue
            found = self.traces.check_longer(self._shape(length), self.dim)
            if errors or not length % found.reach.multiple:
                return found
            return self.traces.check_longer(
                self._shape(length + -length % found.reach.multiple), self.dim
            )
        raise errors[-1]

    def _shape(self, length: int) -> tuple[int, ...]:
        return with_lengths(self.first_shape, [(self.dim, length)])

    def _frames(self, start: int, stop: int) -> np.ndarray:
        if len(self.held) > 1:
            self.held = [np.concatenate(self.held, self.dim)]
        return _part(self.held[0], self.dim, start - self.dropped, stop - self.dropped)

    def _outputs(self, y: Any, start: int, stop: int | None) -> Any:
        """Those of the inputs from `start` to `stop`. Cut on the host, they compile nothing."""
        leaves, structure = jax.tree.flatten(y)
        parts = [
            _part(
                np.asarray(leaf),
                r.track.dim,
                int(start * scale_of(r)),
                stop and int(stop * scale_of(r)),
            )
            for leaf, r in zip(leaves, self.plan.results)
            if r.track
        ]
        return jax.tree.unflatten(structure, jax.device_put(parts))


def _part(array: np.ndarray, dim: int, start: int, stop: int | None) -> np.ndarray:
    return array[(*[slice(None)] * dim, slice(start, stop))]
