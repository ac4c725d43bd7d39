"""Padding and cropping."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._arrays.fills import fill_value, is_zero
from jaxpad._ops.borders import extend
from jaxpad._ops.compiled import compiled
from jaxpad._ops.item_pad import pad_items
from jaxpad._ops.sizes import read_sizes
from jaxpad._plan.arguments import Amounts, Shape, flag, integers, lengths, on_host, one_of
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.border import Border, Modes, check_poles, plan_borders, read_borders
from jaxpad._plan.errors import named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.lengths import larger


@named
def pad(
    x: ArrayLike,
    padding: Amounts,
    *,
    mode: Modes = "constant",
    value: ArrayLike = 0,
    sizes: Sizes | None = None,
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
            its own end. A traced size outside the array makes its item NaN.
        channels_first: Whether the spatial axes are the last ones. Then any axis may be padded.
    """
    x = as_array("x", x)
    layout = layout_for(x.shape, "padding", padding, channels_first, channels=False)
    borders = read_borders(layout, padding, mode)
    if sizes is None:
        return apply_borders(x, layout, borders, value)
    items, fill = read_sizes(sizes, layout), fill_value(value, x.dtype)
    return pad_items(x, items, layout, borders, fill, fills_the_rest=True)[0]


@named
def pad_to(
    x: ArrayLike,
    size: OutputSize | None = None,
    *,
    multiple: Shape | None = None,
    center: bool = False,
    mode: Modes = "constant",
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
    check_poles(layout, borders)
    fill = fill_value(value, x.dtype)
    traced = isinstance(fill, jax.core.Tracer)
    return _pad(
        x, None if is_zero(fill) else fill, layout=layout, borders=borders, traced_fill=traced
    )


@compiled(keeps_split=False)
def _pad(
    x: jax.Array,
    fill: ArrayLike | None,
    *,
    layout: Layout,
    borders: tuple[Border, ...],
    traced_fill: bool,
) -> jax.Array:
    return extend(x, borders, fill, traced_fill)
