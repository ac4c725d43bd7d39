"""The bins of adaptive pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, SupportsIndex, TypeAlias

import numpy as np

from jaxpad._plan import arguments
from jaxpad._plan.border import Border
from jaxpad._plan.errors import arg
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import ceil_div, is_symbolic
from jaxpad._plan.limits import check_elements
from jaxpad._plan.window import Window

OutputSize: TypeAlias = Sequence[SupportsIndex | None] | np.ndarray


@dataclass(frozen=True)
class Bins:
    """`count` bins on an axis; bin `i` is [floor(i·length/count), ceil((i+1)·length/count))."""

    axis: int
    length: int
    count: int

    dilation: ClassVar[int] = 1
    mode: ClassVar[str] = "constant"
    border = property(lambda self: Border(self.axis, self.length, 0, 0, "constant"))
    inner = property(lambda self: self)

    @property
    def size(self) -> int:
        """The number of positions in the largest bin."""
        if is_symbolic(self.length):  # Only a bound is known.
            return ceil_div(self.length, self.count) + 1
        latest_start = self.count - math.gcd(self.length, self.count)
        return ceil_div(latest_start + self.length, self.count)

    @property
    def inverse(self) -> "Bins":
        """For each position, the range of bins that hold it. The rule is its own inverse."""
        return Bins(self.axis, self.count, self.length)

    @property
    def period(self) -> tuple[int, int]:
        common = math.gcd(self.length, self.count)
        return self.count // common, self.length // common

    @property
    def margin(self) -> int:
        return self.size

    def origins(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self.length // self.count

    def reach(self, first: int, last: int) -> tuple[int, int]:
        return first * self.length // self.count, ceil_div((last + 1) * self.length, self.count) - 1

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        taps = np.arange(self.size)
        return self.origins(outputs)[:, None] + taps, taps < self.taps_inside(outputs)[:, None]

    def taps_inside(self, outputs: np.ndarray, count_pad: bool = False) -> np.ndarray:
        return ceil_div((outputs + 1) * self.length, self.count) - self.origins(outputs)

    def shortened(self, periods: int) -> "Bins":
        outputs, inputs = (periods * n for n in self.period)
        return replace(self, length=self.length - inputs, count=self.count - outputs)


def adaptive_regions(layout: Layout, output_size: OutputSize) -> tuple[Window | Bins, ...]:
    """Bins of equal size are windows."""
    if 0 in layout.spatial:
        raise layout.error(f"{arg('x')} has an empty spatial axis, so there is nothing to pool")
    counts = tuple(
        length if count is None else arguments.integer("output_size", count, minimum=1)
        for count, length in zip(output_size, layout.spatial)
    )
    check_elements(f"output_size {counts}", layout.resized(counts))
    if is_symbolic(*layout.spatial) and any(
        c not in (1, n) for c, n in zip(counts, layout.spatial)
    ):
        layout.require_known(f"output_size {output_size!r}", serves_items=True)
    return tuple(
        Window(axis, length, size=length // count, stride=1 if count == 1 else length // count)
        if length % count == 0
        else Bins(axis, length, count)
        for axis, length, count in zip(layout.axes, layout.spatial, counts)
    )
