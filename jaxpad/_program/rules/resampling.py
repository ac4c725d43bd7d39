"""A resize of an item, whose samples lie where the item's own size puts them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpad._arrays.axes import arange, take
from jaxpad._arrays.bands import Bands, sample_positions, weigh
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._plan.border import Border
from jaxpad._plan.resampling import (
    COORDINATES,
    ItemResampling,
    Resampling,
    for_items,
    place_samples,
)
from jaxpad._primitives.bands import item_bands
from jaxpad._program.items import Item
from jaxpad._program.lengths.domain import axes_of
from jaxpad._program.lengths.length import Values, at
from jaxpad._program.read.graph import Fault


def for_any_length(plans: Sequence[Resampling], length: int, count: int) -> ItemResampling:
    """The plan that those of plain traces are cases of. `length` and `count` are its formulas."""
    first, is_scaled = plans[0], len({plan.step for plan in plans}) == 1
    widens = any(plan.width != 1 for plan in plans)
    for coordinates in COORDINATES:
        steps = (first.step if is_scaled else Fraction(p.length, p.count) for p in plans)
        placed = (place_samples(coordinates, p.length, p.count, s) for p, s in zip(plans, steps))
        if all((plan.start, plan.step) == own for plan, own in zip(plans, placed)):
            names = "method", "rounding", "cubic_coefficient", "exclude_outside", "to_bytes"
            options = {name: getattr(first, name) for name in (*names, "in_float32")}
            step = first.step if is_scaled else Fraction(0)
            return for_items(
                first.axis, length, count, step, coordinates=coordinates, widens=widens, **options
            )
    raise Fault("places its samples in a way that jaxpad cannot tell for every size")


def resample(item: Item, plans: Sequence[ItemResampling], x: jax.Array) -> jax.Array:
    if plans[0].method == "nearest":
        wide = x.astype(accumulator(x.dtype))  # An input's gradient is a sum over its copies.
        for plan in plans:
            margin = _margin(item, plan)
            wide = _with_margin(item, plan, wide)
            last = item.own(plan.length) - 1 + 2 * margin
            wide = take(wide, jnp.minimum(_nearest(item, plan) + margin, last), plan.axis)
        return wide.astype(x.dtype)
    if plans[0].to_bytes:
        raise Fault("rounds its weights for bytes by the whole axis", way_out="resize floats")
    x = x.astype(inexact(x.dtype))
    dtype = jnp.finfo(accumulator(x.dtype)).dtype
    for plan in plans:
        x = _with_margin(item, plan, x)
    stored, bands = zip(*(_bands(item, plan, dtype) for plan in plans))
    return item_bands(x, bands, stored)


def _widest(item: Item, plan: ItemResampling) -> ItemResampling:
    """The stored plan, with a filter as wide as any item's."""
    if not plan.widens and plan.method != "area":
        return replace(item.stored(plan), width=Fraction(1))
    lengths, counts = item.domain.values(plan.length, plan.count)
    steps = lengths / np.maximum(counts, 1)
    return replace(item.stored(plan), width=Fraction(math.ceil(np.max(steps))))


def _margin(item: Item, plan: ItemResampling) -> int:
    """How much of the border is written out on each side. An edge needs none."""
    return 0 if plan.mode == "edge" else _widest(item, plan).size


def _with_margin(item: Item, plan: ItemResampling, x: jax.Array) -> jax.Array:
    margin = _margin(item, plan)
    return (
        item.bordered(x, Border(plan.axis, plan.length, margin, margin, plan.mode)) if margin else x
    )


def _has_its_own_step(item: Item, plan: ItemResampling) -> bool:
    """Whether the scale places the samples, and puts them elsewhere than the two lengths would."""
    if plan.scale is None:
        return False
    lengths, counts = item.domain.values(plan.length, plan.count)
    if (np.floor(lengths * plan.scale) != counts).any():
        raise Fault(
            f"has the scale {plan.scale}, whose product with some sizes rounds down in floats",
            way_out="give the size, as a formula in ints",
        )
    is_exact = (counts * plan.step.numerator == lengths * plan.step.denominator).all()
    if plan.coordinates == "half_pixel_symmetric" and not is_exact:
        raise Fault("centres its samples by a remainder", way_out="give the size")
    return not is_exact


def _positions(item: Item, plan: ItemResampling) -> tuple[Values, Values, Values]:
    """Each sample lies at `whole + part / unit`."""
    count = item.stored(plan.count)
    if plan.coordinates == "align_corners" or not _has_its_own_step(item, plan):
        inputs, outputs = (jnp.asarray(item.own(n), jnp.int32) for n in (plan.length, plan.count))
        return sample_positions(arange(count), inputs, outputs, plan.coordinates)
    start, step = place_samples(plan.coordinates, 0, 2, plan.step)
    unit = math.lcm(start.denominator, step.denominator)
    whole, part = np.divmod(np.arange(count) * int(step * unit) + int(start * unit), unit)
    if plan.coordinates != "pytorch_half_pixel":
        return whole.astype(np.int32), part, unit
    if item.domain.extremes(plan.count)[0] <= 1 and unit > np.iinfo(np.int32).max:
        raise Fault("has too fine a scale", way_out="give the size")
    is_several = item.own(plan.count) > 1
    return jnp.where(is_several, whole, 0), jnp.where(is_several, part, 0), unit


def _step(item: Item, plan: ItemResampling, dtype: DTypeLike) -> jax.Array:
    if _has_its_own_step(item, plan):
        return jnp.asarray(float(plan.step), dtype)
    # XLA would multiply by the reciprocal of a count that all the items share, which moves ties.
    if plan.in_float32 and len(axes := axes_of(plan.length, plan.count)) == 1:
        return item.tabulated(
            lambda sizes: np.divide(at(plan.length, sizes), at(plan.count, sizes), dtype=dtype),
            *axes,
        )
    length, count = (jnp.asarray(item.own(n)).astype(dtype) for n in (plan.length, plan.count))
    return length / count


def _nearest(item: Item, plan: ItemResampling) -> jax.Array:
    if plan.in_float32:
        centres = arange(item.stored(plan.count)).astype(np.float32)
        centres += 0.5 if plan.coordinates == "half_pixel" else 0
        return jnp.floor(centres * _step(item, plan, np.float32)).astype(np.int32)
    whole, part, unit = _positions(item, plan)
    return jnp.asarray(whole + plan.rounds_up(part, unit).astype(np.int32))


def _bands(item: Item, plan: ItemResampling, dtype: DTypeLike) -> tuple[Resampling, Bands]:
    step, margin = _step(item, plan, dtype), _margin(item, plan)
    width = step if plan.method == "area" else jnp.maximum(step * plan.widens, 1)
    stored = replace(_widest(item, plan), length=item.stored(plan.length) + 2 * margin)
    whole, part, unit = _positions(item, plan)
    if isinstance(part, np.ndarray):
        fraction = jnp.asarray(part / unit, dtype)
    else:
        fraction = part.astype(dtype) / jnp.asarray(unit, dtype)
    length = item.own(plan.length) + 2 * margin
    positions, weights = weigh(stored, jnp.asarray(whole) + margin, fraction, length, width)
    return stored, Bands(positions[0], weights.T)
