"""A convolution's plan. A transposed one is described by its forward convolution."""

from dataclasses import dataclass, replace
from typing import Any

from jaxpad._plan import arguments
from jaxpad._plan.arguments import Ints, Padding
from jaxpad._plan.border import Modes, check_poles, read_modes
from jaxpad._plan.errors import ArgumentValueError, arg
from jaxpad._plan.layout import Layout, with_lengths
from jaxpad._plan.lengths import ceil_div, certainly, is_symbolic, smaller
from jaxpad._plan.limits import check_lengths
from jaxpad._plan.window import AxisPadding, Window, check_windows, read_padding


@dataclass(frozen=True)
class Convolution:
    """Ties a coarse grid, a kernel and a fine grid together.

    The windows slide over the fine grid, one for each position of the coarse one.
    """

    windows: tuple[Window, ...]
    groups: int
    transpose_kernel: bool
    precision: Any
    is_split: bool  # Whether an explicit mesh splits a spatial axis.
    stacks: int = 0  # How many leading axes the kernel shares with the grids, as `vmap` adds them.
    is_ragged: bool = False  # Whether items have sizes, past which both grids count as zero.
    is_dense: bool = False  # Whether it stands for a dense layer, which has one tap.
    was_centred: bool = (
        False  # Whether it is part of a centred layer, whose padding is written out.
    )

    @property
    def channels_first(self) -> bool:
        return self.windows[-1].axis == -1

    @property
    def channels_last(self) -> "Convolution":
        windows = (replace(w, axis=w.axis - self.channels_first) for w in self.windows)
        return replace(self, windows=tuple(windows))

    @property
    def inner(self) -> "Convolution":
        """The same, over a fine grid whose borders have been written out."""
        return replace(self, windows=tuple(w.inner for w in self.windows))

    def as_a_part(self) -> "Convolution":
        """For a tile, or an item, of this layer, which is no more causal than the layer is."""
        is_centred = all(window.is_centred for window in self.windows)
        return replace(self, was_centred=self.was_centred or is_centred)

    def layout(self, shape: tuple[int, ...]) -> Layout:
        return Layout(shape, len(self.windows), self.channels_first)

    def grid_shape(
        self, other: tuple[int, ...], kernel_shape: tuple[int, ...], is_fine: bool
    ) -> tuple[int, ...]:
        """That of one grid, from that of the other."""
        lengths = [(w.axis, w.length if is_fine else w.count) for w in self.windows]
        channels = self.layout(other).channel_axis, self.channels(kernel_shape)[is_fine]
        return with_lengths(other, [*lengths, channels])

    def kernel_shape(self, coarse: tuple[int, ...], fine: tuple[int, ...]) -> tuple[int, ...]:
        within, across = self.layout(coarse).channels, self.layout(fine).channels
        if self.transpose_kernel:
            within, across = across, within
        return (
            *coarse[: self.stacks],
            *(w.size for w in self.windows),
            within // self.groups,
            across,
        )

    def channels(self, kernel_shape: tuple[int, ...]) -> tuple[int, int]:
        """Those of the coarse and of the fine grid."""
        within, across = kernel_shape[-2] * self.groups, kernel_shape[-1]
        return (across, within) if self.transpose_kernel else (within, across)


def forward_windows(
    layout: Layout,
    sizes: tuple[int, ...],
    strides: Ints | None,
    padding: Padding,
    mode: Modes,
    kernel_dilation: Ints | None,
) -> tuple[Window, ...]:
    steps = arguments.steps("strides", strides, layout.rank)
    dilations = arguments.steps("kernel_dilation", kernel_dilation, layout.rank)
    paddings, modes = read_padding(padding, layout.rank), read_modes(mode, layout.rank)
    if any(p == "CIRCULAR" and m not in ("constant", "wrap") for p, m in zip(paddings, modes)):
        raise ArgumentValueError(
            f"{arg('padding')} {padding!r} wraps around, but mode is {mode!r}; use SAME with a mode"
        )
    unplaced = map(Window, layout.axes, layout.spatial, sizes, steps, dilations)
    windows = tuple(
        replace(w, mode=m).with_padding(p) for w, m, p in zip(unplaced, modes, paddings)
    )
    names = "a kernel of size", "kernel_dilation"
    check_windows(layout, windows, padding, may_be_empty=True, names=names)
    check_poles(layout, [w.border for w in windows])
    return windows


