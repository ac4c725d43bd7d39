"""Takes some frames of a value from those that were kept and those that are new.

XLA would compile a loop for each layer, as each has other offsets. So a CPU has a kernel for it.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._accelerate.fused import fused
from jaxpad._arrays.axes import keep
from jaxpad._native import seam
from jaxpad._plan.layout import with_lengths
from jaxpad.streaming._moment import FAR, Frames, Moment, row
from jaxpad.streaming._steps.base import End, Step
from jaxpad.streaming._steps.framewise import ZERO, joined, part


@dataclass(frozen=True)
class _Splice:
    """`count` frames along `axis` from `start` on, of which the first has that `position`.

    With a `column` of the ends, they are zero outside the signal, which has `each` in a period.
    """

    axis: int
    start: int
    count: int
    position: int
    each: int
    column: int

    def stock(
        self, past: jax.Array, fresh: jax.Array, seen: jax.Array, ends: jax.Array
    ) -> jax.Array:
        frames = lax.concatenate([past, fresh], past.ndim + self.axis)
        frames = lax.slice_in_dim(frames, self.start, self.start + self.count, axis=self.axis)
        if self.column < 0:
            return frames
        end = lax.index_in_dim(ends, self.column, 1)
        return _zeroed(frames, seen, end, np.int32(self.position), np.int32(self.each), self.axis)

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        past, fresh, seen, ends = arrays
        y = jax.ShapeDtypeStruct(with_lengths(past.shape, [(self.axis, self.count)]), past.dtype)
        grids = {"past": seam.grid(past, [self.axis]), "fresh": seam.grid(fresh, [self.axis])}
        clocks = {
            "seen": seam.flat(seen),
            "ends": seam.Buffer(ends, (len(seen), 1, 1, 1, ends.shape[1])),
        }
        plan = {name: n for name, n in asdict(self).items() if name not in ("axis", "count")}
        return seam.call("splice", grids | clocks, {"y": seam.grid(y, [self.axis])}, **plan)[0]


@partial(jax.jit, static_argnames="axis")
def _zeroed(
    frames: jax.Array,
    seen: jax.Array,
    end: jax.Array,
    position: np.int32,
    each: np.int32,
    axis: int,
) -> jax.Array:
    positions = row(range(frames.shape[axis])) + position
    is_real = (positions >= -jnp.minimum(seen, FAR // each)[:, None] * each) & (positions < end)
    rows, dims = is_real if len(seen) > 1 else is_real[0], (0, frames.ndim + axis)
    return keep(lax.broadcast_in_dim(rows, frames.shape, dims[-rows.ndim :]), frames)


@dataclass
class History:
    """The frames of a step from the position `first` on."""

    now: Moment
    step: Step
    past: Frames
    fresh: Frames
    first: int

    def frames(self, span: range, end: End | None = None) -> Frames:
        """With an `end`, they are zero outside the signal."""
        now, node, (axis,) = self.now, self.step.node, self.step.axes
        if self._fits_the_kernel():
            column = now.columns[end] if end else -1
            each = int(axis.rate * now.period)
            start, dim = span.start - self.first, axis.dim - len(node.shape)
            plan = _Splice(dim, start, len(span), span.start, each, column)
            arrays = self.past.array, self.fresh.array, now.seen, now.ends
            return Frames(fused(plan.stock, *arrays, kernel=plan))
        both = now.apply(lambda a, b: joined(a, b, axis), node, [self.past, self.fresh], True)
        frames = part(both, axis, span.start - self.first, len(span))
        return now.keep(now.is_real(end, span), frames, node, axis.dim, ZERO) if end else frames

    def _fits_the_kernel(self) -> bool:
        node, (axis,), items = self.step.node, self.step.axes, self.now.items
        has_items_first = not items or (
            node.track and (node.track.dim, node.shape[0]) == (0, items)
        )
        is_plain = axis.outer == 1 and not (self.past.is_separate or self.fresh.is_separate)
        is_served = node.dtype.name in seam.FLOATS and not self.now.is_differentiated
        return bool(has_items_first and is_plain and is_served and (axis.dim or not items))
