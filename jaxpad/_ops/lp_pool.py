"""Pooling by a p-norm."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._ops.avg_pool import sums
from jaxpad._ops.borders import inner, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import sliding_pool
from jaxpad._plan.arguments import Ints, Padding, Shape, real
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.window import Window
from jaxpad._primitives.window_max import window_max
from jaxpad._primitives.window_norm import window_norm


@named
def lp_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    p: float = 2,
    channels_first: bool = False,
) -> jax.Array:
    """The norm `sum(abs(x) ** p) ** (1 / p)` of each window, safe from overflow in the powers.

    Zeros get a gradient of zero, never NaN.

    >>> jaxpad.lp_pool(jnp.array([[-3.0], [4.0]]), (2,))
    Array([[5.]], dtype=float32)

    The arguments are those of `max_pool`, and:

    Args:
        p: A positive number, or infinity for the largest magnitude.
    """
    x, mask, layout, regions = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    return _norms(x, mask, layout=layout, regions=regions, p=read_order(p))


def read_order(p: float) -> float:
    p = real("p", p)
    if not p > 0:
        raise ArgumentValueError(f"p must be positive or inf, got {p:g}")
    return p


@compiled()
def _norms(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, regions: tuple[Window, ...], p: float
) -> jax.Array:
    dtype, windows = inexact(x.dtype), inner(regions)
    x = x.astype(accumulator(dtype))
    x = surround(x if mask is None else keep(mask, x), regions)
    if p != 2 or jnp.iscomplexobj(x):  # With its sign, a Euclidean norm is smooth at a zero entry.
        x = keep(x != 0, jnp.abs(x))
    if p == math.inf:
        y = window_max(x, windows)
    else:
        y = sums(x, windows) if p == 1 else window_norm(x, windows, p)
    return y.astype(jnp.finfo(dtype).dtype)
