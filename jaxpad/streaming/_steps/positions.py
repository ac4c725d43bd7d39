"""The steps whose values come from the position alone, and not from the signal."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxpad._arrays.axes import along
from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.twins import LENGTHS
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Node
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want


def _made_for_one_length() -> Fault:
    return Fault(
        "uses an array that was made for one length, outside JAX",
        way_out="build positions and masks from jnp.arange",
    )


class Positions(Step):
    """`first + position * step`, as `jnp.arange` gives it, or NumPy for the length of a trace."""

    def __init__(self, node: Node, axes: Sequence[TimeAxis], twin: Node) -> None:
        super().__init__(node, axes, [])
        self.looks_at = "positions"
        if node.name == "iota":
            self.place = [axis.dim for axis in axes].index(node.params["dimension"])
            self.first, self.step = np.zeros((), node.dtype), np.ones((), node.dtype)
            return
        if len(axes) == 1 and node.is_known and node.dtype != bool:
            self.place, values = 0, np.asarray(node.value)
            self.first, second = (values.take([i], axes[0].dim) for i in (0, 1))
            self.step = second - self.first
            if self.agrees(node, LENGTHS) and self.agrees(twin, LENGTHS):
                return
        raise _made_for_one_length()

    def wants(self, spans: Spans) -> list[Want]:
        return []

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        axis, shape = self.axes[self.place], self.shape(spans)
        positions = now.spread(now.positions(axis.rate, spans[self.place]), None, shape, axis.dim)
        return now.apply(lambda p: jnp.broadcast_to(self._at(p), shape), self.node, [positions])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if self.node.name == "iota" or not twin.is_known or twin.name != "constant":
            return super().agrees(twin, left_out)
        dim = self.axes[0].dim
        return np.array_equal(
            self._at(along(np.arange(twin.shape[dim]), dim, len(twin.shape))), twin.value
        )

    def _at(self, positions: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        return positions.astype(self.node.dtype) * self.step + self.first


class Diagonals(Step):
    """A mask from NumPy, whose entries depend only on their distance from the diagonal."""

    def __init__(self, node: Node, axes: Sequence[TimeAxis], twin: Node) -> None:
        super().__init__(node, axes, [])
        self.looks_at, self._dims = "positions", [axis.dim for axis in axes]
        if not node.is_known or axes[0].rate != axes[1].rate:
            raise _made_for_one_length()
        entries = np.moveaxis(np.asarray(node.value), self._dims, (0, 1))
        # Only the near half is kept. That the far half repeats its ends shows that it is a band.
        self._radius = min(entries.shape[:2]) // 2
        self._line = np.concatenate(
            [entries[self._radius : 0 : -1, 0], entries[0, : self._radius + 1]]
        )
        if not (self.agrees(node, LENGTHS) and self.agrees(twin, LENGTHS)):
            raise _made_for_one_length()

    def wants(self, spans: Spans) -> list[Want]:
        return []

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        return Frames(jnp.asarray(self._at(*spans)))

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if twin.name != "constant" or not twin.is_known:
            return False
        return np.array_equal(self._at(*(range(twin.shape[dim]) for dim in self._dims)), twin.value)

    def between(self, least: float, most: float) -> np.ndarray:
        """The entries at those distances from the diagonal."""
        first, last = np.clip([least, most], -self._radius, self._radius).astype(int) + self._radius
        return self._line[first : last + 1]

    def _at(self, rows: range, columns: range) -> np.ndarray:
        distances = np.arange(columns.start - rows[-1], columns.stop - rows.start)
        line = self._line[np.clip(distances, -self._radius, self._radius) + self._radius]
        return np.moveaxis(sliding_window_view(line, len(columns), 0)[::-1], (0, -1), self._dims)


class PositionTable(Step):
    """An array of a fixed length that is cut to that of the signal, as learned positions are."""

    def __init__(self, node: Node, axis: TimeAxis, table: Step) -> None:
        super().__init__(node, [axis], [table])
        self.looks_at, self.ends = "positions", [End.of_result(node, axis)]
        if node.params["strides"] and node.params["strides"][axis.dim] > 1:
            raise Fault(
                "takes every few rows of a table",
                way_out="take them before cutting it to the length",
            )

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.operands[0], ())]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        (axis,), params = self.axes, self.node.params
        length = self.operands[0].node.shape[axis.dim]
        params = params | {
            "limit_indices": with_lengths(params["limit_indices"], [(axis.dim, length)])
        }
        rows = now.apply(lambda table: compute(self.node, [table], params), self.node, operands)
        positions = now.positions(axis.rate, spans[0])
        is_past = positions >= length - params["start_indices"][axis.dim]
        now.faults.append((is_past & now.is_real(self.ends[0], spans[0])).any(1))
        y, shape = now.take(rows, positions, self.node, axis.dim), self.shape(spans)
        return now.apply(lambda y: jnp.broadcast_to(y, shape), self.node, [y])
