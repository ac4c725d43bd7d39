"""Plans for a ragged batch, in which each item has a length of its own.

`length` and `count` are those of the stored arrays. For an item's own length, which may be traced,
`count_for` gives its number of outputs, and `ranges` what each of them reads. Further than
`irregular` outputs from its ends, each reads what the one before does, a `stride` further on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from jaxpad._plan.border import Border
from jaxpad._plan.lengths import ceil_div, clamp, larger, smaller
from jaxpad._plan.window import AxisPadding, Window, place_window


class Ranges(NamedTuple):
    """An output reads `taps` positions from `first` on, a dilation apart. Past the item, none."""

    first: Any
    taps: Any
    divisor: Any = 1


@dataclass(frozen=True)
class ItemWindows:
    unplaced: Window
    padding: AxisPadding
    ceil_mode: bool
    divides_by: str = "nothing"  # Or "input", or "padding" to count that too.
    aligns: bool = False  # Whether `border` also has a constant that varies with the item.

    axis = property(lambda self: self.unplaced.axis)
    length = property(lambda self: self.unplaced.length)
    size = property(lambda self: self.unplaced.size)
    dilation = property(lambda self: self.unplaced.dilation)
    count = property(lambda self: self.placed(self.length).count)

    stride = property(lambda self: self.unplaced.stride)

    @property
    def irregular(self) -> int:
        return ceil_div(self.placed(1).margin, self.stride) + 2

    def placed(self, length: Any) -> Window:
        return place_window(replace(self.unplaced, length=length), self.padding, self.ceil_mode)

    def count_for(self, length: Any) -> Any:
        return larger(self.placed(length).count, 0) * smaller(length, 1)

    def ranges(self, length: Any, outputs: Any) -> Ranges:
        own = self.placed(length)
        skipped = larger(ceil_div(-own.origins(outputs), own.dilation), 0)
        exists = clamp(self.count_for(length) - outputs, 0, 1)
        divisor = own.taps_inside(outputs, self.divides_by == "padding")
        return Ranges(
            own.origins(outputs) + skipped * own.dilation,
            own.taps_inside(outputs, False) * exists,
            1 if self.divides_by == "nothing" else larger(divisor, 1),
        )

    @property
    def writes_border(self) -> bool:
        least, most = self.befores
        return self.placed(1).mode != "constant" or (self.aligns and least < most)

    @property
    def border(self) -> "ItemBorder":
        if not self.writes_border:
            return ItemBorder(Border(self.axis, self.length, 0, 0, "constant"))
        stored = self.placed(self.length)
        return ItemBorder(
            Border(self.axis, self.length, stored.before, stored.after, stored.mode), self
        )

    @property
    def inner(self) -> "ItemWindows":
        """The same windows, over items whose `border` has been written out."""
        if not self.writes_border:
            return self
        unplaced = replace(self.unplaced, length=self.border.count, mode="constant")
        return replace(self, unplaced=unplaced, padding="VALID", ceil_mode=False)

    @property
    def reads_filler(self) -> bool:
        """Whether an item's windows can reach past its end."""
        return self.ceil_mode or self.placed(1).after > 0 or self.befores[0] < self.befores[1]

    @property
    def befores(self) -> tuple[int, int]:
        """The least and the most padding before an item. Strided SAME padding varies."""
        return self.placed(self.unplaced.stride).before, self.placed(1).before

    @property
    def cover(self) -> Window:
        """Fixed windows that hold every item's. The taps of a maximum are numbered in these."""
        (least, most), window = self.befores, self.unplaced
        if least < most:
            window = replace(window, size=window.extent + most - least, dilation=1)
        return replace(window, before=most).with_count(self.count)


@dataclass(frozen=True)
class ItemBins:
    axis: int
    length: int
    count: int

    dilation: ClassVar[int] = 1
    stride: ClassVar[int] = 1
    irregular = property(lambda self: self.count)
    inner = property(lambda self: self)

    @property
    def size(self) -> int:
        return min(ceil_div(self.length, self.count) + 1, self.length)

    def count_for(self, length: Any) -> Any:
        return smaller(length, 1) * self.count

    def ranges(self, length: Any, outputs: Any) -> Ranges:
        whole, part = length // self.count, length % self.count  # outputs · length could overflow.
        first = outputs * whole + outputs * part // self.count
        taps = (outputs + 1) * whole + ceil_div((outputs + 1) * part, self.count) - first
        return Ranges(first, taps, larger(taps, 1))


@dataclass(frozen=True)
class ItemBorder:
    border: Border
    windows: ItemWindows | None = None  # If given, an item gets as much padding as these give it.

    axis = property(lambda self: self.border.axis)
    length = property(lambda self: self.border.length)
    count = property(lambda self: self.border.count)
    irregular = property(lambda self: self.own(1).margin)
    size: ClassVar[int] = 1
    stride: ClassVar[int] = 1
    dilation: ClassVar[int] = 1

    @property
    def is_constant(self) -> bool:
        """Whether every item only moves, and by the same distance."""
        return self.border.mode == "constant" and self.windows is None

    def own(self, length: Any) -> Border:
        placed = self.windows.placed(length) if self.windows else self.border
        return replace(self.border, length=length, before=placed.before, after=placed.after)

    def count_for(self, length: Any) -> Any:
        return larger(self.own(length).count, 0) * (smaller(length, 1) if self.windows else 1)

    def ranges(self, length: Any, outputs: Any) -> Ranges:
        own = self.own(length)
        sources, readable = own.sources(outputs), own.kept[1] if own.mode == "wrap" else length
        copies = (sources >= 0) & (sources < readable) & (outputs < own.count)
        return Ranges(sources, copies.astype(outputs.dtype))


@dataclass(frozen=True)
class ItemShift:
    """Moves a whole slot on, with zeros around it. An item's "length" is by how much."""

    axis: int
    length: int
    count: int

    size: ClassVar[int] = 1
    stride: ClassVar[int] = 1
    dilation: ClassVar[int] = 1
    is_constant: ClassVar[bool] = False
    irregular = property(lambda self: self.count - self.length + 1)

    def count_for(self, shift: Any) -> Any:
        return shift + self.length

    def ranges(self, shift: Any, outputs: Any) -> Ranges:
        sources = outputs - shift
        return Ranges(sources, ((sources >= 0) & (sources < self.length)).astype(outputs.dtype))


ItemPlan: TypeAlias = ItemWindows | ItemBins | ItemBorder | ItemShift


def no_tap(plans: Sequence[ItemWindows]) -> int:
    """The number that stands for no tap: one past the last."""
    return math.prod(plan.cover.size for plan in plans)
