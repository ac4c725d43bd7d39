"""Ragged batches. The kernels are given each item's ranges, and never read filler."""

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
# Each call plans anew, which pays only if the plan for an output serves this many elements.
_FEWEST_USES = 16


def item_stencil(
    x: jax.Array, sizes: jax.Array, *, plans: Sequence[ItemPlan], transposed: bool
) -> jax.Array | None:
    if not _suits(x, sizes, plans):
        return None
    result = jax.ShapeDtypeStruct(result_shape(x.shape, plans, transposed), x.dtype)
    return _call("stencil", x, sizes, plans, [result], transposed)[0]


def item_max(
    x: jax.Array, sizes: jax.Array, *, plans: Sequence[ItemWindows], with_taps: bool
) -> list[jax.Array] | None:
    # Wide windows that overlap are faster an axis at a time, which the dense kernel does.
    overlap = math.prod(plan.size / plan.unplaced.stride for plan in plans[:-1])
    if not _suits(x, sizes, plans) or no_tap(plans) > 2**18 or overlap > 5:
        return None
    dtypes = [x.dtype, tap_dtype([plan.cover for plan in plans])][: 1 + with_taps]
    results = [jax.ShapeDtypeStruct(result_shape(x.shape, plans), dtype) for dtype in dtypes]
    return _call("max", x, sizes, plans, results, no_tap(plans))


def _suits(x: jax.Array, sizes: jax.Array, plans: Sequence[ItemPlan]) -> bool:
    if x.dtype.name not in library.FLOATS or len(plans) > library.RANK:
        return False
    uses = math.prod(x.shape[sizes.ndim - 1 :]) // max(x.shape[plan.axis] for plan in plans)
    is_short = all(max(plan.size, plan.count // plan.length) <= _MOST_TAPS for plan in plans)
    return _is_sequence(x, plans) or (is_short and uses >= _FEWEST_USES)


def _is_sequence(x: jax.Array, plans: Sequence[ItemPlan]) -> bool:
    plan, *others = plans
    has_channels = plan.axis == -2 and x.shape[-1] >= _FEWEST_USES
    is_short = (
        plan.size <= 64 * _MOST_TAPS
        and max(plan.irregular, plan.count // plan.length) <= 2 * _MOST_TAPS
    )
    return not others and has_channels and is_short


def _call(
    kind: str,
    x: jax.Array,
    sizes: jax.Array,
    plans: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    option: int,
) -> list[jax.Array]:
    lengths, is_sequence = sizes.reshape(-1, len(plans), 1), _is_sequence(x, plans)
    ranges, steps = [], []
    for i, plan in enumerate(plans):
        length, outputs = lengths[:, i], arange(plan.irregular if is_sequence else plan.count)[None]
        if is_sequence:
            last = outputs + plan.count_for(length) - plan.irregular
            outputs = jnp.concatenate(jnp.broadcast_arrays(outputs, last), 1)
        first, taps, value = plan.ranges(length, outputs)
        steps.append((plan.dilation, 0))
        if kind == "max":
            scale, cover = no_tap(plans[i + 1 :]), plan.cover
            value = (first - cover.origins(outputs)) // cover.dilation * scale
            steps[-1] = plan.dilation, plan.dilation // cover.dilation * scale
        ranges.append(jnp.stack(jnp.broadcast_arrays(first, taps, value), -1))

    items, missing = len(lengths), library.RANK - len(plans)
    if is_sequence:
        leading = jnp.broadcast_to(plans[0].count_for(lengths), (items, 1, 3))
        name, spacing = f"sequence_{kind}", (*steps, plans[0].stride)
    else:
        leading = jnp.broadcast_to(
            jnp.array([0, 1, kind == "stencil"], "int32"), (items, missing, 3)
        )
        name, spacing = f"item_{kind}", (*[(1, 0)] * missing, *steps)
    words, axes = jnp.concatenate([leading, *ranges], 1), [plan.axis for plan in plans]
    grids = [library.five_axes(shape, axes) for shape in (x.shape, *(r.shape for r in results))]
    return library.call(
        name, [words, x], results, [(items, 1, 1, *words.shape[1:]), *grids], (spacing, option)
    )
