"""The one step that writes out what lies past the ends of an array, or of its items."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, fill_borders, overlay, varying_like
from jaxpad._arrays.items import sizes_after
from jaxpad._plan.border import Border
from jaxpad._plan.stencil import result_shape
from jaxpad._primitives.items import item_stencil
from jaxpad._primitives.stencil import stencil

POLES = "across_the_poles"  # It names those equations in errors and in profiles.


def surround(
    x: jax.Array, regions: Sequence[Any], sizes: jax.Array | None = None, transposed: bool = False
) -> jax.Array:
    """Writes out the borders that `regions` copy from the input, for `inner(regions)` to read.

    With `sizes`, the regions are a ragged batch's. Transposed, it adds the borders back.
    """
    if inner(regions) == tuple(regions):
        return x
    borders = [r.border for r in regions]
    if sizes is not None:
        return item_stencil(x, sizes, borders, transposed)
    return stencil(x, borders, transposed=True) if transposed else extend(x, borders, None)


def inner(regions: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(r.inner for r in regions)


def inner_sizes(sizes: jax.Array, regions: Sequence[Any]) -> jax.Array:
    """Those of the items that `surround` gives."""
    if inner(regions) == tuple(regions):
        return sizes
    return sizes_after(sizes, [r.border for r in regions])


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


@jax.named_scope(POLES)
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
