"""Pooling by a p-norm."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._ops.avg_pool import sums
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import Pooling, sliding_pool
from jaxpad._plan.arguments import Ints, Padding, Shape, real
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.regions import global_axes
from jaxpad._primitives.window_max import window_max
from jaxpad._stock.taps import read_tap, split_phases, spread, transposed

# The most taps whose norm is taken at once. The norm of the parts' norms is the window's norm.
_BLOCK = 16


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
    x, mask, layout, pooling = sliding_pool(
        x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
    )
    return norms(x, mask, layout=layout, pooling=pooling, p=read_order(p))


def read_order(p: float) -> float:
    p = real("p", p)
    if not p > 0:
        raise ArgumentValueError(f"p must be positive or inf, got {p:g}")
    return p


@compiled
def norms(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, pooling: Pooling, p: float
) -> jax.Array:
    dtype, windows = inexact(x.dtype), pooling.wrapped
    x = x.astype(accumulator(dtype))
    x = pooling.wrap(x if mask is None else keep(mask, x))
    if p != 2 or jnp.iscomplexobj(x):  # With its sign, a Euclidean norm is smooth at a zero entry.
        x = keep(x != 0, jnp.abs(x))
    if p == math.inf:
        y = window_max(x, windows)
    elif p == 1:
        y = sums(x, windows)
    elif axes := global_axes(windows):
        y = _norm(p, axes, [x])
    else:
        y = _window_norms(p, x, windows)
    return y.astype(jnp.finfo(dtype).dtype)


def _window_norms(p: float, x: jax.Array, windows: Sequence[Any]) -> jax.Array:
    first, *others = windows
    if math.prod(w.size for w in windows) <= _BLOCK:
        return _short_norms(p, tuple(windows), x)
    if others:
        return _window_norms(p, _window_norms(p, x, others), [first])
    blocks, outer, rest = first.in_blocks(_BLOCK)
    y = _window_norms(p, _window_norms(p, x, [blocks]), [outer])
    return _norm(p, (), [y, _window_norms(p, x, [rest])]) if rest else y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _short_norms(p: float, windows: Sequence[Any], x: jax.Array) -> jax.Array:
    taps = itertools.product(*(range(w.size) for w in windows))
    return _norm(p, (), [read_tap(x, windows, tap, 0) for tap in taps])


@_short_norms.defjvp
def _short_norms_jvp(p: float, windows: Sequence[Any], primals: Any, tangents: Any) -> Any:
    (x,), y = primals, _short_norms(p, windows, *primals)

    def slopes(fetch: Callable[[jax.Array], jax.Array], reads: jax.Array) -> jax.Array:
        norm = fetch(y)
        reads = (norm != 0) & reads
        return _slope(p, _ratio(keep(reads, split_phases(x, windows)), keep(reads, norm, 1)))

    # Written as the transpose of the gradient, so that the gradient is one pass over the inputs.
    gradient = functools.partial(spread, regions=windows, limit=math.inf, weights=slopes)
    return y, transposed(gradient, y.shape, tangents[0])


def _scale(axes: tuple[int, ...], terms: list[jax.Array]) -> jax.Array:
    largest = functools.reduce(jnp.maximum, map(jnp.abs, lax.stop_gradient(terms)))
    largest = largest.max(axes, keepdims=True)
    return keep((largest > 0) & (largest < jnp.inf), largest, 1)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA may multiply by 1 / b, which must not underflow."""
    shrink = jnp.where(b > 2.0**64, 2.0**-8, 1).astype(b.dtype)
    return (a * shrink) / (b * shrink)


def _total(axes: tuple[int, ...], terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms).sum(axes, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _norm(p: float, axes: tuple[int, ...], terms: list[jax.Array]) -> jax.Array:
    """The norm over the terms, and over `axes` of each."""
    scale = _scale(axes, terms)
    return scale * power(_total(axes, [power(_ratio(term, scale), p) for term in terms]), 1 / p)


@_norm.defjvp
def _norm_jvp(p: float, axes: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    scale = _scale(axes, primals[0])
    scaled = [_ratio(term, scale) for term in primals[0]]
    norm = _norm(p, axes, scaled)
    inverse = 1 / keep(norm != 0, norm, jnp.inf)
    slopes = [_slope(p, term * inverse) for term in scaled]
    return scale * norm, _total(axes, [slope * t for slope, t in zip(slopes, tangents[0])])


def _slope(p: float, ratio: jax.Array) -> jax.Array:
    """It is complete before it meets a tangent, so nothing overflows unless the derivative does."""
    return ratio if p == 2 else keep(ratio != 0, power(ratio, p - 1))


def power(x: jax.Array, exponent: float) -> jax.Array:
    """`x ** exponent`, with slope 0 where the true one is infinite."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    is_zero = x == 0
    return jnp.where(is_zero, 0 if exponent > 0 else jnp.inf, jnp.where(is_zero, 1, x) ** exponent)
