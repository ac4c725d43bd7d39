"""Reading at, and adding onto, one numbered tap of each region."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import keep, merge_axes, positions_like
from jaxpad._arrays.dtypes import accumulator
from jaxpad._arrays.regions import flat_indices, tap_number
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import certainly
from jaxpad._plan.regions import Anywhere
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window
from jaxpad._stock import taps
from jaxpad._stock.readers import depth, spread
from jaxpad._stock.target import Target


def pick(x: jax.Array, numbers: jax.Array, *, regions: Sequence[Any], target: Target) -> jax.Array:
    sizes = [r.size for r in regions]
    are_windows = all(isinstance(r, Window) for r in regions)
    if are_windows and certainly(lambda: math.prod(sizes) <= target.unrolled):
        picked = jnp.zeros_like(numbers, x.dtype)
        for number, tap in enumerate(itertools.product(*map(range, sizes))):
            picked = jnp.where(numbers == number, taps.read_tap(x, regions, tap, 0), picked)
        return picked
    axes = [r.axis for r in regions]
    flat, block = _flat(numbers, regions), merge_axes(x, axes)
    values = jnp.take_along_axis(block, flat, axes[-1], mode="fill", fill_value=0)
    return values.reshape(numbers.shape)


def place(y: jax.Array, numbers: jax.Array, *, regions: Sequence[Any], target: Target) -> jax.Array:
    wide = y.astype(accumulator(y.dtype))
    if not _suits_scatter(regions, target):
        return spread(wide, regions, target.unrolled, numbers).astype(y.dtype)
    scatter = lax.scatter_max if y.dtype == jnp.bool_ else lax.scatter_add
    return _scatter(scatter, wide, numbers, regions).astype(y.dtype)


def _suits_scatter(regions: Sequence[Any], target: Target) -> bool:
    if isinstance(regions[0], Anywhere) or target.platform == "tpu":
        return isinstance(regions[0], Anywhere)
    # Long bins have few outputs to scatter, and many inputs to find the bins of.
    has_long_bins = any(isinstance(r, Bins) and r.size > 64 for r in regions)
    # A CPU would search for the winners again in each layer.
    most_layers = 1 if target.is_one_cpu else target.unrolled
    return depth(regions) > most_layers or (has_long_bins and not target.is_partitioned)


def last_writers(numbers: jax.Array, *, regions: Sequence[Anywhere], target: Target) -> jax.Array:
    iotas = [positions_like(numbers, r.axis) for r in regions]
    counted = [Anywhere(r.axis, r.count, r.count) for r in regions]
    order = 1 + tap_number(counted, iotas)
    latest = _scatter(lax.scatter_max, order, numbers, regions)
    return keep(pick(latest, numbers, regions=regions, target=target) == order, numbers, -1)


def _flat(numbers: jax.Array, regions: Sequence[Any]) -> jax.Array:
    """Flat indices along one merged axis. A negative one moves past the end, and is dropped."""
    lengths = [r.length for r in regions]
    if not isinstance(regions[0], Anywhere):
        is_tap = numbers.astype(jnp.int32) < math.prod(r.size for r in regions)
        numbers = keep(is_tap, flat_indices(numbers, regions), -1)
    return merge_axes(keep(numbers >= 0, numbers, math.prod(lengths)), [r.axis for r in regions])


def _scatter(scatter: Any, y: jax.Array, numbers: jax.Array, regions: Sequence[Any]) -> jax.Array:
    axes, shape = [r.axis for r in regions], result_shape(y.shape, regions, transposed=True)
    updates, initial = merge_axes(y, axes), merge_axes(jnp.zeros_like(y, shape=shape), axes)
    axis = axes[-1] % updates.ndim
    batch = tuple(other for other in range(updates.ndim) if other != axis)
    dimensions = lax.ScatterDimensionNumbers((), (axis,), (axis,), batch, batch)
    flat = _flat(numbers, regions)[..., None]
    return scatter(initial, flat, updates, dimensions, mode="drop").reshape(shape)
