"""How an axis is divided into the stretches that a pool reduces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

import numpy as np

from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import certainly
from jaxpad._plan.window import Window

Regions: TypeAlias = Window | Bins


@dataclass(frozen=True)
class Anywhere:
    """Each of `count` outputs may point at any position, so a tap's number is a flat index."""

    axis: int
    length: int
    count: int

    dilation: ClassVar[int] = 1

    @property
    def size(self) -> int:
        return self.length


@dataclass(frozen=True)
class Mean:
    """The stencil that sums each region and divides by its number of taps."""

    regions: Regions
    count_pad: bool = False

    axis = property(lambda self: self.regions.axis)
    length = property(lambda self: self.regions.length)
    count = property(lambda self: self.regions.count)
    period = property(lambda self: self.regions.period)
    margin = property(lambda self: self.regions.margin)

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.regions.taps(outputs)

    def shortened(self, periods: int) -> "Mean":
        return replace(self, regions=self.regions.shortened(periods))


def global_axes(regions: Sequence[Regions]) -> tuple[int, ...]:
    """The axes that are pooled whole, provided that the others are left alone."""
    changed = [r for r in regions if r.size != 1 or r.count != r.length]
    is_global = all(isinstance(r, Window) and r.is_global for r in changed)
    return tuple(r.axis for r in changed) if is_global else ()


def tap_dtype(regions: Sequence[Regions]) -> np.dtype:
    """The type of a tap's number. Taps are numbered in row-major order over all axes."""
    is_small = certainly(lambda: math.prod(r.size for r in regions) < 256)
    return np.dtype(np.uint8 if is_small else np.int32)