def transposed_windows(
    layout: Layout,
    sizes: tuple[int, ...],
    strides: Ints | None,
    padding: Padding,
    output_padding: Ints,
    output_size: Ints | None,
    kernel_dilation: Ints | None,
) -> tuple[Window, ...]:
    """Windows that slide over the output, one for each position of the input."""
    rank = layout.rank
    steps = arguments.steps("strides", strides, rank)
    dilations = arguments.steps("kernel_dilation", kernel_dilation, rank)
    paddings = read_padding(padding, rank)
    extras = arguments.integers("output_padding", output_padding, rank, minimum=0)
    if 0 in layout.spatial:
        raise layout.error(f"{arg('x')} has an empty spatial axis, so there is nothing to upsample")

    unplaced = list(map(Window, layout.axes, [0] * rank, sizes, steps, dilations))
    shortest, usual, longest = zip(*map(output_range, unplaced, paddings, layout.spatial))
    most = tuple(high - length for length, high in zip(usual, longest))
    rates = f"{arg('strides')} {steps} and {arg('kernel_dilation')} {dilations}"
    if any(extra > allowed for extra, allowed in zip(extras, most)):
        raise ArgumentValueError(
            f"output_padding {extras} may be at most {most}: it must be below the larger of "
            f"{rates}, and 0 for CIRCULAR"
        )
    if output_size is None:
        lengths = tuple(length + extra for length, extra in zip(usual, extras))
    else:
        lengths = arguments.lengths("output_size", output_size, rank)
        if not certainly(lambda: all(a <= n <= b for a, n, b in zip(shortest, lengths, longest))):
            raise layout.error(
                f"{arg('output_size')} {lengths} is out of reach: with {arg('strides')} {steps} "
                f"and {arg('padding')} {padding!r} it ranges from {shortest} to {longest}"
            )
    if any(not is_symbolic(length) and length < 1 for length in lengths):
        raise layout.error(
            f"{arg('padding')} {padding!r} crops the output to {lengths}; use less padding"
        )

    windows = tuple(
        _place(replace(window, length=length), amount, count)
        for window, length, amount, count in zip(unplaced, lengths, paddings, layout.spatial)
    )
    check_lengths(f"a kernel of size {sizes} with {rates}", *lengths, *(w.span for w in windows))
    return windows


def output_range(window: Window, padding: AxisPadding, count: Any) -> tuple[Any, Any, Any]:
    """The shortest, the default and the longest output for `count` inputs."""
    last_start = (count - 1) * window.stride
    if isinstance(padding, tuple):
        shortest = usual = last_start + window.extent - sum(padding)
    elif padding == "VALID":
        shortest, usual = last_start + window.extent, last_start + max(window.extent, window.stride)
    else:
        shortest, usual = last_start + 1, last_start + window.stride
    if padding == "CIRCULAR":
        return usual, usual, usual
    return shortest, usual, usual + max(window.stride, window.dilation) - 1


def _place(window: Window, padding: AxisPadding, count: int) -> Window:
    # Output padding lengthens the end; it must not move the start.
    seen = replace(window, length=smaller(window.length, count * window.stride))
    seen = seen.with_padding((0, 0) if padding == "CAUSAL" else padding)
    return replace(seen, length=window.length).with_count(count)


def context(window: Window) -> tuple[int, int]:
    """How many windows before the first, and after the last, would touch the fine grid."""
    earlier = (window.extent - 1 - window.before) // window.stride
    return earlier, (window.length - 1 + window.before) // window.stride + 1 - window.count


def with_context(window: Window) -> Window:
    """Has exactly the windows that touch the fine grid."""
    earlier, later = context(window)
    moved = replace(window, before=window.before + earlier * window.stride)
    return moved.with_count(earlier + window.count + later)


@dataclass(frozen=True)
class Upsampling:
    """Windows read backwards, from their outputs to their inputs, as a stencil is described."""

    window: Window

    axis = property(lambda self: self.window.axis)
    length = property(lambda self: self.window.count)
    count = property(lambda self: self.window.length)
    period = property(lambda self: (self.window.stride, 1))

    def reach(self, first: int, last: int) -> tuple[int, int]:
        w = self.window
        return ceil_div(first + w.before - w.extent + 1, w.stride), (last + w.before) // w.stride
