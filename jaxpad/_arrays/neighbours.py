"""The pixels around traced positions on one axis, and their weights."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, keep
from jaxpad._plan.filters import weights_at
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._plan.sampling import OFFSETS, Frame, SampledAxis, Sampling


class Tap(NamedTuple):
    pixel: jax.Array  # It is always within the axis.
    is_inside: jax.Array  # False in a constant border, and for a position that is lost.
    weight: jax.Array | None  # None for the nearest pixel.


class Neighbours(NamedTuple):
    taps: list[Tap]
    is_lost: jax.Array  # For NaN, and for an infinity on an axis that repeats.


def own_positions(lengths: Sequence[int], ndim: int, dtype: np.dtype) -> list[jax.Array]:
    """Those of the pixels on each axis, along the last dimensions of so many."""
    axes = range(-len(lengths), 0)
    return [along(arange(n).astype(dtype), axis, ndim) for axis, n in zip(axes, lengths)]


def in_pixels(coordinates: jax.Array, lengths: Sequence[int], frame: Frame) -> list[jax.Array]:
    """The positions on each axis."""
    columns = list(jnp.unstack(coordinates, axis=-1))
    if frame == "pixels":
        return columns
    if frame == "moves":
        starts = own_positions(lengths, coordinates.ndim - 1, coordinates.dtype)
        return [start + move for start, move in zip(starts, columns)]
    sizes = [jnp.asarray(length).astype(coordinates.dtype) for length in lengths]
    if frame == "edges":
        return [(column + 1) * (size / 2) - 0.5 for column, size in zip(columns[::-1], sizes)]
    # Every position is inside an axis of length 1, even an infinite one.
    return [
        keep((size > 1) | ~jnp.isinf(column), column + 1) * ((size - 1) / 2)
        for column, size in zip(columns[::-1], sizes)
    ]


def neighbours(coordinates: jax.Array, plan: Sampling) -> list[Neighbours]:
    """A move is never added to its pixel's position in floats, which would round it."""
    if plan.frame == "moves":
        moves = jnp.unstack(coordinates, axis=-1)
        starts = own_positions(plan.lengths, coordinates.ndim - 1, np.dtype(np.int32))
        return [_on_one_axis(*each, plan) for each in zip(starts, moves, plan.axes)]
    positions = in_pixels(coordinates, plan.lengths, plan.frame)
    return [_on_one_axis(None, *each, plan) for each in zip(positions, plan.axes)]


def _on_one_axis(
    start: jax.Array | None, move: jax.Array, axis: SampledAxis, plan: Sampling
) -> Neighbours:
    origin = jnp.zeros((), np.int32) if start is None else start
    is_lost = jnp.isnan(move) if axis.period is None else ~jnp.isfinite(move)
    move = keep(~is_lost, move)
    if axis.period is None:  # Further out, every tap is in the border, however these round.
        margin = 4 + axis.length // 2**20
        low, high = (
            (jnp.asarray(end).astype(np.int32) - origin).astype(move.dtype)
            for end in (-margin, axis.length + margin)
        )
        move = keep(move > low, keep(move < high, move, high), low)
    is_nearest = plan.method == "nearest" or axis.is_picked
    whole = lax.stop_gradient(jnp.round(move) if is_nearest else jnp.floor(move))
    fraction = move - whole
    if is_nearest and start is not None:  # A tie goes to the even pixel, not by the even move.
        is_odd_tie = (abs(fraction) == 0.5) & (start % 2 == 1)
        whole += keep(is_odd_tie, lax.stop_gradient(2 * fraction))
    if axis.period is not None:
        remainder = lax.rem(whole, jnp.asarray(axis.period).astype(whole.dtype))
        whole = jnp.where(abs(whole) > MAX_LENGTH, remainder, whole)

    taps = []
    for offset in OFFSETS["nearest" if is_nearest else plan.method]:
        index = axis.border.sources(whole.astype(np.int32) + origin + offset)
        is_inside = ~is_lost & (index >= 0) & (index < axis.length)
        # With no absolute value, the slope at a whole position is that towards the next pixel.
        distance = fraction - offset if offset <= 0 else offset - fraction
        weight = None if is_nearest else weights_at(distance, plan.method, plan.cubic_coefficient)
        taps.append(Tap(keep(is_inside, index), is_inside, weight))
    return Neighbours(taps, is_lost)
