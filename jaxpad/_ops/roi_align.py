"""Pooling boxes of a grid to one size, without rounding them to its pixels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import along, arange, keep, take_per_item
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._arrays.lattices import Slots
from jaxpad._arrays.neighbours import neighbours
from jaxpad._ops.compiled import compiled
from jaxpad._ops.sample import layout_with, read_coordinates, require_batch
from jaxpad._plan.arguments import Ints, flag, integers, per_axis, real
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import MAX_LENGTH, check_elements
from jaxpad._plan.sampling import SampledAxis, Sampling
from jaxpad._primitives import sampling as primitives

_FURTHEST = 1e18  # Of a corner, so that no width overflows, nor its square in a gradient.


class Bins(NamedTuple):
    """How every box is divided. Each tuple has an entry for each axis."""

    size: tuple[int, ...]
    scale: tuple[float, ...]
    samples: tuple[int, ...] | None
    aligned: bool
    takes_maxima: bool = False  # As ONNX defines them.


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
    lattices = [_lattice(boxes[..., axis], axis, bins) for axis in range(rank)]
    means = _with_counts_of_their_own if bins.samples is None else _with_fixed_counts
    y = (_maxima if bins.takes_maxima else means)(x, axes, lattices, items, bins)
    is_finite = jnp.expand_dims(jnp.isfinite(boxes).all((-2, -1)), range(-rank - 1, 0))
    return jnp.moveaxis(keep(is_finite, y, jnp.nan), -1, layout.channel_axis).astype(dtype)


class _Lattice(NamedTuple):
    """The samples of each bin along one axis. These broadcast to (*batch, n, *size)."""

    first: jax.Array
    spacing: jax.Array
    samples: jax.Array


def _lattice(corners: jax.Array, axis: int, bins: Bins) -> _Lattice:
    rank = len(bins.size)
    corners = keep(jnp.isfinite(corners), corners) * bins.scale[axis] - 0.5 * bins.aligned
    corners = jnp.clip(corners, -_FURTHEST, _FURTHEST)
    start, stop = (jnp.expand_dims(c, range(-rank, 0)) for c in jnp.unstack(corners, axis=-1))
    width = (stop - start if bins.aligned else jnp.maximum(stop - start, 1)) / bins.size[axis]
    if bins.samples is None:
        count = jnp.maximum(jnp.ceil(lax.stop_gradient(width)), 0)
    else:
        count = jnp.full_like(width, bins.samples[axis])
    spacing = width / jnp.maximum(count, 1)
    numbers = along(arange(bins.size[axis]).astype(width.dtype), axis - rank, width.ndim)
    return _Lattice(start + numbers * width + spacing / 2, spacing, count)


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
    x: jax.Array, axes: list[SampledAxis], lattices: list[_Lattice], items: Any, bins: Bins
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


def _near_the_grid(
    axes: list[SampledAxis], lattices: list[_Lattice]
) -> tuple[list[_Lattice], jax.Array]:
    """So a huge box costs no more than the grid's own. Also whether a bin has too many still."""
    parts = []
    for axis, (first, spacing, count) in zip(axes, lattices):
        start, step = lax.stop_gradient((first, keep(spacing > 0, spacing, 1)))
        skipped = jnp.clip(jnp.ceil((-1 - start) / step), 0, count)
        reached = jnp.clip(jnp.floor((axis.length - start) / step) + 1, 0, count)
        samples = jnp.clip(reached - skipped, 0, 2 * axis.length + 3)
        parts.append(_Lattice(first + skipped * spacing, spacing, samples))
    has_too_many = _total(parts) >= MAX_LENGTH
    return [p._replace(samples=keep(~has_too_many, p.samples)) for p in parts], has_too_many


def _total(lattices: list[_Lattice]) -> jax.Array:
    return functools.reduce(operator.mul, (lattice.samples for lattice in lattices))


def _with_counts_of_their_own(
    x: jax.Array, axes: list[SampledAxis], lattices: list[_Lattice], items: Any, bins: Bins
) -> jax.Array:
    near, has_too_many = _near_the_grid(axes, lattices)
    sums = _sample(x, axes, list(map(list, zip(*near))), items)
    means = sums / jnp.maximum(_total(lattices), 1).astype(sums.dtype)[..., None]
    return keep(~has_too_many[..., None], means, jnp.nan)


def _maxima(
    x: jax.Array, axes: list[SampledAxis], lattices: list[_Lattice], items: Any, bins: Bins
) -> jax.Array:
    """The largest term of any sample: one of its pixels, times that pixel's weight.

    A loop of traced length has no gradient, so it only finds the winners, which are read again.
    """
    near, has_too_many = (lattices, False) if bins.samples else _near_the_grid(axes, lattices)
    shape = (len(items), *bins.size)
    if 0 in shape:
        return jnp.zeros((*shape, x.shape[-1]), x.dtype)

    def rows(columns: Sequence[jax.Array]) -> jax.Array:
        stacked = jnp.stack([jnp.broadcast_to(column, shape) for column in columns], -1)
        return lax.stop_gradient(stacked).reshape(1, -1, len(columns))

    firsts, spacings, counts = map(rows, zip(*near))
    slots, pixels = Slots.of(counts), x.reshape(-1, x.shape[-1])
    item = slots.take(rows([along(jnp.clip(items, 0, len(x) - 1), 0, len(shape))]))[..., 0]
    plan, lengths = (
        Sampling(tuple(axes), "linear", 1, False),
        np.array([[[a.length for a in axes]]], firsts.dtype),
    )

    def meet(step: jax.Array, best: _Term) -> _Term:
        indices, is_within = slots.points(step)
        positions = slots.take(firsts) + indices.astype(firsts.dtype) * slots.take(spacings)
        is_near = ((positions >= -1) & (positions <= lengths)).all(-1)
        found = neighbours(jnp.clip(positions, 0, lengths - 1), plan)
        for taps in itertools.product(*(axis.taps for axis in found)):
            pixel = jnp.ravel_multi_index(
                (item, *(tap.pixel for tap in taps)), x.shape[:-1], "clip"
            )
            weight = functools.reduce(
                operator.mul, (t.weight for t in taps if t.weight is not None)
            )
            weight = keep(is_near, weight).astype(x.dtype)[..., None]
            value = weight * take_per_item(lax.stop_gradient(pixels), [pixel], 0)
            wins = is_within[..., None] & ((value > best.value) | jnp.isnan(value))
            term = _Term(value, pixel.astype(np.int32)[..., None], weight)
            best = jax.tree.map(functools.partial(jnp.where, wins), term, best)
        return best

    zeros = jnp.zeros((*slots.owners.shape, x.shape[-1]), x.dtype)
    nothing = _Term(zeros - jnp.inf, zeros.astype(np.int32), zeros)
    best = lax.fori_loop(np.int32(0), slots.steps, meet, nothing)
    terms = best.weight * jnp.take_along_axis(pixels[None], best.pixel, 1)
    terms = keep((slots.lengths > 0)[..., None], terms, -jnp.inf)
    # A sample that is left out, and a bin without any, count as 0.
    has_a_zero = rows([(_total(near) < _total(lattices)) | (_total(near) == 0)])
    floors = jnp.broadcast_to(jnp.where(has_a_zero, 0, -jnp.inf), (*counts.shape[:2], x.shape[-1]))
    y = floors.astype(x.dtype).at[slots.places].max(terms).reshape(*shape, -1)
    return keep(~jnp.broadcast_to(has_too_many, shape)[..., None], y, jnp.nan)


class _Term(NamedTuple):
    value: jax.Array
    pixel: jax.Array
    weight: jax.Array
