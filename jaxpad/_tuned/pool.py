"""Window sums and maxima as passes over taps, with gradients that only gather."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._engine.dtypes import accumulator, lowest
from jaxpad._engine.linear import LinearMap
from jaxpad._engine.positions import Index
from jaxpad._geometry.bins import Cells
from jaxpad._geometry.layout import with_lengths
from jaxpad._tuned.taps import Taps, fold, passes


def window_sum(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    for taps in passes(cells, x.shape):
        x = _linear(taps, partial(_sum, taps), x)
    return x


def window_max(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    # Where windows overlap, gradients add up between the passes as well as within them.
    dtype = x.dtype
    x = x.astype(accumulator(dtype))
    for taps in passes(cells, x.shape):
        x = _max(taps, x)
    return x.astype(dtype)


def at_maxima(x: jax.Array, payload: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    """The entry of `payload` at the place where each window of `x` has its maximum."""
    for taps in passes(cells, x.shape):
        y = _max(taps, x)
        x, payload = y, _pick(taps, payload, _winners(taps, x, y))
    return payload


def _linear(
    taps: Taps[Any], forward: Callable[..., jax.Array], x: jax.Array, *winners: jax.Array
) -> jax.Array:
    source = x.shape[taps.cells[0].axis :]
    target = with_lengths(source, ((cells.axis, cells.count) for cells in taps.cells))
    return LinearMap(forward, taps.spread, source, target)(x, *winners)


def _sum(taps: Taps[Any], x: jax.Array) -> jax.Array:
    return fold(jnp.add, taps.reader(x, 0), taps.sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max(taps: Taps[Any], x: jax.Array) -> jax.Array:
    return fold(jnp.maximum, taps.reader(x, lowest(x.dtype)), taps.sizes)


@_max.defjvp
def _max_jvp(
    taps: Taps[Any], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    y = _max(taps, *primals)
    winners = _winners(taps, *primals, y)
    return y, _linear(taps, partial(_pick, taps), *tangents, winners)


def _winners(taps: Taps[Any], x: jax.Array, maxima: jax.Array) -> jax.Array:
    """The number of each window's last NaN, or else of its first maximum."""
    dtype = jnp.int8 if math.prod(taps.sizes) <= 127 else jnp.int32
    x, maxima = lax.stop_gradient((x, maxima))
    read = taps.reader(lax.optimization_barrier(x), lowest(x.dtype))

    def score(*tap: Index) -> jax.Array:
        # A NaN scores its number and a maximum ~number, so later NaNs and earlier maxima lead.
        value, number = read(*tap), jnp.asarray(taps.number(tap), dtype)
        if_equal = jnp.where(taps.inside(tap, x.ndim), ~number, lowest(dtype))
        otherwise = jnp.where(jnp.isnan(value), number, lowest(dtype))
        return jnp.where(value == maxima, if_equal, otherwise)

    best = fold(jnp.maximum, score, taps.sizes)
    return jnp.maximum(best, ~best)


def _pick(taps: Taps[Any], x: jax.Array, winners: jax.Array) -> jax.Array:
    read = taps.reader(x, 0)

    def if_winner(*tap: Index) -> jax.Array:
        number = jnp.asarray(taps.number(tap), winners.dtype)
        return jnp.where(winners == number, read(*tap), jnp.zeros((), x.dtype))

    return fold(jnp.add, if_winner, taps.sizes)
