"""Geometry as index vectors: which position each output reads, and who reads each position.

The vectors are computed on the device, so the compiled program does not grow with the image.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxpad._engine.indexing import arange
from jaxpad._geometry.bins import Bins, Cells
from jaxpad._geometry.border import Border

Index: TypeAlias = int | jax.Array


def border_sources(border: Border, outputs: jax.Array, length: Index) -> jax.Array:
    """The input positions that `outputs` copy, for an input of `length`, which may be traced."""
    position = outputs - border.before
    if border.mode == "wrap":
        start = max(-border.before, 0)
        return start + (position - start) % jnp.maximum(length - start + min(border.after, 0), 1)
    if border.mode == "reflect":
        phase = position % jnp.maximum(2 * length - 2, 1)
        return jnp.minimum(phase, 2 * length - 2 - phase)
    if border.mode == "symmetric":
        phase = position % jnp.maximum(2 * length, 1)
        return jnp.minimum(phase, 2 * length - 1 - phase)
    return jnp.clip(position, 0, length - 1)


def tap_positions(cells: Cells, tap: Index) -> tuple[jax.Array, jax.Array]:
    """For each cell, the position of its `tap`, and whether that is a real input of the cell."""
    if isinstance(cells, Bins):
        starts, stops = map(jnp.asarray, cells.bounds())
        return starts + tap, starts + tap < stops
    position = arange(cells.count) * cells.stride + (tap * cells.dilation - cells.before)
    return position, (position >= 0) & (position < cells.length)


def all_tap_positions(cells: Cells) -> tuple[jax.Array, jax.Array]:
    """`tap_positions` for every tap, with shape (count, size)."""
    return jax.vmap(lambda tap: tap_positions(cells, tap), out_axes=1)(arange(cells.size))


def first_taps(cells: Cells) -> jax.Array:
    """For each cell, its first tap that is not in the padding."""
    if isinstance(cells, Bins):
        return jnp.zeros(cells.count, jnp.int32)
    return jnp.maximum(-(tap_positions(cells, 0)[0] // cells.dilation), 0)


def readers(cells: Cells, layer: Index) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each position: a cell, the tap by which it reads there, and whether it really does.

    The layers from 0 to `cells.depth` list each reader once.
    """
    position = arange(cells.length)
    if isinstance(cells, Bins):
        cell, exists = tap_positions(cells.inverse, layer)
        return cell, position - jnp.take(cells.bounds()[0], cell, mode="clip"), exists
    position += cells.before
    if cells.dilation == 1:
        cell = jnp.minimum(position // cells.stride, cells.count - 1) - layer
        tap = position - cell * cells.stride
        hits = tap < cells.size
    else:
        cell, remainder = jnp.divmod(position - layer * cells.dilation, cells.stride)
        tap, hits = jnp.full_like(cell, layer), remainder == 0
    return cell, tap, hits & (cell >= 0) & (cell < cells.count)
