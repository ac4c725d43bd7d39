"""Average pooling."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._ops.borders import inner, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import Pool, sliding_pool
from jaxpad._plan.arguments import Ints, Padding, Shape, flag, real
from jaxpad._plan.errors import ArgumentValueError, also_called, arg, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.regions import Mean, Regions, global_axes
from jaxpad._primitives.stencil import stencil


@named
@also_called(inputs="x")
def avg_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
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
    pool = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    return means(pool, flag("count_include_pad", count_include_pad), read_divisor(divisor))


def read_divisor(divisor: float | None) -> float | None:
    if divisor is not None:
        divisor = real("divisor", divisor)
        if divisor == 0 or not math.isfinite(divisor):
            raise ArgumentValueError(
                f"{arg('divisor')} must be finite and not zero, got {divisor:g}"
            )
    return divisor


def means(pool: Pool, count_pad: bool = False, divisor: float | None = None) -> jax.Array:
    x, mask, layout, regions = pool
    return _means(x, mask, layout=layout, regions=regions, count_pad=count_pad, divisor=divisor)


@compiled()
def _means(
    x: jax.Array,
    mask: jax.Array | None,
    *,
    layout: Layout,
    regions: tuple[Regions, ...],
    count_pad: bool,
    divisor: float | None,
) -> jax.Array:
    dtype, inside = inexact(x.dtype), inner(regions)
    if mask is None and divisor is None and not global_axes(inside):
        return stencil(surround(x.astype(dtype), regions), [Mean(r, count_pad) for r in inside])

    x = x.astype(accumulator(dtype))
    total = sums(surround(x if mask is None else keep(mask, x), regions), inside)
    if divisor is not None:
        return (total / divisor).astype(dtype)
    if mask is None:
        count = jnp.asarray(math.prod(r.size for r in inside), x.dtype)
    else:
        valid = surround(mask, regions).astype(jnp.finfo(x.dtype).dtype)
        count = jnp.maximum(sums(valid, inside), 1)
    return (total / count.astype(x.dtype)).astype(dtype)


def sums(x: jax.Array, regions: tuple[Regions, ...]) -> jax.Array:
    axes = global_axes(regions)
    return x.sum(axes, keepdims=True) if axes else stencil(x, regions)
