"""Where regions lie, and how their taps are numbered."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, positions_like
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.regions import Regions


def bounds(bins: Bins) -> tuple[jax.Array, jax.Array]:
    """Starts and stops. i · length overflows int32, so it is the sum of two short host tables."""
    side = math.isqrt(bins.count) + 1
    coarse, fine = (
        jnp.asarray(np.divmod(np.arange(side, dtype=np.int64) * step, bins.count), jnp.int32)
        for step in (side * bins.length, bins.length)
    )
    whole, part = (coarse[:, :, None] + fine[:, None, :]).reshape(2, -1)
    starts, stops = whole + part // bins.count, whole + ceil_div(part, bins.count)
    return starts[: bins.count], stops[1 : bins.count + 1]


def origins(regions: Regions) -> jax.Array:
    """The position of each region's tap 0."""
    if isinstance(regions, Bins):
        return bounds(regions)[0]
    return regions.origins(arange(regions.count))


def tap_number(regions: Sequence[Any], taps: Sequence[Any]) -> Any:
    return sum(tap * math.prod(r.size for r in regions[i + 1 :]) for i, tap in enumerate(taps))


def flat_indices(numbers: jax.Array, regions: Sequence[Any]) -> jax.Array:
    """Turns taps' numbers into row-major positions, which go round on axes that wrap."""
    numbers, index, stride = numbers.astype(jnp.int32), 0, 1
    for r in reversed(regions):
        size = jnp.asarray(r.size, jnp.int32)
        numbers, tap = lax.div(numbers, size), lax.rem(numbers, size)
        if isinstance(r, Bins):
            position = along(origins(r), r.axis, tap.ndim) + tap
        else:
            position = r.origins(positions_like(tap, r.axis)) + tap * r.dilation
        index += (position % r.length if r.mode == "wrap" else position) * stride
        stride *= r.length
    return jnp.asarray(index)
