"""The maximum of each region, and the tap where it is."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import all_of, along
from jaxpad._arrays.dtypes import lowest
from jaxpad._plan.bins import Bins
from jaxpad._plan.limits import MAX_INDEX
from jaxpad._plan.regions import Regions, tap_dtype
from jaxpad._plan.window import Window
from jaxpad._stock import taps
from jaxpad._stock.target import Target

_SHORT = 32
Candidate = tuple[jax.Array, ...]  # A value, its rank in row-major order, and what goes with it.


def window_max(
    x: jax.Array, *, regions: tuple[Regions, ...], with_taps: bool, target: Target
) -> list[jax.Array]:
    windows = [r for r in regions if isinstance(r, Window)]
    is_even = len(windows) == len(regions)
    if is_even and all(w.is_global for w in windows):
        return _global(x, windows)[: 1 + with_taps]
    if is_even and not with_taps and target.platform != "cpu":  # It does not vectorise on a CPU.
        return [taps.reduce_window(x, lowest(x.dtype), _larger, windows)]

    dtype = tap_dtype(regions)
    numbers: Any = None
    is_joint = not any(r.is_global for r in windows if r.size != 1) and _is_short(regions)
    # The last axis goes first, which keeps ties in row-major order.
    for i in [0] if is_joint else reversed(range(len(regions))):
        group = regions if is_joint else regions[i : i + 1]
        scale = math.prod(r.size for r in regions[i + len(group) :])
        search = _by_terms if _is_short(group) else _by_reduction
        x, numbers = search(x, numbers, group, scale, dtype)
    # Fused into the backward pass, the search would be done again for every input.
    return list(lax.optimization_barrier((x, numbers))) if with_taps else [x]


def _better(a: Candidate, b: Candidate) -> Candidate:
    """The later NaN, or else the larger value, or else the earlier rank, in any order."""
    (u, i, *_), (v, j, *_) = a, b
    first = jnp.where(u != u, (v == v) | (i > j), (u > v) | ((u == v) & (i < j)))
    return tuple(jnp.where(first, p, q) for p, q in zip(a, b))


def _larger(u: jax.Array, v: jax.Array) -> jax.Array:
    """With `lax.max` as its reducer, `reduce_window` can drop NaN from a large array."""
    return _better((u, jnp.int32(0)), (v, jnp.int32(1)))[0]


def _is_short(regions: Sequence[Regions]) -> bool:
    size = math.prod(r.size for r in regions)
    return isinstance(size, int) and size <= _SHORT


def _by_terms(
    x: jax.Array, earlier: Any, regions: Sequence[Regions], scale: int, dtype: np.dtype
) -> Candidate:
    last = np.array(np.iinfo(dtype).max, dtype)  # Padding has this rank, so it loses ties too.

    def candidate(*tap: int) -> Candidate:
        inside = all_of(
            along(taps.is_inside(r, taps.origins(r) + t * r.dilation), r.axis, x.ndim)
            for r, t in zip(regions, tap)
        )
        value = taps.read_tap(x, regions, tap, lowest(x.dtype))
        number = jnp.full_like(value, taps.tap_number(regions, tap) * scale, dtype)
        if earlier is not None:
            number += taps.read_tap(earlier, regions, tap, 0)
        return value, jnp.where(inside, number, last)

    return taps.combine_all(_better, candidate, [r.size for r in regions], _SHORT)


def _by_reduction(
    x: jax.Array, earlier: Any, regions: Sequence[Regions], scale: int, dtype: np.dtype
) -> Candidate:
    (r,) = regions
    positions = jnp.zeros_like(x, jnp.int32) + lax.broadcasted_iota(
        "int32", x.shape, r.axis % x.ndim
    )
    operands = (x, positions, *([] if earlier is None else [earlier]))
    neutral = (*_no_candidate(x), np.zeros((), dtype))[: len(operands)]
    if isinstance(r, Bins):
        unfolded = tuple(taps.read_all_taps(a, r, fill) for a, fill in zip(operands, neutral))
        best = lax.reduce(unfolded, neutral, _better, (x.ndim + r.axis + 1,))
    elif r.is_global:
        best = lax.reduce(operands, neutral, _better, (r.axis % x.ndim,))
        best = [jnp.expand_dims(a, r.axis) for a in best]
    else:
        best = taps.reduce_window(operands, neutral, _better, [r])
    tap = (best[1] - along(taps.origins(r), r.axis, x.ndim)) // r.dilation
    return best[0], sum(best[2:], (tap * scale).astype(dtype))


def _global(x: jax.Array, windows: Sequence[Window]) -> list[jax.Array]:
    axes = [w.axis % x.ndim for w in windows]
    number = taps.tap_number(windows, [lax.broadcasted_iota("int32", x.shape, a) for a in axes])
    operands = x, jnp.zeros_like(x, jnp.int32) + number
    values, numbers = lax.reduce(operands, _no_candidate(x), _better, axes)
    return [jnp.expand_dims(a, axes) for a in (values, numbers.astype(tap_dtype(windows)))]


def _no_candidate(x: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    return lowest(x.dtype), np.array(MAX_INDEX, np.int32)
