"""Tiles as they were cut when streams saved format 2. Such a state holds the past of each tile.

Each ran the whole function. All had one shape, and the outer ones slid inward.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.derivatives import Arrays
from jaxpad.streaming._steps.base import TimeAxis
from jaxpad.tiling._reach import local_timeline, reach_of


class _Cut(NamedTuple):
    dim: int
    advance: int
    before: int
    length: int
    results: list[TimeAxis]


def with_halos(f: Callable[[Any], Arrays], x: jax.Array, tile: Mapping[int, int]) -> Arrays:
    """It is an `ArgumentValueError` if `f` is not local."""
    cuts = [cut for dim, advance in tile.items() if (cut := _cut(f, x, dim, advance))]
    if not cuts:
        return f(x)
    types = jax.eval_shape(f, x)
    counts = [
        max(ceil_div(t.shape[a.dim], int(cut.advance * a.rate)) for t, a in zip(types, cut.results))
        for cut in cuts
    ]
    shape = with_lengths(x.shape, [(cut.dim, cut.length) for cut in cuts])
    numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), tuple(c.dim for c in cuts))

    def step(targets: Arrays, number: jax.Array) -> tuple[Arrays, None]:
        indices, filled = jnp.unravel_index(number, counts), []
        starts = [
            jnp.clip(index * cut.advance - cut.before, 0, x.shape[cut.dim] - cut.length)
            for cut, index in zip(cuts, indices)
        ]
        results = f(lax.gather(x, jnp.stack(starts), numbers, shape, mode="promise_in_bounds"))
        for leaf, (target, y) in enumerate(zip(targets, results)):
            corner = [jnp.zeros_like(number)] * y.ndim
            for cut, index, start in zip(cuts, indices, starts):
                dim, rate = cut.results[leaf].dim, cut.results[leaf].rate
                size = int(cut.advance * rate)
                corner[dim] = jnp.minimum(index * size, target.shape[dim] - size)
                offset = corner[dim] - start * rate.numerator // rate.denominator
                y = lax.dynamic_slice_in_dim(y, offset, size, dim, allow_negative_indices=False)
            filled.append(lax.dynamic_update_slice(target, y, corner, allow_negative_indices=False))
        return filled, None

    blank: Arrays = [jnp.zeros(t.shape, t.dtype) for t in types]
    return lax.scan(step, blank, jnp.arange(math.prod(counts), dtype="int32"))[0]


def _cut(f: Callable[[Any], Arrays], x: jax.Array, dim: int, advance: int) -> _Cut | None:
    total = x.shape[dim]
    if advance >= total:
        return None
    timeline = local_timeline(f, jax.ShapeDtypeStruct(x.shape, x.dtype), dim)
    reach = reach_of(timeline)
    advance += -advance % reach.multiple
    before = reach.before + -reach.before % reach.multiple
    length = before + advance + reach.after + (total - reach.after) % reach.multiple
    results = [result.axes[0] for result in timeline.results]
    return _Cut(dim, advance, before, length, results) if length < total else None
