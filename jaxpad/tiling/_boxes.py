"""Where each tile lies in a grid. It is plain data, which can be sent to another process."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxpad._program.read.graph import Shape

Box = tuple[slice, ...]
Pieces = Sequence[tuple[Box, np.ndarray]]  # Of an array, each with its place there.
Indices = tuple[int, ...]  # A tile's number on each axis.
_ALIGNMENT = 64


class Run(NamedTuple):
    """`length` positions, from `place` on in a tile and from `first` on in the grid."""

    place: int
    first: int
    length: int


class Row(NamedTuple):
    """The runs of each tile along one tiled axis."""

    axis: int
    runs: list[list[Run]]

    @classmethod
    def of_spans(cls, axis: int, starts: Iterable[int], length: int, total: int) -> Row:
        """Without what lies outside the grid."""
        bounds = ((int(a), max(int(a), 0), min(int(a) + length, total)) for a in starts)
        return cls(axis, [[Run(a - start, a, b - a)] if a < b else [] for start, a, b in bounds])

    @property
    def longest(self) -> int:
        return max((run.length for runs in self.runs for run in runs), default=0)


@dataclass(frozen=True)
class Boxes:
    """`rows` has an entry for each dimension that the tiles do not take whole."""

    grid: Shape
    tile: Shape
    dtype: np.dtype
    rows: Mapping[int, Row] = field(default_factory=dict)

    def of(self, indices: Indices) -> Iterator[tuple[Box, Box]]:
        """Each part of a tile that lies in the grid: its slices in the tile, and in the grid."""
        along = [
            row.runs[indices[row.axis]] if (row := self.rows.get(dim)) else [Run(0, 0, length)]
            for dim, length in enumerate(self.grid)
        ]
        for runs in itertools.product(*along):
            in_the_tile = tuple(slice(run.place, run.place + run.length) for run in runs)
            yield in_the_tile, tuple(slice(run.first, run.first + run.length) for run in runs)

    def read(self, store: Any, indices: Indices, into: np.ndarray) -> np.ndarray:
        """One tile, with zeros outside the grid. `store` need only take slices."""
        return joined([(box, np.asarray(store[there])) for box, there in self.of(indices)], into)


def aligned(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An empty array that JAX takes with no copy."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def joined(pieces: Pieces, array: np.ndarray) -> np.ndarray:
    """It fills the array with pieces that lie in rows and columns, and with zeros elsewhere."""
    if not pieces:
        array[...] = 0
    elif sum(piece.size for _, piece in pieces) < array.size:
        for dim, length in enumerate(array.shape):
            is_a_gap = np.ones(length, bool)
            for box, _ in pieces:
                is_a_gap[box[dim]] = False
            np.moveaxis(array, dim, 0)[is_a_gap] = 0
    for box, piece in pieces:
        array[box] = piece
    return array


def every_tile(counts: Sequence[int]) -> Iterator[Indices]:
    return itertools.product(*map(range, counts))
