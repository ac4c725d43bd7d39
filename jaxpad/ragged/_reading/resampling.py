"""The rule for a resize, whose samples lie where the item's own size puts them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.axes import arange, take
from jaxpad._arrays.bands import Bands, sample_positions, weigh
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._plan.border import Border
from jaxpad._plan.resampling import ItemResampling, Resampling, place_samples
from jaxpad._primitives.bands import item_bands
from jaxpad._program.graph import Fault
from jaxpad.ragged._reading.formulas import evaluate
from jaxpad.ragged._reading.item import Item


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
    trials = item.formulas.trials(plan.length, plan.count)
    steps = evaluate(plan.length, trials) / np.maximum(evaluate(plan.count, trials), 1)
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
    trials = item.formulas.trials(plan.length)
    lengths, counts = (np.asarray(evaluate(n, trials)) for n in (plan.length, plan.count))
    if (np.floor(lengths * plan.scale) != counts).any():
        raise Fault(
            f"has the scale {plan.scale}, whose product with some sizes rounds down in floats",
            way_out="give the size, as a formula in ints",
        )
    is_exact = (counts * plan.step.numerator == lengths * plan.step.denominator).all()
    if plan.coordinates == "half_pixel_symmetric" and not is_exact:
        raise Fault("centres its samples by a remainder", way_out="give the size")
    return not is_exact


def _positions(item: Item, plan: ItemResampling) -> tuple[Any, Any, Any]:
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
    if item.formulas.extremes(plan.count)[0] <= 1 and unit > np.iinfo(np.int32).max:
        raise Fault("has too fine a scale", way_out="give the size")
    is_several = item.own(plan.count) > 1
    return jnp.where(is_several, whole, 0), jnp.where(is_several, part, 0), unit


def _step(item: Item, plan: ItemResampling, dtype: Any) -> jax.Array:
    if _has_its_own_step(item, plan):
        return jnp.asarray(float(plan.step), dtype)
    length, count = (jnp.asarray(item.own(n)).astype(dtype) for n in (plan.length, plan.count))
    return length / count


def _nearest(item: Item, plan: ItemResampling) -> jax.Array:
    if plan.in_float32:
        centres = arange(item.stored(plan.count)).astype(np.float32)
        centres += 0.5 if plan.coordinates == "half_pixel" else 0
        return jnp.floor(centres * _step(item, plan, np.float32)).astype(np.int32)
    whole, part, unit = _positions(item, plan)
    return jnp.asarray(whole + plan.rounds_up(part, unit).astype(np.int32))


def _bands(item: Item, plan: ItemResampling, dtype: Any) -> tuple[Resampling, Bands]:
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
