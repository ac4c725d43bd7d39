"""Padding each item of a ragged batch at its own end."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import all_of, along, arange, pad_axes, take_per_item, varying_like
from jaxpad._arrays.dtypes import accumulator, as_positions
from jaxpad._ops.compiled import compiled
from jaxpad._plan.border import Border
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import clamp, is_symbolic
from jaxpad._plan.stream import refuse_stream


def read_sizes(sizes: ArrayLike, layout: Layout) -> jax.Array:
    refuse_stream("takes the sizes of whole items")
    array = as_positions("sizes", sizes)
    expected = (*layout.batch, layout.rank)
    if array.shape != expected:
        raise layout.error(
            f"sizes has shape {array.shape} but needs {expected}: a size per item and spatial axis"
        )
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes))
    if not is_traced and not is_symbolic(*layout.spatial):
        known = np.asarray(sizes)
        if (wrong := (known < 0) | (known > layout.spatial)).any():
            raise layout.error(
                f"sizes holds {known[wrong][0]}, but sizes run from 0 to {layout.spatial}"
            )
    return array


def item_lengths(sizes: jax.Array, layout: Layout) -> list[jax.Array]:
    """Per axis, each item's length, clamped to the array and shaped to broadcast with it."""
    item_axes = range(len(layout.batch), len(layout.shape))
    return [
        clamp(jnp.expand_dims(sizes[..., i], item_axes), 0, length)
        for i, length in enumerate(layout.spatial)
    ]


def read_items(x: jax.Array, positions: list[jax.Array], layout: Layout) -> jax.Array:
    """Gathers at a position per spatial axis, clamped to the array, copying whole pixels."""
    first = layout.axes[0] % x.ndim
    positions = [clamp(p, 0, x.shape[axis] - 1) for p, axis in zip(positions, layout.axes)]
    if not layout.channels_first:
        positions = [position[..., 0] for position in positions]
    positions = [jnp.broadcast_to(p, x.shape[:first] + p.shape[first:]) for p in positions]
    return take_per_item(x.astype(accumulator(x.dtype)), positions, first).astype(x.dtype)


@partial(compiled, keeps_split=False)
def pad_items(
    x: jax.Array,
    sizes: jax.Array,
    fill: ArrayLike,
    filler: ArrayLike,
    *,
    layout: Layout,
    borders: tuple[Border, ...],
) -> jax.Array:
    """`fill` goes in constant borders, and `filler` after the padded item."""
    if polar := [b.mode for b in borders if b.is_polar]:
        raise ArgumentValueError(f"mode {polar[0]!r} is for whole globes; it takes no sizes")
    sources, copied, within = [], [], []
    for border, length in zip(borders, item_lengths(sizes, layout)):
        outputs = along(arange(border.count), border.axis, x.ndim)
        own = replace(border, length=length)  # type: ignore[arg-type]
        sources.append(own.sources(outputs))
        readable = own.kept[1] if border.mode == "wrap" else length
        copied.append((sources[-1] >= 0) & (sources[-1] < readable))
        within.append(outputs < own.count)

    if all(b.mode == "constant" for b in borders) or 0 in layout.spatial:
        for b in borders:
            x = pad_axes(lax.slice_in_dim(x, *b.kept, axis=b.axis), 0, {b.axis: b.added})
    else:
        x = read_items(x, sources, layout)
    fill, filler = (varying_like(value, x, sizes) for value in (fill, filler))
    padded = jnp.where(all_of(copied), x.astype(fill.dtype), fill)
    return jnp.where(all_of(within), padded, filler).astype(x.dtype)
