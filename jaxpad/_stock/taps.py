"""Reads the taps of a region, as terms that XLA fuses into one loop."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, keep, pad_axes, take
from jaxpad._arrays.regions import bounds, origins
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import ceil_div, is_symbolic
from jaxpad._plan.regions import Regions
from jaxpad._plan.window import Window

Index: TypeAlias = Any  # An int, or inside a loop a traced one.


def combine_all(
    combine: Callable[[Any, Any], Any],
    term: Callable[..., Any],
    counts: Sequence[int],
    limit: float,
) -> Any:
    """Combines `term(*index)` over every index below `counts`: in a loop, past `limit` terms."""
    if math.prod(counts) <= limit:
        indices = itertools.product(*map(range, counts))
        return functools.reduce(combine, itertools.starmap(term, indices))

    def step(total: Any, flat: jax.Array) -> tuple[Any, None]:
        return combine(total, term(*jnp.unravel_index(flat, counts))), None

    return lax.scan(step, term(*(0 for _ in counts)), arange(math.prod(counts))[1:], unroll=4)[0]


def is_inside(regions: Regions, positions: jax.Array) -> jax.Array:
    """Whether `positions`, whose last axis runs over the regions, are real inputs of theirs."""
    if isinstance(regions, Bins):
        return positions < along(bounds(regions)[1], -1, positions.ndim)
    return (positions >= 0) & (positions < regions.length)


def padded(x: jax.Array, window: Window, fill: ArrayLike) -> jax.Array:
    """What the windows cover, from the first tap of the first to the last tap of the last."""
    after = window.span - window.before - window.length
    if window.before == 0 and after == 0:
        return x
    return pad_axes(x, fill, {window.axis: (window.before, after)})


def read_tap(x: jax.Array, regions: Sequence[Regions], taps: Sequence[Index], fill: Any) -> Any:
    """What each output sees at one tap per axis, `fill` if that is outside."""
    for r, tap in zip(regions, taps):
        if isinstance(r, Bins) or not isinstance(tap, int):
            positions = origins(r) + tap * r.dilation
            x = keep(
                along(is_inside(r, positions), r.axis, x.ndim), take(x, positions, r.axis), fill
            )
        elif is_symbolic(r.length):
            start = tap * r.dilation
            stop = start + (r.count - 1) * r.stride + 1
            x = lax.slice_in_dim(padded(x, r, fill), start, stop, r.stride, r.axis)
        else:
            # Slicing first gives each tap a pad of its own; XLA would not fuse a shared one.
            skipped = min(max(ceil_div(r.before - tap * r.dilation, r.stride), 0), r.count)
            start = r.origins(skipped) + tap * r.dilation
            inside = range(start, r.length, r.stride)[: r.count - skipped]
            limits = (inside[0], inside[-1] + 1) if inside else (0, 0)
            x = lax.slice_in_dim(x, *limits, r.stride, r.axis)
            if len(inside) < r.count:
                x = pad_axes(x, fill, {r.axis: (skipped, r.count - skipped - len(inside))})
    return x


def read_all_taps(x: jax.Array, regions: Regions, fill: ArrayLike) -> jax.Array:
    """Replaces the axis with two: the regions, and their taps."""
    positions = origins(regions)[None] + arange(regions.size)[:, None] * regions.dilation
    values, inside = take(x, positions.T, regions.axis), is_inside(regions, positions).T
    inside = inside.reshape(inside.shape + (1,) * (-regions.axis - 1))
    return keep(jnp.broadcast_to(inside, values.shape), values, fill)


def reduce_window(
    operands: Any, neutral: Any, combine: Callable[..., Any], windows: Sequence[Window]
) -> Any:
    ndim = jax.tree.leaves(operands)[0].ndim
    sizes, strides, dilations, padding = [1] * ndim, [1] * ndim, [1] * ndim, [(0, 0)] * ndim
    for w in windows:
        sizes[w.axis], strides[w.axis], dilations[w.axis] = w.size, w.stride, w.dilation
        padding[w.axis] = (w.before, w.after + w.overhang)
    return lax.reduce_window(
        operands, neutral, combine, sizes, strides, padding, window_dilation=dilations
    )
