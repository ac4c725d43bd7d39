"""Sliding windows. Pools use the forward shape rule, transposed convolution its inverse."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from jaxpad._plan import arguments
from jaxpad._plan.arguments import Ints, Padding, Shape
from jaxpad._plan.border import Border
from jaxpad._plan.errors import arg
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import ceil_div, certainly, clamp, is_symbolic, larger, smaller
from jaxpad._plan.limits import check_elements, check_lengths

PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CAUSAL", "CIRCULAR")
AxisPadding: TypeAlias = str | tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A window sliding along one axis of `length` positions. As a stencil, it sums its taps.

    Tap `t` of window `w` reads position `w * stride + t * dilation - before`.
    """

    axis: int
    length: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    overhang: int = 0  # What ceil mode adds past the padding. Averages never count it.
    mode: str = "constant"  # What the padding holds, as in `Border`.

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def padded_length(self) -> int:
        return self.before + self.length + self.after

    @property
    def count(self) -> int:
        return (self.padded_length + self.overhang - self.extent) // self.stride + 1

    @property
    def span(self) -> int:
        """From the first tap of the first window to the last tap of the last."""
        return (self.count - 1) * self.stride + self.extent

    @property
    def is_global(self) -> bool:
        """Whether there is a single window, which is the whole input."""
        return self.size == self.length == self.padded_length + self.overhang and self.dilation == 1

    @property
    def is_centred(self) -> bool:
        """Whether the padding puts each output in the middle of its window."""
        return (self.before, self.after) == ((self.extent - 1) // 2, self.extent // 2)

    @property
    def period(self) -> tuple[int, int]:
        return 1, self.stride

    @property
    def margin(self) -> int:
        return self.extent + abs(self.before) + abs(self.after)

    @property
    def border(self) -> Border:
        """The padding that copies the input. A constant is left to the operation."""
        before, after = (0, 0) if self.mode == "constant" else (self.before, self.after)
        return Border(self.axis, self.length, larger(before, 0), larger(after, 0), self.mode)

    @property
    def inner(self) -> "Window":
        """The same windows, over an input whose `border` has been written out."""
        border = self.border
        before, after = self.before - border.before, self.after - border.after
        return replace(self, length=border.count, before=before, after=after, mode="constant")

    def origins(self, outputs: Any) -> Any:
        """The position of each window's tap 0."""
        return outputs * self.stride - self.before

    def reach(self, first: int, last: int) -> tuple[int, int]:
        return self.origins(first), self.origins(last) + self.extent - 1

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = self.origins(outputs)[:, None] + np.arange(self.size) * self.dilation
        return positions, (positions >= 0) & (positions < self.length)

    def taps_inside(self, outputs: Any, count_pad: bool) -> Any:
        """How many taps of each window lie on the input, or on the input and its padding."""
        low, high = (-self.before, self.length + self.after) if count_pad else (0, self.length)

        def taps_below(bound: int) -> Any:
            return clamp(ceil_div(bound - self.origins(outputs), self.dilation), 0, self.size)

        return taps_below(high) - taps_below(low)

    def shortened(self, periods: int) -> "Window":
        return replace(self, length=self.length - periods * self.stride)

    def with_padding(self, padding: AxisPadding) -> "Window":
        mode = "wrap" if padding == "CIRCULAR" else self.mode
        if isinstance(padding, str):
            total = larger(self.extent - 1 - (self.length - 1) % self.stride, 0)
            padding = {
                "VALID": (0, 0),
                "SAME": (total // 2, total - total // 2),
                "SAME_LOWER": (total - total // 2, total // 2),
                "CAUSAL": (self.extent - 1, 0),
                "CIRCULAR": ((self.extent - 1) // 2, self.extent // 2),
            }[padding]
        return replace(self, before=padding[0], after=padding[1], mode=mode)

    def with_ceil_mode(self) -> "Window":
        """Adds a last, partial window, unless it would start past the input."""
        missing = (self.extent - self.padded_length) % self.stride
        start = self.padded_length + missing - self.extent
        return replace(self, overhang=missing * clamp(self.before + self.length - start, 0, 1))

    def with_count(self, count: int) -> "Window":
        """Sets `after`, to a negative amount if need be, so that exactly `count` windows fit."""
        span = (count - 1) * self.stride + self.extent
        return replace(self, after=span - self.before - self.length, overhang=0)

    def in_blocks(self, block: int) -> tuple["Window", "Window", "Window | None"]:
        """Splits the taps up: windows of `block` taps, windows of those, and the taps left over."""
        blocks, rest = divmod(self.size, block)
        width = block * self.dilation
        step = width if self.count == 1 else math.gcd(self.stride, width)
        stride = max(self.stride // step, 1)
        needed = (self.count - 1) * stride + (blocks - 1) * (width // step) + 1
        inner = replace(self, size=block, stride=step).with_count(needed)
        outer = Window(self.axis, needed, blocks, stride, width // step)
        left = replace(self, size=rest, before=self.before - blocks * width)
        return inner, outer, left.with_count(self.count) if rest else None

    def misses_input(self) -> bool:
        """Whether some window has all its taps in the padding."""
        if certainly(lambda: self.before >= self.extent):
            return True
        if certainly(lambda: self.span - self.extent >= self.before + self.length):
            return True
        if is_symbolic(self.length) or self.dilation <= self.length:
            return False
        # The taps can step over the input. Starts repeat modulo the dilation and only `length`
        # remainders hit, so the first `length + 1` windows decide.
        starts = range(-self.before, 0, self.stride)[: smaller(self.count, self.length + 1)]
        return any(start % self.dilation >= self.length for start in starts)


def read_padding(padding: Padding, rank: int) -> tuple[AxisPadding, ...]:
    """Per axis, a name or a (before, after) pair."""
    entries = arguments.per_axis("padding", padding, rank, arguments.PAIRS_ADVICE)
    return tuple(
        arguments.choice("padding", entry, PADDINGS)
        if isinstance(entry, str)
        else arguments.pair("padding", entry, padding, minimum=0)
        for entry in entries
    )


def unplaced_windows(
    layout: Layout, window_shape: Shape, strides: Ints | None, window_dilation: Ints | None
) -> tuple[Window, ...]:
    """The windows before they are padded."""
    sizes = arguments.integers("window_shape", window_shape, layout.rank)
    steps = arguments.steps("strides", strides, layout.rank)
    dilations = arguments.steps("window_dilation", window_dilation, layout.rank)
    return tuple(map(Window, layout.axes, layout.spatial, sizes, steps, dilations))


def place_window(window: Window, padding: AxisPadding, ceil_mode: bool) -> Window:
    window = window.with_padding(padding)
    return window.with_ceil_mode() if ceil_mode and padding != "CIRCULAR" else window


def check_windows(
    layout: Layout,
    windows: tuple[Window, ...],
    padding: Padding,
    *,
    may_be_empty: bool = False,
    names: tuple[str, str] = ("window_shape", "window_dilation"),
) -> None:
    subject = f"{arg(names[0])} {tuple(w.size for w in windows)}"
    if any(w.dilation > 1 for w in windows):
        subject += f" with {arg(names[1])} {tuple(w.dilation for w in windows)}"
    if any(certainly(lambda w=w: w.count < 1) for w in windows):  # type: ignore[misc]
        padded = tuple(window.padded_length for window in windows)
        raise layout.error(f"{subject} exceeds the padded input {padded}")
    cause = f"{subject} with {arg('padding')} {padding!r}"
    check_lengths(cause, *(window.span for window in windows))
    check_elements(cause, layout.resized(window.count for window in windows))
    if 0 in layout.spatial and may_be_empty:
        raise layout.error(f"{arg('x')} has an empty spatial axis, so no window has an input")
    if 0 in layout.spatial or (not may_be_empty and any(w.inner.misses_input() for w in windows)):
        raise layout.error(f"{cause} leaves a window with no input in it; use less padding")
