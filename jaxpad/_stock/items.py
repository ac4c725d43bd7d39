"""Ragged batches. Windows mask the filler and run the dense primitive; the others gather."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import all_of, along, arange, fill_borders, keep, pad_axes, take_per_item
from jaxpad._arrays.dtypes import accumulator, lowest
from jaxpad._arrays.items import is_within, item_lengths, item_ranges
from jaxpad._arrays.regions import origins, tap_number
from jaxpad._plan.items import ItemBins, ItemBorder, ItemPlan, ItemShift, ItemWindows, no_tap
from jaxpad._plan.regions import tap_dtype
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window
from jaxpad._stock import adjoints
from jaxpad._stock.target import Target


def item_stencil(
    dense: Callable[..., jax.Array],
    x: jax.Array,
    sizes: jax.Array,
    *,
    plans: Sequence[Any],
    transposed: bool,
    target: Target,
) -> jax.Array:
    if isinstance(plans[0], ItemBorder | ItemShift):
        run = partial(_copy, sizes=sizes, plans=plans)
        if not transposed:
            return run(x)
    else:
        run = partial(_sum, dense, sizes=sizes, plans=plans)
    wide = x.astype(accumulator(x.dtype))
    shape = result_shape(x.shape, plans, transposed=True)
    return (adjoints.transposed(run, shape, wide) if transposed else run(wide)).astype(x.dtype)


def item_max(
    dense: Callable[..., Any],
    x: jax.Array,
    sizes: jax.Array,
    *,
    plans: Sequence[ItemWindows],
    with_taps: bool,
    target: Target,
) -> list[jax.Array]:
    low, ranges = lowest(x.dtype), item_ranges(sizes, plans, x.ndim)
    x = _without_filler(x, sizes, plans, low)
    windows, delays = zip(*map(_aligned, plans, item_lengths(sizes, x.ndim)))
    for plan, delay in zip(plans, delays):
        x = _delay(x, plan, delay, low)
    y, *found = dense(x, windows, with_taps)
    exists = all_of(r.taps > 0 for r in ranges)
    if not with_taps:
        return [keep(exists, y)]

    covers, numbers, winners = [p.cover for p in plans], found[0].astype(jnp.int32), []
    for plan, cover, window, delay, own in reversed(
        list(zip(plans, covers, windows, delays, ranges))
    ):
        numbers, tap = (
            lax.div(numbers, jnp.int32(plan.size)),
            lax.rem(numbers, jnp.int32(plan.size)),
        )
        distance = tap * plan.dilation + cover.before - window.before - delay
        # Filler ties only with the lowest value. Then the first real tap wins.
        first = own.first - along(origins(cover), plan.axis, y.ndim)
        winners.append(jnp.where(y == low, first, distance) // cover.dilation)
    numbers = keep(exists, tap_number(covers, winners[::-1]), no_tap(plans))
    return [keep(exists, y), numbers.astype(tap_dtype(covers))]


def _without_filler(x: jax.Array, sizes: jax.Array, plans: Sequence[Any], fill: Any) -> jax.Array:
    if all(isinstance(plan, ItemWindows) and not plan.reads_filler for plan in plans):
        return x
    return keep(is_within(sizes, x.shape, [plan.axis for plan in plans]), x, fill)


def _copy(x: jax.Array, sizes: jax.Array, plans: Sequence[ItemBorder]) -> jax.Array:
    ranges = item_ranges(sizes, plans, x.ndim)
    if all(plan.is_constant for plan in plans):
        x = fill_borders(x, [plan.border for plan in plans], 0)
    else:
        x = _gather(x, [r.first for r in ranges], plans)
    return keep(all_of(r.taps > 0 for r in ranges), x)


def _gather(x: jax.Array, positions: Sequence[jax.Array], plans: Sequence[ItemPlan]) -> jax.Array:
    """Reads at a position per axis of `plans`, clamped to the array, and copies whole pixels."""
    first, inner = plans[0].axis % x.ndim, range(plans[-1].axis + 1, 0)
    positions = [p.clip(0, plan.length - 1).squeeze(inner) for p, plan in zip(positions, plans)]
    positions = [jnp.broadcast_to(p, x.shape[:first] + p.shape[first:]) for p in positions]
    return take_per_item(x, positions, first)


def _sum(dense: Callable[..., Any], x: jax.Array, sizes: jax.Array, plans: Sequence[Any]) -> Any:
    ranges, lengths = item_ranges(sizes, plans, x.ndim), item_lengths(sizes, x.ndim)
    x = _without_filler(x, sizes, plans, 0)
    windows = []
    for plan, length, own in zip(plans, lengths, ranges):
        if isinstance(plan, ItemWindows):
            window, delay = _aligned(plan, length)
            x = _delay(x, plan, delay, 0)
        else:
            x, window = _sum_bins(x, plan, own), Window(plan.axis, plan.count, 1)
        windows.append(window)
    if any(isinstance(plan, ItemWindows) for plan in plans):
        x = dense(x, windows)
    divisor = math.prod(r.divisor.astype(x.dtype) for r in ranges)
    return keep(all_of(r.taps > 0 for r in ranges), x / divisor)


def _sum_bins(x: jax.Array, plan: ItemBins, own: Any) -> jax.Array:
    if plan.count == 1:
        return x.sum(plan.axis, keepdims=True)
    tap = along(arange(plan.size), plan.axis, x.ndim + 1)
    first, count = (jnp.expand_dims(part, plan.axis) for part in own[:2])
    values = _gather(
        x, [lax.collapse(first + tap, x.ndim + plan.axis, x.ndim + plan.axis + 2)], [plan]
    )
    axis = x.ndim + plan.axis
    values = values.reshape(*x.shape[:axis], plan.count, plan.size, *x.shape[axis + 1 :])
    return keep(tap < count, values).sum(plan.axis)


def _aligned(plan: ItemWindows, length: jax.Array) -> tuple[Window, Any]:
    """Fixed windows, and how far each item must move along the axis for them to be its own."""
    least, most = plan.befores
    window = replace(plan.unplaced, length=plan.length + most - least, before=least)
    return window.with_count(plan.count), plan.placed(length).before - least


def _delay(x: jax.Array, plan: ItemWindows, delay: Any, fill: Any) -> jax.Array:
    least, most = plan.befores
    if most > least:
        x = pad_axes(x, fill, {plan.axis: (0, most - least)})
    for step in (2**bit for bit in range((most - least).bit_length())):
        x = jnp.where(delay & step != 0, pad_axes(x, fill, {plan.axis: (step, -step)}), x)
    return x
