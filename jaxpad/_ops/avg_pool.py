"""Average pooling."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import by_platform, compiled
from jaxpad._engine.dtypes import accumulator, inexact
from jaxpad._engine.indexing import along, arange
from jaxpad._geometry.arguments import Ints, Padding, Shape, flag, real
from jaxpad._geometry.bins import Bins, Cells
from jaxpad._geometry.errors import ArgumentValueError, named
from jaxpad._geometry.layout import Layout
from jaxpad._ops.pool_arguments import Pool, sliding_pool
from jaxpad._portable import pool as portable
from jaxpad._tuned import pool as tuned


@named
def avg_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    count_include_pad: bool = True,
    divisor: float | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The mean of each window. Integers give floats, and half precision is summed in float32.

    >>> x = jnp.array([[3.0], [6.0], [9.0]])
    >>> jaxpad.avg_pool(x, (3,), 1, "SAME", count_include_pad=False)[:, 0]
    Array([4.5, 6. , 7.5], dtype=float32)

    The arguments are those of `max_pool`, and:

    Args:
        count_include_pad: Whether padding counts in the divisor. The overhang of ceil mode never
            does, and with a `mask` only the valid inputs count.
        divisor: A number to divide every sum by instead. 1 gives sum pooling.
    """
    if divisor is not None:
        divisor = real("divisor", divisor)
        if divisor == 0 or not math.isfinite(divisor):
            raise ArgumentValueError(f"divisor must be finite and not zero, got {divisor:g}")
    pool = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    return means(pool, flag("count_include_pad", count_include_pad), divisor)


def means(pool: Pool, count_pad: bool = False, divisor: float | None = None) -> jax.Array:
    return _means(
        pool.x,
        pool.mask,
        layout=pool.layout,
        cells=pool.cells,
        count_pad=count_pad,
        divisor=divisor,
    )


@compiled
def _means(
    x: jax.Array,
    mask: jax.Array | None,
    *,
    layout: Layout,
    cells: tuple[Cells, ...],
    count_pad: bool,
    divisor: float | None,
) -> jax.Array:
    dtype = inexact(x.dtype)
    x = x.astype(accumulator(dtype))
    total = window_sum(x if mask is None else jnp.where(mask, x, 0), cells)
    if divisor is not None:
        return (total / divisor).astype(dtype)
    if mask is not None:
        count = jnp.maximum(window_sum(mask.astype(jnp.finfo(x.dtype).dtype), cells), 1)
        return (total / count.astype(x.dtype)).astype(dtype)
    counts = (along(_tap_count(c, count_pad), c.axis, x.ndim).astype(x.dtype) for c in cells)
    return (total / math.prod(counts)).astype(dtype)


def window_sum(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    return by_platform(tuned.window_sum, portable.window_sum, x, cells=cells)


def _tap_count(cells: Cells, count_pad: bool) -> jax.Array:
    """How many taps of each cell count in the divisor."""
    if isinstance(cells, Bins):
        starts, stops = map(jnp.asarray, cells.bounds())
        return stops - starts
    low, high = (
        (0, cells.padded_length) if count_pad else (cells.before, cells.before + cells.length)
    )
    if low == 0 and cells.span <= high:
        return jnp.array([cells.size])
    starts = arange(cells.count) * cells.stride

    def taps_below(bound: int) -> jax.Array:
        return jnp.clip(-((starts - bound) // cells.dilation), 0, cells.size)

    return taps_below(high) - taps_below(low)
