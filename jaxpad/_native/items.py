"""Ragged batches. The kernel makes each item's tables from its ranges, and never reads filler."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import arange
from jaxpad._native import library
from jaxpad._plan.items import ItemPlan, ItemWindows, no_tap
from jaxpad._plan.regions import tap_dtype
from jaxpad._plan.stencil import result_shape

_MOST_TAPS = 512
# Each call makes the tables anew, which pays only if a row of them serves this many elements.
_FEWEST_USES = 16


def item_stencil(
    x: jax.Array, sizes: jax.Array, *, plans: Sequence[ItemPlan], transposed: bool
) -> jax.Array | None:
    if not _suits(x, sizes, plans):
        return None
    result = jax.ShapeDtypeStruct(result_shape(x.shape, plans, transposed), x.dtype)
    steps = [(plan.dilation, 0) for plan in plans]
    return _call("item_stencil", x, _ranges(sizes, plans), plans, [result], steps, transposed)[0]


def item_max(
    x: jax.Array, sizes: jax.Array, *, plans: Sequence[ItemWindows], with_taps: bool
) -> list[jax.Array] | None:
    # Wide windows that overlap are faster an axis at a time, which the dense kernel does.
    overlap = math.prod(plan.size / plan.unplaced.stride for plan in plans[:-1])
    if not _suits(x, sizes, plans) or no_tap(plans) > 2**18 or overlap > 5:
        return None
    covers, ranges, steps = [plan.cover for plan in plans], [], []
    for i, (cover, (first, taps, _)) in enumerate(zip(covers, _ranges(sizes, plans))):
        scale = math.prod(later.size for later in covers[i + 1 :])
        number = (first - cover.origins(arange(cover.count))[None]) // cover.dilation
        ranges.append((first, taps, number * scale))
        steps.append((plans[i].dilation, plans[i].dilation // cover.dilation * scale))
    dtypes = [x.dtype, tap_dtype(covers)][: 1 + with_taps]
    results = [jax.ShapeDtypeStruct(result_shape(x.shape, plans), dtype) for dtype in dtypes]
    return _call("item_max", x, ranges, plans, results, steps, no_tap(plans))


def _suits(x: jax.Array, sizes: jax.Array, plans: Sequence[ItemPlan]) -> bool:
    uses = math.prod(x.shape[sizes.ndim - 1 :]) // max(x.shape[plan.axis] for plan in plans)
    is_short = all(max(plan.size, plan.count // plan.length) <= _MOST_TAPS for plan in plans)
    is_served = x.dtype.name in library.FLOATS and len(plans) <= library.RANK
    return is_served and is_short and uses >= _FEWEST_USES


def _ranges(sizes: jax.Array, plans: Sequence[ItemPlan]) -> list[Any]:
    """Each part has the shape (items, outputs)."""
    lengths = sizes.reshape(-1, len(plans), 1)
    return [
        jnp.broadcast_arrays(*plan.ranges(lengths[:, i], arange(plan.count)[None]))
        for i, plan in enumerate(plans)
    ]


def _call(
    name: str,
    x: jax.Array,
    ranges: Sequence[Any],
    plans: Sequence[ItemPlan],
    results: Sequence[jax.ShapeDtypeStruct],
    steps: list[tuple[int, int]],
    option: int,
) -> list[jax.Array]:
    missing, items = library.RANK - len(plans), len(ranges[0][0])
    whole = jnp.broadcast_to(
        jnp.array([0, 1, name == "item_stencil"], "int32"), (items, missing, 3)
    )
    words = jnp.concatenate([whole, *(jnp.stack(parts, -1) for parts in ranges)], 1)
    axes = [plan.axis for plan in plans]
    grids = [library.five_axes(shape, axes) for shape in (x.shape, *(r.shape for r in results))]
    shapes = [(items, 1, 1, *words.shape[1:]), *grids]
    return library.call(name, [words, x], results, shapes, ([(1, 0)] * missing + steps, option))
