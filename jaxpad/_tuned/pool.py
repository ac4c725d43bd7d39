"""Window sums and maxima as passes over taps, with gradients that only gather."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal

from jaxpad._engine.dtypes import accumulator, lowest
from jaxpad._engine.indexing import along
from jaxpad._engine.linear import LinearMap
from jaxpad._engine.positions import Index, first_taps
from jaxpad._geometry.bins import Cells
from jaxpad._geometry.layout import with_lengths
from jaxpad._tuned.isolation import isolated
from jaxpad._tuned.passes import WIDE_ROW, is_global, passes
from jaxpad._tuned.taps import Taps, fold


def window_sum(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    if is_global(cells) and (cells[-1].axis == -1 or x.shape[-1] >= WIDE_ROW):
        return x.sum([c.axis for c in cells], keepdims=True)  # XLA's own sum wins on long rows.
    for taps in passes(cells, x.shape):
        x = _linear(taps, partial(_sum, taps), x)
    return x


def window_max(
    x: jax.Array, payload: jax.Array | None, cells: tuple[Cells, ...]
) -> tuple[jax.Array, jax.Array | None]:
    """The maxima, and the entries of `payload` at the places where they are."""
    # Where windows overlap, gradients add up between the passes as well as within them.
    y = x.astype(accumulator(x.dtype))
    for taps in passes(cells, x.shape):
        y, winners = _max(taps, y)
        payload = None if payload is None else _pick(taps, payload, winners)
    return y.astype(x.dtype), payload


def _linear(
    taps: Taps[Any], forward: Callable[..., jax.Array], x: jax.Array, *winners: jax.Array
) -> jax.Array:
    source = x.shape[taps.cells[0].axis :]
    target = with_lengths(source, ((cells.axis, cells.count) for cells in taps.cells))
    return LinearMap(forward, taps.spread, source, target)(x, *winners)


def _sum(taps: Taps[Any], x: jax.Array) -> jax.Array:
    return fold(jnp.add, taps.reader(x, 0), taps.sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max(taps: Taps[Any], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = fold(jnp.maximum, taps.reader(x, lowest(x.dtype)), taps.sizes)
    return y, _winners(taps, x, y)  # The compiler drops the search if nothing reads its result.


@_max.defjvp
def _max_jvp(taps: Taps[Any], primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
    y, winners = _max(taps, *primals)
    picked = _linear(taps, partial(_pick, taps), *tangents, winners)
    return (y, winners), (picked, zero_from_primal(winners))


def _winners(taps: Taps[Any], x: jax.Array, maxima: jax.Array) -> jax.Array:
    """The number of each window's last NaN, or else of its first maximum."""
    dtype = jnp.int8 if math.prod(taps.sizes) <= 127 else jnp.int32

    def search(x: jax.Array, maxima: jax.Array) -> jax.Array:
        read = taps.reader(x, lowest(x.dtype), read_twice=True)

        def score(*tap: Index) -> jax.Array:
            # A NaN scores its number and a maximum ~number: later NaNs and earlier maxima lead.
            value, number = read(*tap), jnp.asarray(taps.number(tap), dtype)
            otherwise = jnp.where(jnp.isnan(value), number, lowest(dtype))
            return jnp.where(value == maxima, ~number, otherwise)

        best = fold(jnp.maximum, score, taps.sizes)
        # Padding ties with a maximum only if that is the lowest value, which all taps then hold.
        first = taps.number([along(first_taps(c), c.axis, x.ndim) for c in taps.cells])
        return jnp.where(maxima == lowest(x.dtype), first.astype(dtype), jnp.maximum(best, ~best))

    # Fused into the backward pass, the search would be redone for every input.
    return isolated(search, x, maxima)


def _pick(taps: Taps[Any], x: jax.Array, winners: jax.Array) -> jax.Array:
    read = taps.reader(x, 0)

    def if_winner(*tap: Index) -> jax.Array:
        number = jnp.asarray(taps.number(tap), winners.dtype)
        return jnp.where(winners == number, read(*tap), jnp.zeros((), x.dtype))

    return fold(jnp.add, if_winner, taps.sizes)
