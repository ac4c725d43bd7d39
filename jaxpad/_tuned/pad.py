"""Padding that copies values: one pass forward, a slice and the border backward."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._engine.dtypes import accumulator
from jaxpad._engine.indexing import arange, grid, pad_axes, take
from jaxpad._engine.linear import LinearMap
from jaxpad._engine.positions import border_sources
from jaxpad._geometry.border import Border
from jaxpad._geometry.layout import with_lengths
from jaxpad._portable import pad as portable


def copy_borders(x: jax.Array, borders: Sequence[Border]) -> jax.Array:
    """Pads neighbouring axes in any mode but constant, by any amount."""
    source = x.shape[borders[0].axis :]
    target = with_lengths(source, ((b.axis, b.padded_length) for b in borders))
    return LinearMap(partial(_extend, borders), partial(_fold, borders), source, target)(x)


def _extend(borders: Sequence[Border], x: jax.Array) -> jax.Array:
    # XLA fuses a concatenation on the last axis into the gather, which then copies whole rows.
    if portable.suits(borders[-1:]):
        x, borders = portable.concatenate_border(x, borders[-1]), borders[:-1]
    sources = [border_sources(b, arange(b.padded_length), b.length) for b in borders]
    return take(x, grid(sources), borders[0].axis) if borders else x


def _fold(borders: Sequence[Border], padded: jax.Array) -> jax.Array:
    return _add_back(borders, padded.astype(accumulator(padded.dtype))).astype(padded.dtype)


def _add_back(borders: Sequence[Border], padded: jax.Array) -> jax.Array:
    """Adds each copy onto its source.

    Splitting off the border before the other axes are folded keeps the work on the bulk of the
    array to a single copy.
    """
    if not borders:
        return padded
    border, *others = borders
    axis, kept, (leading, trailing) = border.axis, border.kept, border.added
    middle = _add_back(others, lax.slice_in_dim(padded, leading, leading + len(kept), axis=axis))
    result = pad_axes(middle, 0, {axis: (kept.start, border.length - kept.stop)})
    if leading + trailing == 0:
        return result
    outputs = arange(leading + trailing)
    outputs = jnp.where(outputs < leading, outputs, outputs + len(kept))
    copies = _add_back(others, take(padded, [outputs], axis))
    index = (*[slice(None)] * (axis % padded.ndim), border_sources(border, outputs, border.length))
    return result.at[index].add(copies, mode="promise_in_bounds")
