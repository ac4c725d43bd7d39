"""Pooling for ragged batches."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes
from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._arrays.items import sizes_after
from jaxpad._ops.avg_pool import read_divisor
from jaxpad._ops.borders import inner, inner_sizes, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.max_pool import masked_maxima
from jaxpad._ops.pool_arguments import Pool, adaptive_pool, check_ordered, sliding_pool
from jaxpad._ops.sizes import read_sizes
from jaxpad._plan.arguments import Ints, Padding, Shape, flag
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.items import ItemBins, ItemWindows, no_tap
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import MAX_INDEX, check_indexable
from jaxpad._plan.window import Window, read_padding
from jaxpad._primitives.items import item_max, item_stencil


@named
def max_pool(
    x: ArrayLike,
    sizes: Sizes,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.max_pool` of each item. One that is too short for the window gets size 0."""
    pool = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    check_ordered(pool.x)
    items, plans = read_sizes(sizes, pool.layout), _plan(pool, padding, ceil_mode, "nothing")
    check_indexable("window_shape", [no_tap(inner(plans)) + 1])
    y = _maxima(pool.x, items.sizes, pool.mask, layout=pool.layout, plans=plans)
    return items.spoil(y), sizes_after(items.sizes, plans)


@named
def avg_pool(
    x: ArrayLike,
    sizes: Sizes,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    divisor: float | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.avg_pool` of each item. One that is too short for the window gets size 0."""
    pool = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    counted = "padding" if flag("count_include_pad", count_include_pad) else "input"
    divisor = read_divisor(divisor)
    plans = _plan(pool, padding, ceil_mode, counted if divisor is None else "nothing")
    return _average(pool, sizes, plans, divisor)


@named
def adaptive_avg_pool(
    x: ArrayLike,
    sizes: Sizes,
    output_size: OutputSize,
    *,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.adaptive_avg_pool` of each item, with bins that follow the item's own size."""
    pool = adaptive_pool(x, output_size, mask, channels_first)
    pool.layout.require_known("a ragged batch")
    plans = tuple(
        ItemWindows(Window(r.axis, r.length, 1), "VALID", False)
        if given is None
        else ItemBins(r.axis, r.length, r.count)
        for r, given in zip(pool.regions, output_size)
    )
    if any(isinstance(plan, ItemBins) and plan.count**2 > MAX_INDEX for plan in plans):
        raise ArgumentValueError(
            f"output_size {output_size!r} is past the limit of {math.isqrt(MAX_INDEX)} ragged bins"
        )
    return _average(pool, sizes, plans, None)


def _plan(pool: Pool, padding: Padding, ceil_mode: bool, divides_by: str) -> tuple[Any, ...]:
    pool.layout.require_known("a ragged batch")
    paddings, ceil = read_padding(padding, pool.layout.rank), flag("ceil_mode", ceil_mode)
    return tuple(
        ItemWindows(replace(w, before=0, after=0, overhang=0), amount, ceil, divides_by)
        for w, amount in zip(pool.regions, paddings)
    )


def _average(
    pool: Pool, sizes: Sizes, plans: tuple[Any, ...], divisor: float | None
) -> tuple[jax.Array, jax.Array]:
    items = read_sizes(sizes, pool.layout)
    y = _means(pool.x, items.sizes, pool.mask, layout=pool.layout, plans=plans, divisor=divisor)
    return items.spoil(y), sizes_after(items.sizes, plans)


@compiled(keeps_split=False)
def _maxima(
    x: jax.Array,
    sizes: jax.Array,
    mask: jax.Array | None,
    *,
    layout: Layout,
    plans: tuple[Any, ...],
) -> jax.Array:
    search = partial(item_max, sizes=inner_sizes(sizes, plans), plans=inner(plans))
    x = surround(x, plans, sizes)
    if mask is None:
        return search(x, with_taps=False)[0]
    mask, covers = surround(mask, plans, sizes), [plan.cover for plan in inner(plans)]
    y, _, any_valid = masked_maxima(partial(search, with_taps=True), x, mask, covers)
    return keep(any_valid, y)


@compiled(keeps_split=False)
def _means(
    x: jax.Array,
    sizes: jax.Array,
    mask: jax.Array | None,
    *,
    layout: Layout,
    plans: tuple[Any, ...],
    divisor: float | None,
) -> jax.Array:
    def pooled(x: jax.Array) -> jax.Array:
        return item_stencil(surround(x, plans, sizes), inner_sizes(sizes, plans), inner(plans))

    dtype = inexact(x.dtype)
    if mask is None and divisor is None:
        return pooled(x.astype(dtype))
    x = x.astype(accumulator(dtype))
    y = pooled(x if mask is None else keep(mask, x))
    if mask is None or divisor is not None:
        return (y / (divisor or 1)).astype(dtype)
    share = pooled(mask.astype(x.dtype))
    return (y / keep(share != 0, share, 1)).astype(dtype)
