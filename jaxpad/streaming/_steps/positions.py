"""The steps whose values come from the position alone, and not from the signal."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxpad._arrays.axes import along
from jaxpad._plan.layout import with_lengths
from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute, value_of
from jaxpad._program.read.graph import Fault, Node
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want

ONE_LENGTH = "uses an array that was made for one length, outside JAX"


class Positions(Step):
    """`first + position * step` along `dim`, as `jnp.arange` gives it, or NumPy for a trace."""

    def __init__(
        self, node: Node, axes: Sequence[TimeAxis], dim: int, first: np.ndarray, step: np.ndarray
    ) -> None:
        super().__init__(node, axes, [])
        self.looks_at, self.place = "positions", [axis.dim for axis in axes].index(dim)
        self.first, self.step = first, step

    def wants(self, spans: Spans) -> list[Want]:
        return []

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        axis, shape = self.axes[self.place], self.shape(spans)
        positions = now.spread(now.positions(axis.rate, spans[self.place]), None, shape, axis.dim)
        return now.apply(lambda p: jnp.broadcast_to(self._at(p), shape), self.node, [positions])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if self.node.name != "constant" or not twin.is_known or twin.name != "constant":
            return super().agrees(twin, left_out)
        dim = self.axes[0].dim
        return np.array_equal(
            self._at(along(np.arange(twin.shape[dim]), dim, len(twin.shape))), twin.value
        )

    def _at(self, positions: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
        return positions.astype(self.node.dtype) * self.step + self.first


class Diagonals(Step):
    """A mask from NumPy, whose entries depend only on their distance from the diagonal."""

    def __init__(self, node: Node, axes: Sequence[TimeAxis]) -> None:
        super().__init__(node, axes, [])
        self.looks_at, self._dims = "positions", [axis.dim for axis in axes]
        entries = np.moveaxis(np.asarray(node.value), self._dims, (0, 1))
        # Only the near half is kept. That the far half repeats its ends shows that it is a band.
        self._radius = min(entries.shape[:2]) // 2
        self._line = np.concatenate(
            [entries[self._radius : 0 : -1, 0], entries[0, : self._radius + 1]]
        )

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
    """An array of a fixed size that is cut to the signal, as learned positions and masks are."""

    def __init__(self, node: Node, axes: Sequence[TimeAxis], table: Step) -> None:
        super().__init__(node, axes, [table])
        self.looks_at, self.ends = "positions", [End.of_result(node, axis) for axis in axes]
        strides = node.params.get("strides")
        if strides and any(strides[axis.dim] > 1 for axis in axes):
            raise Fault(
                "takes every few rows of a table",
                way_out="take them before cutting it to the length",
            )

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.operands[0], ())]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        y = now.apply(self._rows, self.node, operands)
        for axis, end, span in sorted(zip(self.axes, self.ends, spans), key=lambda a: len(a[2])):
            positions = now.positions(axis.rate, span)
            is_past = positions >= y.array.shape[axis.dim + y.is_separate]
            now.faults.append((is_past & now.is_real(end, span)).any(1))
            y = now.take(y, positions, self.node, axis.dim)
        return now.apply(lambda y: jnp.broadcast_to(y, self.shape(spans)), self.node, [y])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if self.node.name != "constant" or twin.name != "constant" or not twin.is_known:
            return super().agrees(twin, left_out)
        table = self.operands[0].node
        box = tuple(map(slice, np.minimum(table.shape, twin.shape)))
        return np.array_equal(np.asarray(table.value)[box], np.asarray(twin.value)[box])

    def between(self, least: float, most: float) -> np.ndarray:
        """For a known mask: the extremes of its entries at those distances from the diagonal."""
        extremes, rows = self._diagonals
        first, last = np.clip(np.add([least, most], rows - 1), 0, len(extremes) - 1).astype(int)
        return extremes[first : last + 1]

    @functools.cached_property
    def _diagonals(self) -> tuple[np.ndarray, int]:
        with calls.eagerly():
            entries = np.asarray(self._rows(jnp.asarray(value_of(self.operands[0].node))))
        rows, columns = (entries.shape[axis.dim] for axis in self.axes)
        dims = [axis.dim for axis in self.axes]
        lines = (entries.diagonal(offset, *dims) for offset in range(1 - rows, columns))
        return np.array([(line.min(), line.max()) for line in lines]), rows

    def _rows(self, table: jax.Array) -> jax.Array:
        """All that it has for the longest signal."""
        if self.node.name == "constant":
            return table
        ends = ((axis.dim, table.shape[axis.dim]) for axis in self.axes)
        limits = with_lengths(self.node.params["limit_indices"], ends)
        return compute(self.node, [table], self.node.params | {"limit_indices": limits})


class Unknown(Step):
    """It is not made from the signal, and cannot be streamed. A later fault may say more."""

    def __init__(self, node: Node, axes: Sequence[TimeAxis], fault: Fault) -> None:
        super().__init__(node, axes, [])
        self.fault = fault
