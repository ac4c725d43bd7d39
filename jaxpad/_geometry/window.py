"""Sliding windows. Pools use the forward shape rule, transposed convolution its inverse."""

from dataclasses import dataclass, replace

from jaxpad._geometry import arguments
from jaxpad._geometry.arguments import Ints, Padding, Shape
from jaxpad._geometry.layout import Layout
from jaxpad._geometry.limits import check_elements, check_lengths

POOL_PADDINGS = ("VALID", "SAME", "SAME_LOWER", "CAUSAL")


@dataclass(frozen=True)
class Window:
    """A window sliding along one axis of `length` positions.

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
    def overshoot(self) -> int:
        """How far the last window reaches past the input."""
        return max(self.span - self.before - self.length, 0)

    @property
    def depth(self) -> int:
        """A bound on how many windows read one position."""
        return min(-(-self.size // self.stride), self.count) if self.dilation == 1 else self.size

    def with_padding(self, padding: str | tuple[int, int]) -> "Window":
        if isinstance(padding, str):
            total = max(
                (self.length - 1) // self.stride * self.stride + self.extent - self.length, 0
            )
            padding = {
                "VALID": (0, 0),
                "SAME": (total // 2, total - total // 2),
                "SAME_LOWER": (total - total // 2, total // 2),
                "CAUSAL": (self.extent - 1, 0),
            }[padding]
        return replace(self, before=padding[0], after=padding[1])

    def with_ceil_mode(self) -> "Window":
        """Adds a last, partial window, unless it would start past the input."""
        longer = replace(self, overhang=(self.extent - self.padded_length) % self.stride)
        return longer if (longer.count - 1) * self.stride < self.before + self.length else self

    def with_count(self, count: int) -> "Window":
        """Sets `after`, to a negative amount if need be, so that exactly `count` windows fit."""
        span = (count - 1) * self.stride + self.extent
        return replace(self, after=span - self.before - self.length)

    def misses_input(self) -> bool:
        """Whether some window has all its taps in the padding."""
        if self.before >= self.extent or self.span - self.extent >= self.before + self.length:
            return True
        if self.dilation <= self.length:
            return False
        # The taps can step over the input. Starts repeat modulo the dilation and only `length`
        # remainders hit, so the first `length + 1` windows decide.
        starts = range(-self.before, 0, self.stride)[: min(self.count, self.length + 1)]
        return any(start % self.dilation >= self.length for start in starts)


def read_padding(
    padding: Padding, rank: int, names: tuple[str, ...]
) -> tuple[str | tuple[int, int], ...]:
    if isinstance(padding, str):
        return (arguments.choice("padding", padding, names),) * rank
    return arguments.pairs("padding", padding, rank, minimum=0)


def pool_windows(
    layout: Layout,
    window_shape: Shape,
    strides: Ints | None,
    padding: Padding,
    window_dilation: Ints | None,
    ceil_mode: bool,
) -> tuple[Window, ...]:
    rank = layout.rank
    sizes = arguments.integers("window_shape", window_shape, rank)
    steps = arguments.integers("strides", 1 if strides is None else strides, rank)
    dilations = arguments.integers(
        "window_dilation", 1 if window_dilation is None else window_dilation, rank
    )
    windows = tuple(
        Window(*fields).with_padding(amount)
        for fields, amount in zip(
            zip(layout.axes, layout.spatial, sizes, steps, dilations),
            read_padding(padding, rank, POOL_PADDINGS),
        )
    )
    if arguments.flag("ceil_mode", ceil_mode):
        windows = tuple(window.with_ceil_mode() for window in windows)

    subject = f"window_shape {sizes}"
    if max(dilations) > 1:
        subject += f" with window_dilation {dilations}"
    if any(window.count < 1 for window in windows):
        padded = tuple(window.padded_length for window in windows)
        raise layout.error(f"{subject} exceeds the padded input {padded}")
    cause = f"{subject} with padding {padding!r}"
    check_lengths(cause, *(window.span for window in windows))
    check_elements(cause, layout.resized(window.count for window in windows))
    if 0 in layout.spatial or any(window.misses_input() for window in windows):
        raise layout.error(f"{cause} leaves a window with no input in it; use less padding")
    return windows
