"""The maximum of each region, and the tap where it is."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, positions_like
from jaxpad._arrays.dtypes import lowest
from jaxpad._arrays.regions import origins, tap_number
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import ceil_div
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
    larger = _larger if target.max_drops_nan else lax.max
    if is_even and all(w.is_global for w in windows):
        axes = [w.axis % x.ndim for w in windows]
        # XLA cannot reduce one array across CPU devices by `_larger`.
        if with_taps or (target.is_partitioned and target.max_drops_nan):
            return _global(x, windows)[: 1 + with_taps]
        return [jnp.expand_dims(lax.reduce(x, lowest(x.dtype), larger, axes), axes)]
    if is_even and not with_taps and target.platform != "cpu":  # It does not vectorise on a CPU.
        return [taps.reduce_window(x, lowest(x.dtype), larger, windows)]

    dtype = tap_dtype(regions)
    numbers: Any = None
    is_joint = not any(r.is_global for r in windows if r.size != 1) and _is_short(regions)
    # The last axis goes first, which keeps ties in row-major order.
    for i in [0] if is_joint else reversed(range(len(regions))):
        group = regions if is_joint else regions[i : i + 1]
        scale = math.prod(r.size for r in regions[i + len(group) :])
        search = _by_terms if _is_short(group) else _by_reduction
        if target.is_one_cpu and is_even and _is_short(group):
            x, numbers, group = _padded_once(x, numbers, group)
        x, numbers = search(x, numbers, group, scale, dtype)
    if not with_taps:
        return [x]
    if any(w.before != 0 for w in windows):  # Padding wins only a tie at the lowest value.
        first = tap_number(regions, [_first_inside(r, numbers) for r in regions])
        numbers = jnp.where(x == lowest(x.dtype), first.astype(dtype), numbers)
    # Fused into the backward pass, the search would be done again for every input.
    return list(lax.optimization_barrier((x, numbers)))


def _padded_once(x: jax.Array, numbers: Any, windows: Sequence[Any]) -> tuple[Any, Any, Any]:
    """On a CPU, a pad that both chains read would be written out for every tap."""
    for w in windows:
        x = taps.padded(x, w, lowest(x.dtype))
        numbers = numbers if numbers is None else taps.padded(numbers, w, 0)
    return x, numbers, [replace(w, length=w.span, before=0).with_count(w.count) for w in windows]


def _first_inside(r: Regions, like: jax.Array) -> Any:
    if isinstance(r, Bins):
        return 0
    return ceil_div(jnp.maximum(-r.origins(positions_like(like, r.axis)), 0), r.dilation)


def _better(a: Candidate, b: Candidate) -> Candidate:
    """The later NaN, or else the larger value, or else the earlier rank, in any order."""
    (u, i, *_), (v, j, *_) = a, b
    # `jnp.where` is a call, which the reducer of an export with symbolic shapes cannot make.
    first = lax.select(u != u, (v == v) | (i > j), (u > v) | ((u == v) & (i < j)))
    return tuple(lax.select(first, p, q) for p, q in zip(a, b))


def _larger(u: jax.Array, v: jax.Array) -> jax.Array:
    return _better((u, jnp.int32(0)), (v, jnp.int32(1)))[0]


def _is_short(regions: Sequence[Regions]) -> bool:
    size = math.prod(r.size for r in regions)
    return isinstance(size, int) and size <= _SHORT


def _by_terms(
    x: jax.Array, earlier: Any, regions: Sequence[Regions], scale: int, dtype: np.dtype
) -> Candidate:
    """The rule of `_better`, as two chains that each fuse into a loop: the value, then the tap."""
    sizes, last = [r.size for r in regions], np.iinfo(np.int32).max

    def value(*tap: int) -> jax.Array:
        return taps.read_tap(x, regions, tap, lowest(x.dtype))

    def rank(*tap: int) -> jax.Array:
        number = jnp.int32(tap_number(regions, tap) * scale)
        if earlier is not None:
            number += taps.read_tap(earlier, regions, tap, 0).astype(jnp.int32)
        own = value(*tap)
        return jnp.where(own != own, -1 - number, jnp.where(own == best, number, last))

    best = taps.combine_all(jnp.maximum, value, sizes, _SHORT)
    first = taps.combine_all(jnp.minimum, rank, sizes, _SHORT)
    return best, jnp.where(first < 0, -1 - first, first).astype(dtype)


def _by_reduction(
    x: jax.Array, earlier: Any, regions: Sequence[Regions], scale: int, dtype: np.dtype
) -> Candidate:
    (r,) = regions
    positions = positions_like(x, r.axis)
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
    tap = (best[1] - along(origins(r), r.axis, x.ndim)) // r.dilation
    return best[0], sum(best[2:], (tap * scale).astype(dtype))


def _global(x: jax.Array, windows: Sequence[Window]) -> list[jax.Array]:
    axes = [w.axis % x.ndim for w in windows]
    number = tap_number(windows, [positions_like(x, axis) for axis in axes])
    values, numbers = lax.reduce((x, number), _no_candidate(x), _better, axes)
    return [jnp.expand_dims(a, axes) for a in (values, numbers.astype(tap_dtype(windows)))]


def _no_candidate(x: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    return lowest(x.dtype), np.array(MAX_INDEX, np.int32)
