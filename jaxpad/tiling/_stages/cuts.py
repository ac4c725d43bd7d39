"""Where a value has the tiled axes, and which of their positions each tile takes.

A reshape may merge axes into one dimension, as attention does with the height and the width. Each
is then a factor of that dimension, which ends where the next begins.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.graph import Fault, Shape, Track

Cuts = dict[int, Track]  # By the number of the tiled axis.


class Span(NamedTuple):
    """A run of positions for each tile along one axis. They may lie outside the grid."""

    starts: np.ndarray
    length: int

    @classmethod
    def evenly(cls, total: int, tiles: int) -> Span:
        length = ceil_div(total, tiles)
        return cls(np.arange(tiles) * length, length)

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
                    raise Fault("scatters the axis over others")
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


def after_reshape(cut: Track, old: Sequence[int], new: Sequence[int]) -> Track:
    """In row-major order, the axis stays behind as many elements as it was."""
    ahead = math.prod(old[: cut.dim]) * cut.outer
    dim = next((d for d in range(len(new)) if math.prod(new[: d + 1]) > ahead), None)
    if dim is None or ahead % math.prod(new[:dim]):
        raise Fault("scatters the axis over others")
    return Track(dim, outer=ahead // math.prod(new[:dim]))
