"""Resampling a long axis whose weights do not repeat: they are computed a frame at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import keep, merge_axes, pad_axes
from jaxpad._arrays.bands import sum_taps, weigh
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.resampling import Resampling

_TAPS_IN_A_FRAME = 2**15


def apply(x: jax.Array, plan: Resampling, transposed: bool) -> jax.Array:
    x, dtype = jnp.moveaxis(x, plan.axis, 0), jnp.finfo(x.dtype).dtype
    size = min(max(_TAPS_IN_A_FRAME // plan.size, 1), plan.count)
    frames, span = (
        ceil_div(plan.count, size),
        min(math.ceil(size * plan.step) + plan.size + 1, plan.length),
    )
    # o · step overflows int32, so a position is the sum of a frame's and one within the frame.
    corners = _split([plan.start + i * size * plan.step for i in range(frames)], dtype)
    offsets = _split([i * plan.step for i in range(size)], dtype)

    def taps(corner: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Where the frame's inputs start, its taps from there on, and their weights."""
        whole, fraction = map(jnp.add, corner, offsets)
        whole, fraction = whole + fraction.astype(jnp.int32), fraction % 1
        positions, weights = weigh(
            plan, whole, fraction, plan.length, jnp.asarray(float(plan.width), dtype)
        )
        start = jnp.clip(positions[0, 0], 0, plan.length - span)
        return (
            start,
            (positions - start).clip(0, span - 1),
            jnp.expand_dims(weights, range(2, x.ndim + 1)).astype(x.dtype),
        )

    def collect(corner: Any) -> jax.Array:
        start, positions, weights = taps(corner)
        inputs = lax.dynamic_slice_in_dim(x, start, span)
        return sum_taps(
            keep(weights != 0, inputs.at[positions].get(mode="promise_in_bounds")) * weights
        )

    def spread(total: jax.Array, frame: Any) -> tuple[jax.Array, None]:
        start, positions, weights = taps(frame[0])
        terms = keep(weights != 0, frame[1][None] * weights)
        inputs = (
            lax.dynamic_slice_in_dim(total, start, span)
            .at[positions]
            .add(terms, mode="promise_in_bounds")
        )
        return lax.dynamic_update_slice_in_dim(total, inputs, start, 0), None

    if transposed:
        outputs = pad_axes(x, 0, {-x.ndim: (0, frames * size - plan.count)}).reshape(
            frames, size, *x.shape[1:]
        )
        y = lax.scan(
            spread, jnp.zeros_like(x, shape=(plan.length, *x.shape[1:])), (corners, outputs)
        )[0]
    else:
        y = merge_axes(lax.map(collect, corners), [0, 1])[: plan.count]
    return jnp.moveaxis(y, 0, plan.axis)


def _split(positions: list[Any], dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    whole, fractions = zip(*(divmod(position, 1) for position in positions))
    return np.array(whole, np.int32), np.array(fractions, float).astype(dtype)
