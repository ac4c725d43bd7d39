"""Window sums and maxima on `lax.reduce_window`, and on gathers where cells are uneven."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._engine.dtypes import accumulator, lowest
from jaxpad._engine.indexing import take
from jaxpad._engine.positions import all_tap_positions
from jaxpad._geometry.bins import Bins, Cells
from jaxpad._geometry.layout import with_lengths
from jaxpad._geometry.limits import MAX_INDEX
from jaxpad._geometry.window import Window

Candidate = tuple[jax.Array, jax.Array]  # A value and its position.


def window_sum(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    return _reduce(x, np.zeros((), x.dtype), lax.add, cells)


def window_max(
    x: jax.Array, payload: jax.Array | None, cells: tuple[Cells, ...]
) -> tuple[jax.Array, jax.Array | None]:
    """The maxima, and the entries of `payload` at the places where they are."""
    return _max(cells, x), None if payload is None else _at_maxima(x, payload, cells)


def _at_maxima(x: jax.Array, payload: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    x = lax.stop_gradient(x)
    no_candidate = lowest(x.dtype), np.array(MAX_INDEX, np.int32)  # It loses ties too.
    # The last axis goes first, which keeps ties in row-major order.
    for along in reversed(cells):
        positions = lax.broadcasted_iota(jnp.int32, x.shape, along.axis % x.ndim)
        x, positions = _reduce((x, positions), no_candidate, _better, (along,))
        payload = jnp.take_along_axis(payload, positions, along.axis, mode="promise_in_bounds")
    return payload


def _better(a: Candidate, b: Candidate) -> Candidate:
    """The later NaN, or else the larger value, or else the earlier position, in any order."""
    (u, i), (v, j) = a, b
    by_value = (u > v) | ((u == v) & (i < j))
    first = jnp.where(jnp.isnan(u), ~jnp.isnan(v) | (i > j), by_value)
    return jnp.where(first, u, v), jnp.where(first, i, j)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max(cells: tuple[Cells, ...], x: jax.Array) -> jax.Array:
    # With lax.max as the reducer, JAX 0.10 drops NaN from large arrays on CPU.
    return _reduce(x, lowest(x.dtype), lambda u, v: jnp.where((u > v) | (u != u), u, v), cells)


@_max.defjvp
def _max_jvp(
    cells: tuple[Cells, ...], primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The stock rule cannot dilate, and sends the gradient of a NaN elsewhere.
    (x,), (tangent,) = primals, tangents
    picked = _at_maxima(x, tangent.astype(accumulator(tangent.dtype)), cells)
    return _max(cells, x), picked.astype(tangent.dtype)


def _reduce(
    operands: Any, neutral: Any, combine: Callable[..., Any], cells: Sequence[Cells]
) -> Any:
    windows = [c for c in cells if isinstance(c, Window)]
    if windows:
        operands = _reduce_windows(operands, neutral, combine, windows)
    for bins in (c for c in cells if isinstance(c, Bins)):
        unfolded = jax.tree.map(partial(_unfold, bins), operands, neutral)
        tap_axis = bins.axis % jax.tree.leaves(unfolded)[0].ndim
        operands = lax.reduce(unfolded, neutral, combine, (tap_axis,))
    return operands


def _reduce_windows(
    operands: Any, neutral: Any, combine: Callable[..., Any], windows: Sequence[Window]
) -> Any:
    ndim = jax.tree.leaves(operands)[0].ndim
    padding = [(0, 0)] * ndim
    for w in windows:
        padding[w.axis] = (w.before, w.after + w.overhang)
    sizes, strides, dilations = (
        with_lengths((1,) * ndim, ((w.axis, getattr(w, field)) for w in windows))
        for field in ("size", "stride", "dilation")
    )
    return lax.reduce_window(
        operands, neutral, combine, sizes, strides, padding, window_dilation=dilations
    )


def _unfold(bins: Bins, x: jax.Array, neutral: np.ndarray) -> jax.Array:
    """Replaces the axis with two, the bins and their taps."""
    positions, inside = all_tap_positions(bins)
    values = take(x, [positions], bins.axis)
    inside = inside.reshape(inside.shape + (1,) * (-bins.axis - 1))
    return jnp.where(jnp.broadcast_to(inside, values.shape), values, neutral)
