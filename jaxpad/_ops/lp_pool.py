"""Pooling by a p-norm."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import compiled
from jaxpad._engine.dtypes import accumulator, inexact
from jaxpad._geometry.arguments import Ints, Padding, Shape, real
from jaxpad._geometry.bins import Cells
from jaxpad._geometry.errors import ArgumentValueError, named
from jaxpad._geometry.layout import Layout
from jaxpad._ops.avg_pool import window_sum
from jaxpad._ops.max_pool import window_max
from jaxpad._ops.pool_arguments import sliding_pool
from jaxpad._tuned.passes import passes
from jaxpad._tuned.taps import Taps, fold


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
    p = real("p", p)
    if not p > 0:
        raise ArgumentValueError(f"p must be positive or inf, got {p:g}")
    x, mask, layout, cells = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    return _norms(x, mask, layout=layout, cells=cells, p=p)


@compiled
def _norms(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, cells: tuple[Cells, ...], p: float
) -> jax.Array:
    dtype = inexact(x.dtype)
    x = x.astype(accumulator(dtype))
    if mask is not None:
        x = jnp.where(mask, x, 0)
    if p == math.inf:
        y = window_max(_magnitudes(x), cells)
    elif p == 1:
        y = window_sum(_magnitudes(x), cells)
    elif p == 2 and not jnp.iscomplexobj(x):
        y = _euclidean_norms(cells, x)
    else:
        y = _scaled_norms(cells, p, x)
    return y.astype(jnp.finfo(dtype).dtype)


def _magnitudes(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.abs(x))  # jnp.abs has slope 1 at zero.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _euclidean_norms(cells: tuple[Cells, ...], x: jax.Array) -> jax.Array:
    return _scaled_norms(cells, 2, x)


@_euclidean_norms.defjvp
def _euclidean_norms_jvp(
    cells: tuple[Cells, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # This derivative holds no power that could overflow, so a plain window sum serves.
    (x,), (tangent,) = primals, tangents
    y = _euclidean_norms(cells, x)
    return y, window_sum(x * tangent, cells) / jnp.where(y == 0, jnp.inf, y)


def _scaled_norms(cells: tuple[Cells, ...], p: float, x: jax.Array) -> jax.Array:
    # The norm of the rows' norms is the window's norm. Recomputing a pass for the gradient saves
    # keeping an array for each tap.
    y = _magnitudes(x)
    for taps in passes(cells, x.shape):
        y = jax.checkpoint(partial(_norm, taps, p))(y)
    return y


def _norm(taps: Taps[Any], p: float, magnitudes: jax.Array) -> jax.Array:
    largest = window_max(lax.stop_gradient(magnitudes), taps.cells)
    scale = jnp.where((largest > 0) & (largest < jnp.inf), largest, 1)
    read = taps.reader(magnitudes, 0)
    total = fold(jnp.add, lambda *tap: power(read(*tap) / scale, p), taps.sizes)
    return scale * power(total, 1 / p)


def power(x: jax.Array, exponent: float) -> jax.Array:
    """`x ** exponent`, with slope 0 where the true one is infinite."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    is_zero = x == 0
    return jnp.where(is_zero, 0 if exponent > 0 else jnp.inf, jnp.where(is_zero, 1, x) ** exponent)
