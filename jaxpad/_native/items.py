"""Ragged batches. The kernels are given each item's ranges, and never read filler."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import arange
from jaxpad._native import seam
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
    is_sequence = _is_sequence(x, plans)
    ranges = [plan.ranges(*_outputs(sizes, plans, i, is_sequence)) for i, plan in enumerate(plans)]
    steps = [{"position": plan.dilation, "number": 0} for plan in plans]
    result = jax.ShapeDtypeStruct(result_shape(x.shape, plans, transposed), x.dtype)
    name = "sequence_stencil" if is_sequence else "item_stencil"
    return _call(name, x, sizes, plans, ranges, steps, 1, {"y": result}, transposed=transposed)[0]


def item_max(
    x: jax.Array, sizes: jax.Array, *, plans: Sequence[ItemWindows], with_taps: bool
) -> list[jax.Array] | None:
    # Wide windows that overlap are faster an axis at a time, which the dense kernel does.
    overlap = math.prod(plan.size / plan.unplaced.stride for plan in plans[:-1])
    if not _suits(x, sizes, plans) or no_tap(plans) > 2**18 or overlap > 5:
        return None
    is_sequence, ranges, steps = _is_sequence(x, plans), [], []
    for i, plan in enumerate(plans):
        length, outputs = _outputs(sizes, plans, i, is_sequence)
        first, taps, _ = plan.ranges(length, outputs)
        scale, cover = no_tap(plans[i + 1 :]), plan.cover
        ranges.append((first, taps, (first - cover.origins(outputs)) // cover.dilation * scale))
        steps.append({"position": plan.dilation, "number": plan.dilation // cover.dilation * scale})
    shape = result_shape(x.shape, plans)
    results = {"y": jax.ShapeDtypeStruct(shape, x.dtype)}
    if with_taps:
        results["numbers"] = jax.ShapeDtypeStruct(shape, tap_dtype([plan.cover for plan in plans]))
    name = "sequence_max" if is_sequence else "item_max"
    return _call(name, x, sizes, plans, ranges, steps, 0, results, no_tap=no_tap(plans))


def _suits(x: jax.Array, sizes: jax.Array, plans: Sequence[ItemPlan]) -> bool:
    if x.dtype.name not in seam.FLOATS or len(plans) > seam.RANK:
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


def _outputs(
    sizes: jax.Array, plans: Sequence[Any], axis: int, is_sequence: bool
) -> tuple[jax.Array, jax.Array]:
    """Each item's length, and the outputs to list: of a sequence, only those at its two ends."""
    plan, length = plans[axis], sizes.reshape(-1, len(plans), 1)[:, axis]
    if not is_sequence:
        return length, arange(plan.count)[None]
    first = arange(plan.irregular)[None]
    last = first + plan.count_for(length) - plan.irregular
    return length, jnp.concatenate(jnp.broadcast_arrays(first, last), 1)


def _call(
    name: str,
    x: jax.Array,
    sizes: jax.Array,
    plans: Sequence[Any],
    ranges: Sequence[Any],
    steps: Sequence[dict[str, int]],
    neutral: int,
    results: Mapping[str, jax.ShapeDtypeStruct],
    **fields: Any,
) -> list[jax.Array]:
    """`neutral` is the value in the range of an axis that `x` lacks."""
    items, axes = sizes.size // len(plans), [plan.axis for plan in plans]
    if _is_sequence(x, plans):
        leading = jnp.broadcast_to(plans[0].count_for(sizes.reshape(items, 1, 1)), (items, 1, 3))
        fields |= {"steps": steps[0], "stride": plans[0].stride}
    else:
        leading = jnp.broadcast_to(
            jnp.array([0, 1, neutral], "int32"), (items, seam.RANK - len(plans), 3)
        )
        fields |= {"steps": seam.per_axis(steps, {"position": 1, "number": 0})}
    words = jnp.concatenate(
        [leading, *(jnp.stack(jnp.broadcast_arrays(*r), -1) for r in ranges)], 1
    )
    arguments = {
        "ranges": seam.Buffer(words, (items, 1, 1, *words.shape[1:])),
        "x": seam.grid(x, axes),
    }
    return seam.call(
        name, arguments, {key: seam.grid(r, axes) for key, r in results.items()}, **fields
    )
