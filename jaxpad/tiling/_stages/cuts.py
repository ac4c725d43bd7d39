"""Where a value has the tiled axes, and which of their positions each tile takes.

A reshape may merge axes into one dimension, as attention does with the height and the width. Each
is then a factor of that dimension, which ends where the next begins.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.read.graph import Fault, Shape, Track
from jaxpad._program.rules.moves import SCATTERS

Cuts = dict[int, Track]  # By the number of the tiled axis.


class Span(NamedTuple):
    """A run of positions for each tile along one axis. They may lie outside the grid."""

    starts: np.ndarray
    length: int

    @classmethod
    def evenly(cls, total: int, tiles: int) -> Span:
        length = ceil_div(total, tiles)
        return cls(np.arange(tiles) * length, length)

    def slid_inward(self, total: int) -> Span:
        return Span(np.minimum(self.starts, total - self.length), self.length)

    def hull(self, other: Span) -> Span:
        starts = np.minimum(self.starts, other.starts)
        ends = np.maximum(self.starts + self.length, other.starts + other.length)
        return Span(starts, int((ends - starts).max()))

    def aligned(self, unit: int) -> Span:
        starts = self.starts // unit * unit
        return Span(starts, ceil_div(int((self.starts - starts).max()) + self.length, unit) * unit)

    def is_inside(self, total: int) -> bool:
        return self.starts.min() >= 0 and self.starts.max() + self.length <= total


Spans = dict[int, Span]


class Factors(NamedTuple):
    """A shape in which each tiled axis has a dimension of its own."""

    shape: Shape
    dims: dict[int, int]

    @classmethod
    def of(cls, shape: Shape, cuts: Cuts) -> Factors:
        factors: list[int] = []
        dims = {}
        for dim, length in enumerate(shape):
            own = sorted((cut.outer, axis) for axis, cut in cuts.items() if cut.dim == dim)
            ends = [*(outer for outer, _ in own), length]
            if ends[0] > 1 or not own:
                factors.append(ends[0])
            for (start, axis), end in zip(own, ends[1:]):
                if end % start:
                    raise Fault(SCATTERS)
                dims[axis] = len(factors)
                factors.append(end // start)
        return cls(tuple(factors), dims)

    def length(self, axis: int) -> int:
        return self.shape[self.dims[axis]]

    def of_a_tile(self, lengths: dict[int, int]) -> Shape:
        return with_lengths(self.shape, ((self.dims[axis], n) for axis, n in lengths.items()))


def tile_shape(shape: Sequence[int], cuts: Cuts, lengths: dict[int, int]) -> Shape:
    factors, result = Factors.of(tuple(shape), cuts), list(shape)
    for axis, cut in cuts.items():
        result[cut.dim] = result[cut.dim] // factors.length(axis) * lengths[axis]
    return tuple(result)


def has_a_dimension_alone(axis: int, cuts: Cuts) -> bool:
    return cuts[axis].outer == 1 and [cut.dim for cut in cuts.values()].count(cuts[axis].dim) == 1
