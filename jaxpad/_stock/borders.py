"""Borders, built as `jnp.pad` builds them: from slices of the input, or with zeros."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import arange, fill_borders, overlay, pad_axes, take
from jaxpad._plan.border import Border
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import certainly
from jaxpad._plan.stencil import result_shape
from jaxpad._stock.adjoints import transposed
from jaxpad._stock.target import Target


def apply(x: jax.Array, borders: Sequence[Border], target: Target) -> jax.Array:
    for border in borders:
        if border.mode == "constant" or (border.before == 0 and border.after == 0):
            continue
        axis, (leading, trailing) = border.axis, border.added
        first, last = (
            _strip(x, border, 0, leading),
            _strip(x, border, border.count - trailing, trailing),
        )
        kept = lax.slice_in_dim(x, *border.kept, axis=axis)
        if target.is_partitioned:
            x = overlay(pad_axes(kept, 0, {axis: border.added}), first, last, axis)
        else:
            x = jnp.concatenate([first, kept, last], axis)
    return fill_borders(x, [border for border in borders if border.mode == "constant"], 0)


def apply_transposed(y: jax.Array, borders: Sequence[Border], target: Target) -> jax.Array:
    shape = result_shape(y.shape, borders, transposed=True)
    return transposed(lambda x: apply(x, borders, target), shape, y)


def _strip(x: jax.Array, border: Border, first: int, width: int) -> jax.Array:
    """The `width` outputs from `first` on, which all lie to one side of the input."""
    axis, length, start = border.axis, border.length, first - border.before
    if width == 0:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    is_leading = certainly(lambda: start < 0)
    if border.mode == "edge":
        edge = lax.index_in_dim(x, 0 if is_leading else length - 1, axis)
        return jnp.broadcast_to(edge, with_lengths(x.shape, [(axis, width)]))

    low, high = border.kept if border.mode == "wrap" else (0, length)
    skipped = int(border.mode.endswith("reflect"))
    is_adjacent = start + width == 0 if is_leading else start == length
    if not (is_adjacent and certainly(lambda: width + skipped <= high - low)):
        return take(x, border.sources(first + arange(width)), axis)
    from_start = is_leading != (border.mode == "wrap")
    begin = low + skipped if from_start else high - skipped - width
    strip = lax.slice_in_dim(x, begin, begin + width, axis=axis)
    return strip if border.mode == "wrap" else jnp.flip(strip, axis)
