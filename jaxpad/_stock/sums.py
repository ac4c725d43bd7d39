"""Sums and means of windows and bins."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, keep, positions_like
from jaxpad._arrays.regions import bounds
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import certainly, is_symbolic
from jaxpad._plan.regions import Mean, Regions
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window
from jaxpad._stock import adjoints, taps
from jaxpad._stock.readers import depth, spread
from jaxpad._stock.target import Target

# A running float32 sum of more terms than this drifts, so longer windows are summed as a tree.
_SERIAL_TERMS = 1024
_BLOCK = 16
# Up to this many terms, one pass over all axes beats one pass per axis.
_JOINT_TERMS = 9


def apply(x: jax.Array, stencils: Sequence[Regions | Mean], target: Target) -> jax.Array:
    return _divide(_sum(x, _regions(stencils), target), stencils)


def apply_transposed(y: jax.Array, stencils: Sequence[Regions | Mean], target: Target) -> jax.Array:
    y, regions = _divide(y, stencils), _regions(stencils)
    if _suits_reduce_window(regions, target):
        shape = result_shape(y.shape, regions, transposed=True)
        return adjoints.transposed(lambda x: _sum(x, regions, target), shape, y)
    for r in filter(_has_few_long_bins, regions):
        y = _spread_bins(y, r)
    if not (regions := [r for r in regions if not _has_few_long_bins(r)]):
        return y
    for group in [regions] if depth(regions) <= _JOINT_TERMS else [[r] for r in regions]:
        y = spread(y, group, target.unrolled)
    return y


def _has_few_long_bins(r: Regions) -> bool:
    """Then a slice for each bin is cheaper than an index for each input."""
    return isinstance(r, Bins) and r.count <= _BLOCK and r.size > _SERIAL_TERMS


def _spans(r: Regions) -> list[tuple[int, int]]:
    return [r.reach(i, i) for i in range(r.count)]


def _spread_bins(y: jax.Array, r: Regions) -> jax.Array:
    position = along(arange(r.length), r.axis, y.ndim)
    values = jnp.split(y, r.count, r.axis)
    terms = (keep((position >= a) & (position <= b), v) for (a, b), v in zip(_spans(r), values))
    return functools.reduce(jnp.add, terms)


def _regions(stencils: Sequence[Regions | Mean]) -> list[Regions]:
    return [s.regions if isinstance(s, Mean) else s for s in stencils]


def _suits_reduce_window(regions: Sequence[Regions], target: Target) -> bool:
    """On a CPU, `reduce_window` does not vectorise."""
    short = all(isinstance(r, Window) and r.size <= _SERIAL_TERMS for r in regions)
    return short and target.platform != "cpu"


def _sum(x: jax.Array, regions: Sequence[Regions], target: Target) -> jax.Array:
    if _suits_reduce_window(regions, target):
        return taps.reduce_window(x, np.zeros((), x.dtype), lax.add, regions)  # type: ignore[arg-type]
    first, *others = regions
    if math.prod(sizes := [r.size for r in regions]) <= (_JOINT_TERMS if others else _BLOCK):
        return taps.combine_all(jnp.add, lambda *t: taps.read_tap(x, regions, t, 0), sizes, _BLOCK)
    if others:
        return _sum(_sum(x, [first], target), others, target)
    if _has_few_long_bins(first):
        parts = (
            lax.slice_in_dim(x, start, last + 1, axis=first.axis) for start, last in _spans(first)
        )
        return jnp.stack([part.sum(first.axis) for part in parts], first.axis)
    if isinstance(first, Bins):
        return taps.read_all_taps(x, first, 0).sum(first.axis)
    blocks, windows, rest = first.in_blocks(_BLOCK)
    total = _sum(_sum(x, [blocks], target), [windows], target)
    return total + _sum(x, [rest], target) if rest else total


def _divide(y: jax.Array, stencils: Sequence[Regions | Mean]) -> jax.Array:
    means = [s for s in stencils if isinstance(s, Mean)]
    # On a GPU, computing a short table would take a kernel of its own.
    is_short = certainly(lambda: math.prod(m.count for m in means) <= 2**16)
    is_known = is_short and not is_symbolic(*(m.length for m in means))
    counts = [_divisors(mean, y, is_known).astype(y.dtype) for mean in means]
    return y / math.prod(counts) if counts else y


def _divisors(mean: Mean, y: jax.Array, is_known: bool) -> jax.Array | np.ndarray:
    r = mean.regions
    if isinstance(r, Window) and r.overhang == 0 and (mean.count_pad or r.before == r.after == 0):
        return np.array(r.size) if is_known else jnp.array(r.size)
    if is_known:
        return along(r.taps_inside(np.arange(r.count), mean.count_pad), r.axis, y.ndim)
    if isinstance(r, Bins):
        starts, stops = bounds(r)
        return along(stops - starts, r.axis, y.ndim)
    return r.taps_inside(positions_like(y, r.axis), mean.count_pad)
