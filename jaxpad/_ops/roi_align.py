"""Pooling boxes of a grid to one size, without rounding them to its pixels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._ops.box_maxima import maxima
from jaxpad._ops.boxes import Bins, Lattice, lattice_of, near_the_grid, total_samples
from jaxpad._ops.compiled import compiled
from jaxpad._ops.sample import layout_with, read_coordinates, require_batch
from jaxpad._plan.arguments import Ints, flag, integers, per_axis, real
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import check_elements
from jaxpad._plan.sampling import SampledAxis, Sampling
from jaxpad._primitives import sampling as primitives


@named
def roi_align(
    x: ArrayLike,
    boxes: ArrayLike | Sequence[Any],
    size: Ints,
    *,
    scale: float | Sequence[float] = 1,
    samples: Ints | None = None,
    aligned: bool = True,
    channels_first: bool = False,
) -> jax.Array:
    """Divides each box into bins, and averages linear samples in each (He and others, 2017).

    The result is (*batch, n, *size, channels), or else (*batch, n, channels, *size).

    >>> x = jnp.array([[1.0], [2.0], [4.0], [8.0]])
    >>> print(jaxpad.roi_align(x, [[[0], [4]], [[1], [2]]], (2,))[..., 0])
    [[1.5  6.  ]
     [1.75 2.5 ]]

    Args:
        x: An array of shape (*batch, *spatial, channels).
        boxes: An array of shape (*batch, n, 2, rank): the first and the last corner of each box,
            with the first spatial axis first. Pixel i runs from i to i + 1.
        size: The number of bins on each axis.
        scale: What the boxes are multiplied by, as when `x` is coarser than the picture.
        samples: How many a bin has on each axis. By default they are at most a pixel apart. One
            that lies more than a pixel outside `x` is 0.
        aligned: False moves each box by half a pixel and makes it at least a pixel wide, as the
            first detectors did, and as torchvision does by default.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, boxes = as_array("x", x), read_coordinates("boxes", boxes)
    rank = boxes.shape[-1]
    if boxes.ndim < 3 or boxes.shape[-2] != 2:
        raise ArgumentValueError(
            f"boxes of shape {boxes.shape} must be (*batch, n, 2, rank); for rows of x1, y1, x2, "
            "y2, pass boxes.reshape(*batch, n, 2, 2)[..., ::-1]"
        )
    layout = layout_with(x, "boxes", boxes, rank, channels_first)
    require_batch(layout, "boxes", boxes, f"n, 2, {rank}")
    if boxes.ndim != len(layout.batch) + 3:
        raise layout.error(
            f"boxes of shape {boxes.shape} needs one axis between the batch and the corners"
        )
    bins = read_bins(boxes.shape[:-2], layout, size, scale, samples, aligned)
    return pool_boxes(x, boxes, None, layout=layout, bins=bins)


def read_bins(
    boxes: Sequence[int], layout: Layout, size: Any, scale: Any, samples: Any, aligned: bool
) -> Bins:
    factors = tuple(real("scale", entry) for entry in per_axis("scale", scale, layout.rank))
    if not all(0 < factor < math.inf for factor in factors):
        raise ArgumentValueError(f"{arg('scale')} must be above 0 and finite, got {scale!r}")
    size = integers("size", size, layout.rank)
    counts = None if samples is None else integers("samples", samples, layout.rank)
    check_elements(f"{arg('size')} {size}", (*boxes, *size, *(counts or ()), layout.channels))
    return Bins(size, factors, counts, flag("aligned", aligned))


@compiled(mixes_channels=True, keeps_split=False)
def pool_boxes(
    x: jax.Array, boxes: jax.Array, items: jax.Array | None, *, layout: Layout, bins: Bins
) -> jax.Array:
    """With `items`, the boxes have no batch axis, and each is in the item that it names."""
    dtype, rank = inexact(x.dtype), layout.rank
    x = jnp.moveaxis(x, layout.channel_axis, -1).astype(accumulator(dtype))
    axes = [SampledAxis(length, "edge") for length in layout.spatial]
    lattices = [lattice_of(boxes[..., axis], axis, bins) for axis in range(rank)]
    means = _with_counts_of_their_own if bins.samples is None else _with_fixed_counts
    y = (maxima if bins.takes_maxima else means)(x, axes, lattices, items, bins)
    is_finite = jnp.expand_dims(jnp.isfinite(boxes).all((-2, -1)), range(-rank - 1, 0))
    return jnp.moveaxis(keep(is_finite, y, jnp.nan), -1, layout.channel_axis).astype(dtype)


def _sample(
    x: jax.Array, axes: list[SampledAxis], parts: list[list[Any]], items: jax.Array | None
) -> jax.Array:
    """`parts` has the positions on each axis; and, for lattices, their spacings and counts."""
    batch_ndim = x.ndim - len(axes) - 1
    if items is not None:  # The batch is one more axis, on which each box has one position.
        like = parts[0][0]
        item = jnp.expand_dims(items.astype(like.dtype), range(1, like.ndim))
        firsts = item, jnp.zeros_like(item), jnp.ones_like(item)
        parts = [[first, *part] for first, part in zip(firsts, parts)]
        axes, batch_ndim = [SampledAxis(len(x), "constant", is_picked=True), *axes], 0
    positions = jnp.stack(jnp.broadcast_arrays(*(entry for part in parts for entry in part)), -1)
    plan = Sampling(tuple(axes), "linear", batch_ndim, False, is_summed=len(parts) > 1)
    return primitives.sample(x, positions, plan)


def _with_fixed_counts(
    x: jax.Array, axes: list[SampledAxis], lattices: list[Lattice], items: Any, bins: Bins
) -> jax.Array:
    assert bins.samples
    rank, positions, conditions = len(axes), [], []
    for place, (axis, lattice, count) in enumerate(zip(axes, lattices, bins.samples)):
        first, spacing = (jnp.expand_dims(a, range(-rank, 0)) for a in lattice[:2])
        steps = along(arange(count).astype(first.dtype), place - rank, first.ndim)
        positions.append(first + steps * spacing)
        conditions.append((positions[-1] >= -1) & (positions[-1] <= axis.length))
    is_near = functools.reduce(operator.and_, conditions)[..., None]
    return keep(is_near, _sample(x, axes, [positions], items)).mean(range(-rank - 1, -1))


def _with_counts_of_their_own(
    x: jax.Array, axes: list[SampledAxis], lattices: list[Lattice], items: Any, bins: Bins
) -> jax.Array:
    near, has_too_many = near_the_grid(axes, lattices)
    sums = _sample(x, axes, list(map(list, zip(*near))), items)
    means = sums / jnp.maximum(total_samples(lattices), 1).astype(sums.dtype)[..., None]
    return keep(~has_too_many[..., None], means, jnp.nan)
