"""The p-norm of each window. Terms are scaled by the window's largest, so no power overflows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import keep
from jaxpad._arrays.powers import power
from jaxpad._plan.regions import global_axes
from jaxpad._plan.window import Window
from jaxpad._stock.adjoints import transposed
from jaxpad._stock.readers import split_phases, spread
from jaxpad._stock.taps import read_tap

# The most taps whose norm is taken at once. The norm of the parts' norms is the window's norm.
_BLOCK = 16


def window_norm(x: jax.Array, *, windows: Sequence[Window], p: float, **_: Any) -> jax.Array:
    axes = global_axes(windows)
    return _norm(p, axes, [x]) if axes else _window_norms(p, x, windows)


def norm_slopes(
    tangent: jax.Array, x: jax.Array, _: jax.Array, *, transposed: bool, **plan: Any
) -> jax.Array:
    """The norms are made again, so that this can be differentiated. XLA merges the two."""
    norms = functools.partial(window_norm, **plan)
    return jax.vjp(norms, x)[1](tangent)[0] if transposed else jax.jvp(norms, [x], [tangent])[1]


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
