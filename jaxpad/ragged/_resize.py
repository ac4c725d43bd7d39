"""Resizing the items of a ragged batch to one size."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._arrays.axes import along, arange, keep, take_per_item
from jaxpad._arrays.bands import Bands, sample_positions, weigh_items
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._arrays.items import trimmed
from jaxpad._ops.compiled import compiled
from jaxpad._ops.resize import plan_axes
from jaxpad._ops.sizes import Items, read_sizes, within
from jaxpad._plan.arguments import choice, flag, on_host
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import MAX_RAGGED_SIZE
from jaxpad._plan.resampling import (
    COORDINATES,
    Coordinates,
    Method,
    Resampling,
    Rounding,
    counts_for_size,
)
from jaxpad._primitives.bands import item_bands


@named
def resize(
    x: ArrayLike,
    sizes: Sizes,
    size: OutputSize,
    *,
    origins: Sizes | None = None,
    method: Method | str = "linear",
    coordinates: Coordinates | str = "half_pixel",
    rounding: Rounding | str = "round_prefer_ceil",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.resize` of each item, to one `size`. An empty item gives zeros, and size 0.

    >>> x = jnp.array([[0, 2, 4, 6], [9, 1, 3, 9]], jnp.uint8)[..., None]
    >>> y, _ = jaxpad.ragged.resize(x, [[4], [2]], (2,), origins=[[0], [1]], method="area")
    >>> y[..., 0].tolist()
    [[1.0, 5.0], [1.0, 3.0]]

    Args:
        origins: Integers with the shape of `sizes`: where each item starts. They may be traced,
            which makes this a random resized crop.
    """
    x, size = as_array("x", x), on_host(size)
    layout = layout_for(x.shape, "size", size, channels_first)
    layout.require_known("a ragged batch")
    options = method, coordinates, rounding, antialias, cubic_coefficient, exclude_outside
    targets, steps = counts_for_size(layout, size)
    plans = plan_axes(layout, targets, steps, *options)
    if max(plan.count for plan in plans) > MAX_RAGGED_SIZE:
        raise ArgumentValueError(
            f"size {size!r} is past the limit of {MAX_RAGGED_SIZE} for a ragged batch"
        )
    items, starts = _read_boxes(sizes, origins, layout)
    lengths = items.sizes
    kept = tuple(entry is None for entry in size)
    counts = [
        n if same else jnp.minimum(n, 1) * p.count
        for n, same, p in zip(jnp.unstack(lengths, axis=-1), kept, plans)
    ]
    resized = jnp.stack(counts, -1)
    rule: Any = {
        "coordinates": choice("coordinates", coordinates, COORDINATES),
        "widens": flag("antialias", antialias),
    }
    y = _resize(x, lengths, starts, resized, layout=layout, plans=plans, kept=kept, **rule)
    return items.spoil(y), resized


def _read_boxes(sizes: Sizes, origins: Sizes | None, layout: Layout) -> tuple[Items, jax.Array]:
    items = read_sizes(sizes, layout)
    if origins is None:
        return items, jnp.zeros_like(items.sizes)
    starts = read_sizes(origins, layout, "origins")
    doubts = [given.is_wrong for given in (items, starts) if given.is_wrong is not None]
    if not doubts:
        if (np.asarray(sizes, int) + np.asarray(origins, int) > layout.spatial).any():
            raise layout.error(
                f"origins plus sizes must be at most {layout.spatial}, or an item leaves the array"
            )
        return items, starts.sizes
    ends = within(starts.sizes + items.sizes, layout)
    is_wrong = functools.reduce(jnp.logical_or, doubts, jnp.asarray(ends.is_wrong))
    return Items(items.sizes, is_wrong), keep(~is_wrong[..., None], starts.sizes)


@compiled(keeps_split=False)
def _resize(
    x: jax.Array,
    lengths: jax.Array,
    starts: jax.Array,
    resized: jax.Array,
    *,
    layout: Layout,
    plans: tuple[Resampling, ...],
    kept: tuple[bool, ...],
    coordinates: str,
    widens: bool,
) -> jax.Array:
    dtype, bands, nearest = jnp.finfo(accumulator(inexact(x.dtype))).dtype, [], []
    for i, plan in enumerate(plans):
        length, start = lengths[..., i, None], starts[..., i, None]
        outputs = jnp.zeros_like(length) + along(arange(plan.count), -1, length.ndim)
        if kept[i]:
            whole, part, unit = outputs, jnp.zeros_like(outputs), 1
        else:
            whole, part, unit = sample_positions(outputs, length, plan.count, coordinates)
        if plan.method == "nearest":
            closest = jnp.clip(whole + plan.rounds_up(part, unit).astype(jnp.int32), 0, length - 1)
            nearest.append(jnp.clip(start + closest, 0, plan.length - 1))
            continue
        step = jnp.maximum(length, 1).astype(dtype) / plan.count
        width = step if plan.method == "area" else jnp.maximum(step * float(widens), 1)
        own = weigh_items(
            plan,
            whole,
            part.astype(dtype) / unit,
            length,
            jnp.ones_like(step) if kept[i] else width,
        )
        bands.append(Bands(own.first + start, keep((whole < length)[..., None], own.weights)))
    if nearest:
        # The gradient of an input is a sum over all its copies, so it needs the wider type.
        copies = _gather(x.astype(accumulator(x.dtype)), nearest, layout).astype(x.dtype)
        return trimmed(copies, resized, layout.axes)
    return item_bands(x if x.dtype == jnp.uint8 else x.astype(inexact(x.dtype)), bands, plans)


def _gather(x: jax.Array, positions: Sequence[Any], layout: Layout) -> jax.Array:
    first, batch = layout.axes[0] % x.ndim, len(layout.batch)
    spread = [
        jnp.expand_dims(p, [a for a in range(batch, first + layout.rank) if a != first + i])
        for i, p in enumerate(positions)
    ]
    return take_per_item(
        x, [jnp.broadcast_to(p, x.shape[:first] + p.shape[first:]) for p in spread], first
    )
