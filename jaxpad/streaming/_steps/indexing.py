"""Gathers and scatters along time, as frames are cut for an STFT and added back for its inverse."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.twins import grown_dims
from jaxpad._program.read.compute import compute, value_of
from jaxpad._program.read.graph import Fault, Node, ancestors
from jaxpad.streaming._moment import Frames, Moment, row
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want, through
from jaxpad.streaming._steps.borders import Strip, copy_border
from jaxpad.streaming._steps.framewise import ZERO

IRREGULAR = "indexes the axis in a way that does not repeat, or that leaves the signal"
_LONGEST_HEAD = 256
_MOST_OVERLAP = 64  # Frames that hold one position. More indices than that are a table's.
_EXACT_POSITIONS = 4096  # Ties repeat, so these show them. Later ones may only be rounded coarsely.
_WAY_OUT = "use slices, jaxpad.unfold, jaxpad.fold or jaxpad.resize, or move the layer out of f"


class Pattern:
    """Indices whose rows repeat, each time further along the axis. They must not be traced."""

    def __init__(self, indices: Node, twin: Node, component: int, ratio: Fraction) -> None:
        """`ratio` is the number of rows for each position that they point at."""
        grown = grown_dims(indices, twin)
        if not indices.is_known or len(grown) != 1:
            raise Fault(IRREGULAR, way_out=_WAY_OUT)
        if any(map(_breaks_ties_by_the_length, ancestors([indices]), ancestors([twin]))):
            raise Fault(
                "has positions that lie between two frames, and takes the one or the other by the "
                "rounding of the whole length",
                way_out="use jaxpad.resize with a scale",
            )
        self.dim, self.component, self.ratio = grown[0], component, ratio
        # It is taken from the middle, as an end may have been clamped.
        repeats = indices.shape[self.dim] // ratio.numerator // 2
        middle = np.moveaxis(value_of(indices), self.dim, 0)[repeats * ratio.numerator :]
        self._first = middle[: ratio.numerator].astype(np.int64)
        self._first[..., component] -= repeats * ratio.denominator

    def rows(self, span: range, origin: int = 0) -> np.ndarray:
        """With positions that count from `origin`."""
        repeats, phases = np.divmod(np.arange(span.start, span.stop), self.ratio.numerator)
        rows = self._first[phases]
        shifts = repeats * self.ratio.denominator - origin
        rows[..., self.component] += shifts.reshape(-1, *[1] * (rows.ndim - 2))
        return np.moveaxis(rows, 0, self.dim)

    def reach(self, span: range) -> tuple[int, int]:
        positions = self.rows(span)[..., self.component]
        return int(positions.min()), int(positions.max())

    def describes(self, indices: Node, length: int) -> bool:
        """Whether these are its first rows, and point within the `length`."""
        span = range(indices.shape[self.dim])
        first, last = self.reach(span)
        is_inside = first >= 0 and last < length
        return is_inside and indices.is_known and np.array_equal(value_of(indices), self.rows(span))


def hops(results: Sequence[Node], length: int) -> Iterator[int]:
    """Of each gather that steps evenly through a value, in frames of a signal of that `length`."""
    for node in ancestors(results):
        if node.name != "gather" or node.is_known or not node.inputs[1].is_known:
            continue
        (x, indices), dims = node.inputs, node.params["dimension_numbers"].start_index_map
        if math.prod(indices.shape[:-1]) > _MOST_OVERLAP * max(x.shape):
            continue
        for dim, rows in zip(dims, np.moveaxis(value_of(indices), -1, 0)):
            for along in range(rows.ndim):
                steps = np.diff(np.moveaxis(rows, along, -1)[(0,) * (rows.ndim - 1)])
                if len(steps) > 1 and steps.min() == steps.max() > 1:
                    yield int(steps[0]) * max(round(length / x.shape[dim]), 1)


def _breaks_ties_by_the_length(node: Node, twin: Node) -> bool:
    """Whether it is the floor of a whole number that comes from a division by the length."""
    if node.name != "floor":
        return False
    positions = value_of(node.inputs[0]).ravel()[:_EXACT_POSITIONS]
    has_ties = (positions > 0) & (abs(positions - positions.round()) <= 4 * np.spacing(positions))
    return has_ties.any() and not all(map(np.array_equal, _divisors(node), _divisors(twin)))


def _divisors(node: Node) -> list[np.ndarray]:
    return [value_of(each.inputs[1]) for each in ancestors([node]) if each.name == "div"]


class Gathering(Step):
    """As in PyTorch's upsampling, its last rows may be clamped, and its first may be anything.

    Attributes:
        head: Those first rows.
    """

    def __init__(self, node: Node, axis: TimeAxis, operand: Step, twin: Node) -> None:
        super().__init__(node, [axis], [operand])
        (self.source,), self.looks_at = operand.axes, "neighbours"
        component = node.params["dimension_numbers"].start_index_map.index(self.source.dim)
        self.width = node.params["slice_sizes"][self.source.dim]
        self.pattern = Pattern(
            node.inputs[1], twin.inputs[1], component, axis.rate / self.source.rate
        )
        rows, dim = value_of(node.inputs[1]), self.pattern.dim
        unlike = np.nonzero(rows != self.pattern.rows(range(rows.shape[dim])))[dim]
        is_early = unlike < min(rows.shape[dim] // 2, _LONGEST_HEAD)
        self.head = rows.take(range(unlike[is_early].max(initial=-1) + 1), dim)
        self.is_clamped = self.width == 1 and not is_early.all()
        self.ends = [End.of_operand(node, 0, self.source)] if len(unlike) else []
        counts = self.head[..., component].max(initial=-self.width) + self.width, self.is_clamped
        self.strips = [
            Strip(operand, self.ends[0], int(count), is_last)
            for count, is_last in zip(counts, (False, True))
            if count
        ]
        self.operands += self.strips
        if not (self.agrees(node, frozenset()) and self.agrees(twin, frozenset())):
            raise Fault(IRREGULAR, way_out=_WAY_OUT)

    def wants(self, spans: Spans) -> list[Want]:
        first, last = self.pattern.reach(spans[0])
        inputs = Want(self.operands[0], (through(first, last + self.width - 1),))
        return [inputs, *(Want(strip, ()) for strip in self.strips)]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        def gather(x: Frames, rows: np.ndarray) -> Frames:
            indices = jnp.asarray(rows, self.node.inputs[1].dtype)
            return now.apply(lambda x: compute(self.node, [x, indices]), self.node, [x])

        x, (inputs,), (axis,) = operands[0], self.wants(spans)[0].spans, self.axes
        if self.is_clamped:
            x = copy_border(now, x, inputs, "edge", self.strips[-1], operands[-1])
        y = gather(x, self.pattern.rows(spans[0], inputs.start))
        if not self.head.size:
            return y
        self.strips[0].require_all(now)
        places = row(spans[0]) - now.start(axis.rate)
        head = now.take(gather(operands[1], self.head), places, self.node, axis.dim)
        return now.keep(places >= self.head.shape[self.pattern.dim], y, self.node, axis.dim, head)

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if not (super().agrees(twin, frozenset()) and twin.inputs[1].is_known):
            return False
        pattern, actual = self.pattern, value_of(twin.inputs[1])
        rows = pattern.rows(range(actual.shape[pattern.dim]))
        positions, last = (
            rows[..., pattern.component],
            self.source.length(twin.inputs[0]) - self.width,
        )
        if self.is_clamped:
            positions[...] = positions.clip(max=last)
        box = tuple(map(slice, np.minimum(rows.shape, self.head.shape)))
        rows[box] = self.head[box]
        return 0 <= positions.min() <= positions.max() <= last and np.array_equal(actual, rows)


class Scattering(Step):
    """Adds or writes each frame of the updates to single positions of the first operand."""

    def __init__(self, node: Node, target: Step, updates: Step, twin: Node) -> None:
        super().__init__(node, target.axes, [target, updates])
        (axis,), (self.source,), self.looks_at = self.axes, updates.axes, "neighbours"
        component = node.params["dimension_numbers"].scatter_dims_to_operand_dims.index(axis.dim)
        self.pattern = Pattern(
            node.inputs[1], twin.inputs[1], component, self.source.rate / axis.rate
        )
        self.ends = [End.of_operand(node, 2, self.source)]
        if not (self.agrees(node, frozenset()) and self.agrees(twin, frozenset())):
            raise Fault(IRREGULAR, way_out=_WAY_OUT)

    def wants(self, spans: Spans) -> list[Want]:
        rows, step = self.pattern.ratio.numerator, self.pattern.ratio.denominator
        low, high = self.pattern.reach(range(rows))
        first, last = -((high - spans[0][0]) // step), (spans[0][-1] - low) // step
        return [
            Want(self.operands[0], spans),
            Want(self.operands[1], (through(first * rows, (last + 1) * rows - 1),)),
        ]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, span, target = self.node, self.wants(spans)[1].spans[0], operands[0]
        indices = jnp.asarray(self.pattern.rows(span, spans[0].start), node.inputs[1].dtype)
        params = node.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP}
        is_real = now.is_real(self.ends[0], span)
        updates = now.keep(is_real, operands[1], node.inputs[2], self.source.dim, ZERO)
        if node.name == "scatter-add":
            return now.apply(
                lambda x, u: compute(node, [x, indices, u], params), node, [target, updates]
            )

        def write(x: jax.Array, updates: jax.Array, is_real: jax.Array) -> jax.Array:
            marks = jnp.broadcast_to(is_real, updates.shape).astype(x.dtype)
            is_written = compute(node, [jnp.zeros_like(x), indices, marks], params) != 0
            return jnp.where(is_written, compute(node, [x, indices, updates], params), x)

        marks = now.spread(is_real, node.inputs[2].track, node.inputs[2].shape, self.source.dim)
        return now.apply(write, node, [target, updates, marks])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        is_single = self.axes[0].dim in self.node.params["dimension_numbers"].inserted_window_dims
        if not (is_single and super().agrees(twin, frozenset())):
            return False
        return self.pattern.describes(twin.inputs[1], self.axes[0].length(twin))


class Overwriting(Step):
    """Adds or writes a whole signal into a longer one, as `zeros.at[:, 2:].set(x)` pads."""

    def __init__(self, node: Node, target: Step, updates: Step) -> None:
        super().__init__(node, target.axes, [target, updates])
        (axis,), self.looks_at = self.axes, "neighbours"
        self.place = 1 if node.name == "dynamic_update_slice" else 2
        ones = [(axis.dim, 1)]
        is_whole = with_lengths(updates.node.shape, ones) == with_lengths(node.shape, ones)
        self.offset = self._offset(node)
        if updates.axes != target.axes or not is_whole or self.offset is None:
            raise Fault(IRREGULAR, way_out=_WAY_OUT)
        self.ends = [End.of_operand(node, self.place, axis)]

    def wants(self, spans: Spans) -> list[Want]:
        assert self.offset is not None
        shifted = range(spans[0].start - self.offset, spans[0].stop - self.offset)
        return [Want(self.operands[0], spans), Want(self.operands[1], (shifted,))]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        target, updates = operands
        if self.node.name == "scatter-add":
            updates = now.apply(jnp.add, self.node, operands, is_aligned=True)
        is_real = now.is_real(self.ends[0], self.wants(spans)[1].spans[0])
        return now.keep(is_real, updates, self.node, self.axes[0].dim, target)

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, frozenset()) and self._offset(twin) == self.offset

    def _offset(self, node: Node) -> int | None:
        """Where the updates start, if that is known and they fit."""
        dim = self.axes[0].dim
        indices: Sequence[Node] = node.inputs[2:] if self.place == 1 else node.inputs[1:2]
        if not all(index.is_known for index in indices):
            return None
        if self.place == 1:
            offset = int(value_of(indices[dim]))
        else:
            dims = node.params["dimension_numbers"].scatter_dims_to_operand_dims
            offset = int(value_of(indices[0])[dims.index(dim)])
        return (
            offset if 0 <= offset <= node.shape[dim] - node.inputs[self.place].shape[dim] else None
        )
