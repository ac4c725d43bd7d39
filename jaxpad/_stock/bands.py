"""Bands of weights, applied as a gather for each tap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import arange, keep, take_per_item
from jaxpad._arrays.bands import Bands
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import result_shape

_UNROLLED = 8


def item_bands(
    x: jax.Array, *tables: jax.Array, plans: Sequence[Resampling], transposed: bool, **_: Any
) -> jax.Array:
    def run(x: jax.Array) -> jax.Array:
        for first, weights, plan in zip(tables[::2], tables[1::2], plans):
            x = _along(x, Bands(first, weights), plan.axis % x.ndim)
        return x

    if not transposed:
        return run(x).astype(inexact(x.dtype))
    wide = x.astype(accumulator(x.dtype))
    blank = jnp.zeros_like(wide, shape=result_shape(x.shape, plans, transposed=True))
    return jax.vjp(run, blank)[1](wide)[0].astype(x.dtype)


def _along(x: jax.Array, bands: Bands, axis: int) -> jax.Array:
    dtype, (*batch, count) = accumulator(inexact(x.dtype)), bands.first.shape
    placed = (*batch, *[1] * (axis - len(batch)), count)

    def one_tap(tap: Any) -> jax.Array:
        positions = jnp.clip(bands.first + tap, 0, x.shape[axis] - 1).reshape(placed)
        values = take_per_item(x, [jnp.broadcast_to(positions, (*x.shape[:axis], count))], axis)
        weights = lax.dynamic_index_in_dim(bands.weights, tap, len(batch) + 1).reshape(
            *placed, *[1] * (x.ndim - axis - 1)
        )
        return keep(weights != 0, values.astype(dtype)) * weights.astype(dtype)

    if (size := bands.weights.shape[-1]) <= _UNROLLED:
        return functools.reduce(jnp.add, map(one_tap, range(size)))
    return lax.scan(lambda total, tap: (total + one_tap(tap), None), one_tap(0), arange(size)[1:])[
        0
    ]
