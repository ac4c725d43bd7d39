"""Resampling weights that are computed when the program runs, as a band for each output."""

import functools
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import along, arange, keep, pad_axes
from jaxpad._plan.filters import sum_taps
from jaxpad._plan.lengths import larger
from jaxpad._plan.resampling import Resampling


class Bands(NamedTuple):
    """Output `o` weighs the positions from `first[..., o]` on. A weight of 0 is no tap."""

    first: Any
    weights: Any


def weigh(
    plan: Resampling, whole: jax.Array, fraction: jax.Array, length: Any, width: Any
) -> tuple[jax.Array, jax.Array]:
    """The positions and the weights of samples at `whole + fraction`, with the taps in front.

    `length` and `width` may be below the plan's.
    """
    radius = jnp.minimum(jnp.ceil(plan.support(width)).astype(jnp.int32), plan.radius)
    length, width, radius = (
        jnp.broadcast_to(a, whole.shape)[None] for a in (length, width, radius)
    )
    offsets = along(arange(plan.size), 0, whole.ndim + 1) + 1 - radius
    positions = whole[None] + offsets
    weights = plan.filter(abs(offsets.astype(fraction.dtype) - fraction[None]) / width, width)
    weights = plan.kept_weights(positions, weights, length)
    # A band has each position once, so the taps past an end are added to that of the edge.
    folded = keep((positions >= 0) & (positions < length), weights)
    for is_past, edge in (positions < 0, 0), (positions >= length, length - 1):
        folded += keep(positions == edge, sum_taps(keep(is_past, weights))[None])
    return positions, keep(length > 0, folded)


def weigh_items(
    plan: Resampling, whole: jax.Array, fraction: jax.Array, length: Any, width: jax.Array
) -> Bands:
    """Small items in a large array need only the first few taps, so only those are computed."""

    def within(most: Fraction) -> Bands:
        positions, weights = weigh(replace(plan, width=most), whole, fraction, length, width)
        return Bands(
            positions[0],
            pad_axes(jnp.moveaxis(weights, 0, -1), 0, {-1: (0, plan.size - len(weights))}),
        )

    classes = [plan.width / n for n in (8, 3) if plan.width >= n]
    needed = sum((width > float(most)).any().astype(jnp.int32) for most in classes)
    return lax.switch(needed, [functools.partial(within, most) for most in (*classes, plan.width)])


def sample_positions(
    outputs: jax.Array, length: jax.Array, count: Any, coordinates: str
) -> tuple[jax.Array, jax.Array, Any]:
    """Each sample lies at `whole + part / unit`, exactly where `place_samples` puts it."""
    if coordinates == "align_corners":
        unit = larger(count - 1, 1)
        return *divide(outputs, jnp.maximum(length - 1, 0), unit), unit
    if coordinates == "asymmetric":
        return *divide(outputs, length, count), count
    whole, part = divide(2 * outputs + 1, length, 2 * count)
    borrowed, part = jnp.divmod(part - count, 2 * count)
    if coordinates == "pytorch_half_pixel":
        return keep(count > 1, whole + borrowed), keep(count > 1, part), 2 * count
    return whole + borrowed, part, 2 * count


def divide(a: jax.Array, b: jax.Array, unit: Any) -> tuple[jax.Array, jax.Array]:
    """The quotient and the remainder of a · b by `unit`, where a · b may not fit int32.

    The floats come close, and what they miss is exact even though both products wrap around.
    """
    rest = b % unit
    guess = (a.astype(jnp.float32) * (rest.astype(jnp.float32) / jnp.float32(unit))).astype(
        jnp.int32
    )
    more, remainder = jnp.divmod(a * rest - guess * unit, unit)
    return a * (b // unit) + guess + more, remainder
