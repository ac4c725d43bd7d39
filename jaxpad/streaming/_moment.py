"""One step of a stream: where each item of the batch stands, and how that meets the arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, keep
from jaxpad._plan.layout import with_lengths
from jaxpad._program.read.graph import Node, Shape, Track
from jaxpad.streaming._steps.base import End, Step

FAR = 2**30  # A start or an end that is this far away no longer matters.


class Frames(NamedTuple):
    """A value that is not made from the input, such as a position code, has no axis for the batch.

    If it differs between items all the same, it is *separate*: it has one more axis, in front.
    """

    array: Any
    is_separate: bool = False


@dataclass
class Moment:
    """Its own arrays have a row for each item, or one row if the items keep time together."""

    items: int | None
    period: int  # The frames of input after which all strides line up again.
    seen: jax.Array  # The periods before this chunk.
    ends: jax.Array
    columns: Mapping[End, int]  # Where each is among the `ends`.
    given: Mapping[Node, jax.Array]  # The signals, the other arguments and the constants.
    old: Mapping[Hashable, jax.Array]
    is_differentiated: bool
    has_masks_from_data: bool
    new: dict[Hashable, jax.Array] = field(default_factory=dict)
    shared: dict[Hashable, list[Frames]] = field(
        default_factory=dict
    )  # Between one equation's results.
    faults: list[jax.Array] = field(default_factory=list)  # Each says which items are spoiled.
    _latest_ends: dict[int, jax.Array] = field(default_factory=dict)

    def start(self, rate: Fraction) -> jax.Array:
        """The position of a value's first frame, as a column."""
        each = int(rate * self.period)
        return -jnp.minimum(self.seen, FAR // each)[:, None] * each

    def end(self, end: End) -> jax.Array:
        return lax.index_in_dim(self.ends, self.columns[end], 1)

    def positions(self, rate: Fraction, span: range) -> jax.Array:
        """Counted from each item's own start, and never before it."""
        return jnp.maximum(self.seen[:, None] * int(rate * self.period) + row(span), 0)

    def is_real(self, end: End, span: range) -> jax.Array:
        return (row(span) >= self.start(end.rate)) & (row(span) < self.end(end))

    def may_be_real(self, step: Step, place: int, span: range) -> jax.Array:
        """On one of its axes: false before a value's start and, if that is known, past its end."""
        end = self._latest(ends) if (ends := step.known_ends[place]) else FAR
        return (row(span) >= self.start(step.axes[place].rate)) & (row(span) < end)

    def harmless(self, step: Step, spans: Sequence[range], x: Frames, fill: ArrayLike) -> Frames:
        """With `fill` in the frames that cannot be real."""
        node, track = step.node, step.node.track
        for place, (axis, span) in enumerate(zip(step.axes, spans)):
            rows = self.may_be_real(step, place, span)
            if self.items and track and track.dim == axis.dim:  # A reshape has merged the two.
                copies = (
                    track.outer,
                    self.items,
                    axis.outer // (track.outer * self.items),
                    len(span),
                )
                flat = lax.broadcast_in_dim(rows, copies, (1, 3)).ravel()
                x = self.apply(
                    keep, node, [Frames(along(flat, axis.dim, len(node.shape))), x, Frames(fill)]
                )
            else:
                x = self.keep(jnp.tile(rows, (1, axis.outer)), x, node, axis.dim, Frames(fill))
        return x

    def _latest(self, ends: list[End]) -> jax.Array:
        """They differ only where a crop at the far end does nothing in the reading's own trace."""
        if id(ends) not in self._latest_ends:
            columns = np.array([self.columns[end] for end in ends])
            self._latest_ends[id(ends)] = self.ends[:, columns].max(1, keepdims=True)
        return self._latest_ends[id(ends)]

    def spread(self, rows: jax.Array, track: Track | None, shape: Shape, dim: int) -> Frames:
        """Lays `rows` along `dim`, and each at its item, to broadcast against `shape`."""
        frames = with_lengths((1,) * len(shape), [(dim, rows.shape[1])])
        if self.items is None:
            return Frames(along(rows[0], dim, len(shape)))
        if track is None:
            return Frames(rows.reshape(self.items, *frames), is_separate=True)
        size = shape[track.dim]
        copies = (track.outer, self.items, size // (track.outer * self.items), rows.shape[1])
        rows = lax.broadcast_in_dim(rows, copies, (1, 3)).reshape(size, -1)
        placed = rows if track.dim < dim else rows.T
        return Frames(placed.reshape(with_lengths(frames, [(track.dim, size)])))

    def keep(
        self, is_kept: jax.Array, x: Frames, node: Node, dim: int, otherwise: Frames
    ) -> Frames:
        """`x`, which is laid out as `node` is, in the frames where `is_kept`."""
        mask = self.spread(is_kept, node.track, node.shape, dim)
        return self.apply(keep, node, [mask, x, otherwise], is_aligned=True)

    def take(self, x: Frames, frames: jax.Array, node: Node, dim: int) -> Frames:
        """Each item's own `frames` of `x`, clamped to it."""
        length = x.array.shape[dim + x.is_separate]
        if length == 1:
            return x
        index = self.spread(jnp.clip(frames, 0, length - 1), node.track, node.shape, dim)

        def gather(x: jax.Array, index: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, index, dim, mode="promise_in_bounds")

        return self.apply(gather, node, [x, index], is_aligned=True)

    def apply(
        self,
        f: Callable[..., jax.Array],
        node: Node,
        operands: Sequence[Frames],
        is_aligned: bool = False,
    ) -> Frames:
        """`f` of the operands, for a result that is laid out as `node` is.

        If they are aligned, their axes are the result's, so they can be given the batch's first.
        """
        separate = [value.array for value in operands if value.is_separate]
        if node.track and is_aligned and all(a.ndim == len(node.shape) + 1 for a in separate):
            size = node.shape[node.track.dim]
            operands = [self._join(v, node.track, size) if v.is_separate else v for v in operands]
        return self.apply_to_all(lambda *arrays: [f(*arrays)], [node.track], operands)[0]

    def apply_to_all(
        self,
        f: Callable[..., Sequence[jax.Array]],
        tracks: Sequence[Track | None],
        operands: Sequence[Frames],
    ) -> list[Frames]:
        """For an `f` with a result for each of the `tracks`."""
        arrays = [value.array for value in operands]
        if not any(value.is_separate for value in operands):
            return list(map(Frames, f(*arrays)))
        results = jax.vmap(f, tuple(0 if v.is_separate else None for v in operands))(*arrays)
        return [
            self._join(Frames(y, True), track, y.shape[track.dim + 1]) if track else Frames(y, True)
            for y, track in zip(results, tracks)
        ]

    def recall(self, key: Hashable, track: Track | None) -> Frames:
        return Frames(self.old[key], self.items is not None and track is None)

    def remember(self, key: Hashable, value: Frames) -> None:
        old = self.old[key]
        self.new[key] = jnp.broadcast_to(value.array, old.shape).astype(old.dtype)

    def _join(self, value: Frames, track: Track, size: int) -> Frames:
        """Takes item i's part of the batch from the i-th of the separate arrays."""
        assert self.items
        dim, (_, *shape) = track.dim, value.array.shape
        size = size if shape[dim] == 1 else shape[dim]
        ahead, inner, behind = shape[:dim], size // (track.outer * self.items), shape[dim + 1 :]
        if shape[dim] == 1:
            parts = jnp.expand_dims(value.array, dim + 1)
            parts = jnp.broadcast_to(parts, (self.items, *ahead, track.outer, inner, *behind))
        else:
            parts = value.array.reshape(self.items, *ahead, track.outer, self.items, inner, *behind)
            own = jax.vmap(lambda a, i: lax.dynamic_index_in_dim(a, i, dim + 1, keepdims=False))
            parts = own(parts, np.arange(self.items, dtype=np.int32))
        return Frames(jnp.moveaxis(parts, 0, dim + 1).reshape(*ahead, size, *behind))


def row(span: range) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (1, len(span)), 1) + np.int32(span.start)
