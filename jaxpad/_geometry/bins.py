"""The bins of adaptive pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsIndex, TypeAlias

import numpy as np

from jaxpad._geometry import arguments
from jaxpad._geometry.layout import Layout
from jaxpad._geometry.limits import check_elements
from jaxpad._geometry.window import Window

OutputSize: TypeAlias = Sequence[SupportsIndex | None] | np.ndarray


@dataclass(frozen=True)
class Bins:
    """`count` bins on an axis; bin `i` is [floor(i·length/count), ceil((i+1)·length/count))."""

    axis: int
    length: int
    count: int

    @property
    def size(self) -> int:
        """The number of positions in the largest bin."""
        latest_start = self.count - math.gcd(self.length, self.count)
        return -(-(latest_start + self.length) // self.count)

    @property
    def inverse(self) -> "Bins":
        """For each position, the range of bins that hold it. The rule is its own inverse."""
        return Bins(self.axis, self.count, self.length)

    @property
    def depth(self) -> int:
        return self.inverse.size

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Starts and stops. These are host tables because the products overflow int32."""
        edges = np.arange(self.count + 1, dtype=np.int64) * self.length
        starts, stops = edges[:-1] // self.count, -(-edges[1:] // self.count)
        return starts.astype(np.int32), stops.astype(np.int32)


# How one axis is divided into the stretches that a pool reduces.
Cells: TypeAlias = Window | Bins


def adaptive_cells(layout: Layout, output_size: OutputSize) -> tuple[Cells, ...]:
    if 0 in layout.spatial:
        raise layout.error("x has an empty spatial axis, so there is nothing to pool")
    counts = tuple(
        length if count is None else arguments.integer("output_size", count, minimum=1)
        for count, length in zip(output_size, layout.spatial)
    )
    check_elements(f"output_size {counts}", layout.resized(counts))
    return tuple(
        Bins(axis, length, count)
        if length % count
        else Window(axis, length, size=length // count, stride=length // count)
        for axis, length, count in zip(layout.axes, layout.spatial, counts)
    )
