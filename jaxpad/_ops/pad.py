"""Padding and cropping."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, overlay, varying_like
from jaxpad._arrays.dtypes import as_array, fill_value, is_zero
from jaxpad._ops.compiled import compiled
from jaxpad._ops.item_pad import pad_items, read_sizes
from jaxpad._plan.arguments import Amounts, Shape, flag, integers, lengths, on_host, one_of
from jaxpad._plan.border import Border, check_poles, plan_borders, read_borders
from jaxpad._plan.errors import named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.lengths import larger
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.stream import check_stateless
from jaxpad._primitives.stencil import stencil
from jaxpad._stock.borders import fill_borders


@named
def pad(
    x: ArrayLike,
    padding: Amounts,
    *,
    mode: str | Sequence[str] = "constant",
    value: ArrayLike = 0,
    sizes: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """Pads or crops the spatial axes of `x`, keeping its dtype.

    >>> x = jnp.array([[1], [2], [3], [4]])
    >>> jaxpad.pad(x, [(2, 1)], mode="reflect")[:, 0]
    Array([3, 2, 1, 2, 3, 4, 3], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        padding: Per spatial axis, an int or a (before, after) pair. Negative amounts crop, and
            amounts wider than the input keep reflecting or wrapping.
        mode: "constant", "reflect", "symmetric", "edge" (or "replicate") or "wrap" (or
            "circular"); one, or one per axis. Wrap crops first; the others read the whole input.
            "pole_symmetric" and "pole_reflect" are for latitude, when longitude comes next.
        value: What constant mode fills with, and what follows an item that `sizes` ends.
        sizes: Integers of shape (*batch, rank), the true size of each item. Each is padded at
            its own end. Traced sizes are clamped to the array.
        channels_first: Whether the spatial axes are the last ones. Then any axis may be padded.
    """
    x = as_array("x", x)
    layout = layout_for(x.shape, "padding", padding, channels_first, channels=False)
    borders = read_borders(layout, padding, mode)
    if sizes is None:
        return apply_borders(x, layout, borders, value)
    sizes, fill = read_sizes(sizes, layout), fill_value(value, x.dtype)
    return pad_items(x, sizes, layout, borders, fill, fills_the_rest=True)[0]


@named
def pad_to(
    x: ArrayLike,
    size: Shape | None = None,
    *,
    multiple: Shape | None = None,
    center: bool = False,
    mode: str | Sequence[str] = "constant",
    value: ArrayLike = 0,
    channels_first: bool = False,
) -> jax.Array:
    """Pads or crops to a spatial shape, or pads up to the next multiple of one.

    >>> jaxpad.pad_to(jnp.ones((30, 45, 3)), multiple=(16, 16)).shape
    (32, 48, 3)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        size: The length of each spatial axis. None keeps an axis.
        multiple: Instead of `size`: per spatial axis, what its length must be a multiple of.
        center: Whether to change both ends, the odd position at the end. By default the input
            stays at the origin.
        mode, value, channels_first: As in `pad`.
    """
    x, (name, given) = as_array("x", x), one_of(size=size, multiple=multiple)
    layout = layout_for(x.shape, name, given, channels_first, channels=False)
    if size is None:
        steps = integers(name, given, layout.rank)
        changes = [-length % step for length, step in zip(layout.spatial, steps)]
    else:
        wanted = [n if entry is None else entry for entry, n in zip(on_host(given), layout.spatial)]
        changes = [a - b for a, b in zip(lengths(name, wanted, layout.rank, 0), layout.spatial)]
    # Halving towards zero makes a centred crop undo a centred pad.
    is_centred = flag("center", center)
    halves = [(larger(n, 0) // 2 - larger(-n, 0) // 2) * is_centred for n in changes]
    amounts = [(half, change - half) for half, change in zip(halves, changes)]
    return apply_borders(x, layout, plan_borders(layout, amounts, mode), value)


def apply_borders(
    x: jax.Array, layout: Layout, borders: tuple[Border, ...], value: ArrayLike
) -> jax.Array:
    check_stateless(borders[0])
    check_poles(layout, borders)
    fill = fill_value(value, x.dtype)
    traced = isinstance(fill, jax.core.Tracer)
    return _pad(
        x, None if is_zero(fill) else fill, layout=layout, borders=borders, traced_fill=traced
    )


@partial(compiled, keeps_split=False)
def _pad(
    x: jax.Array,
    fill: ArrayLike | None,
    *,
    layout: Layout,
    borders: tuple[Border, ...],
    traced_fill: bool,
) -> jax.Array:
    return extend(x, borders, fill, traced_fill)


def extend(
    x: jax.Array, borders: Sequence[Border], fill: ArrayLike | None, traced_fill: bool = False
) -> jax.Array:
    """A `fill` of None is zero, which is a stencil without taps."""
    if 0 in (shape := result_shape(x.shape, borders)):
        return jnp.zeros_like(x, shape=shape)
    for border in borders:
        if border.is_polar:
            x = cross_poles(x, border, partial(half_turn, axis=border.axis + 1))
    copying = [b for b in borders if (b.mode != "constant" or fill is None) and not b.is_polar]
    if copying:
        unchanged = {b.axis: Border(b.axis, x.shape[b.axis], 0, 0, "edge") for b in borders}
        x = stencil(x, (unchanged | {b.axis: b for b in copying}).values())
    constant = [b for b in borders if b.mode == "constant"]
    return _fill_borders(x, fill, constant, traced_fill) if constant and fill is not None else x


def half_turn(x: jax.Array, axis: int) -> jax.Array:
    return jnp.roll(x, x.shape[axis] // 2, axis)


def cross_poles(x: jax.Array, border: Border, turn: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """A row past a pole is its mirror image, half way round the globe."""
    axis, (leading, trailing) = border.axis, border.added
    y = stencil(x, [replace(border, mode=border.mode.removeprefix("pole_"))])

    def turned(start: int, width: int) -> jax.Array:
        rows = lax.slice_in_dim(y, start, start + width, axis=axis)
        is_over = along(border.is_over_the_pole(start + arange(width)), axis, x.ndim)
        return jnp.where(is_over, turn(rows), rows) if width else rows

    return overlay(y, turned(0, leading), turned(border.count - trailing, trailing), axis)


def _fill_borders(
    x: jax.Array, fill: ArrayLike, borders: Sequence[Border], traced_fill: bool
) -> jax.Array:
    if not traced_fill:
        return fill_borders(x, borders, fill)
    # lax.pad would find the gradient of `fill` as the difference of two large sums.
    padded = fill_borders(x, borders, 0)
    inside = fill_borders(jnp.ones_like(x, bool), borders, False)
    fill = jnp.broadcast_to(varying_like(fill, x), padded.shape)
    return jnp.where(inside, padded, fill.astype(x.dtype))
