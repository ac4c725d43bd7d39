"""The inverse shape rule: a transposed convolution, described by its forward convolution."""

from dataclasses import replace

from jaxpad._geometry import arguments
from jaxpad._geometry.arguments import Ints, Padding
from jaxpad._geometry.errors import ArgumentValueError
from jaxpad._geometry.layout import Layout
from jaxpad._geometry.limits import check_lengths
from jaxpad._geometry.window import POOL_PADDINGS, Window, read_padding

PADDINGS = (*POOL_PADDINGS, "CIRCULAR")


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
    steps = arguments.integers("strides", 1 if strides is None else strides, rank)
    dilations = arguments.integers(
        "kernel_dilation", 1 if kernel_dilation is None else kernel_dilation, rank
    )
    paddings = read_padding(padding, rank, PADDINGS)
    extras = arguments.integers("output_padding", output_padding, rank, minimum=0)
    if 0 in layout.spatial:
        raise layout.error("x has an empty spatial axis, so there is nothing to upsample")

    unplaced = [Window(axis, 0, *rest) for axis, *rest in zip(layout.axes, sizes, steps, dilations)]
    shortest, usual, longest = zip(*map(_reach, unplaced, paddings, layout.spatial))
    most = tuple(high - length for length, high in zip(usual, longest))
    if any(extra > allowed for extra, allowed in zip(extras, most)):
        raise ArgumentValueError(
            f"output_padding {extras} may be at most {most}: it must be below the larger of "
            f"strides {steps} and kernel_dilation {dilations}, and 0 for CIRCULAR"
        )
    if output_size is None:
        lengths = tuple(length + extra for length, extra in zip(usual, extras))
    else:
        lengths = arguments.integers("output_size", output_size, rank)
        if not all(low <= n <= high for low, n, high in zip(shortest, lengths, longest)):
            raise layout.error(
                f"output_size {lengths} is out of reach: with strides {steps} and padding "
                f"{padding!r} it ranges from {shortest} to {longest}"
            )
    if min(lengths) < 1:
        raise layout.error(f"padding {padding!r} crops the output to {lengths}; use less padding")

    windows = tuple(
        _place(replace(window, length=length), amount, count)
        for window, length, amount, count in zip(unplaced, lengths, paddings, layout.spatial)
    )
    cause = f"a kernel of size {sizes} with strides {steps} and kernel_dilation {dilations}"
    check_lengths(cause, *lengths, *(window.span for window in windows))
    return windows


def _reach(window: Window, padding: str | tuple[int, int], count: int) -> tuple[int, int, int]:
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


def _place(window: Window, padding: str | tuple[int, int], count: int) -> Window:
    if padding == "CIRCULAR":
        before = (window.extent - 1) // 2
    elif padding == "CAUSAL":
        before = 0
    else:
        # Output padding lengthens the end; it must not move the start.
        seen = replace(window, length=min(window.length, count * window.stride))
        before = seen.with_padding(padding).before
    return replace(window, before=before).with_count(count)


def with_context(window: Window) -> tuple[Window, tuple[int, int]]:
    """Extends the input until every window that touches the output is present.

    Returns the new window, and how many positions to put before and after the input.
    """
    earlier = (window.extent - 1 - window.before) // window.stride
    later = (window.length - 1 + window.before) // window.stride + 1 - window.count
    moved = replace(window, before=window.before + earlier * window.stride)
    return moved.with_count(earlier + window.count + later), (earlier, later)
