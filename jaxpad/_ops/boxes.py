"""Divides boxes into bins, and each bin into a lattice of samples."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.powers import divided
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._plan.sampling import SampledAxis

_FURTHEST = 1e18  # Of a corner, so that no width overflows, nor its square in a gradient.


class Bins(NamedTuple):
    """How every box is divided. Each tuple has an entry for each axis."""

    size: tuple[int, ...]
    scale: tuple[float, ...]
    samples: tuple[int, ...] | None
    aligned: bool
    takes_maxima: bool = False  # As ONNX defines them.


class Lattice(NamedTuple):
    """The samples of each bin along one axis. These broadcast to (*batch, n, *size)."""

    first: jax.Array
    spacing: jax.Array
    samples: jax.Array


def lattice_of(corners: jax.Array, axis: int, bins: Bins) -> Lattice:
    rank = len(bins.size)
    corners = keep(jnp.isfinite(corners), corners) * bins.scale[axis] - 0.5 * bins.aligned
    corners = _clamped(corners, -_FURTHEST, _FURTHEST)
    start, stop = (jnp.expand_dims(c, range(-rank, 0)) for c in jnp.unstack(corners, axis=-1))
    side = stop - start if bins.aligned else jnp.maximum(stop - start, 1)
    width = divided(side, bins.size[axis])
    if bins.samples is None:
        count = jnp.maximum(jnp.ceil(lax.stop_gradient(width)), 0)
    else:
        count = jnp.full_like(width, bins.samples[axis])
    spacing = divided(width, jnp.maximum(count, 1))
    numbers = along(arange(bins.size[axis]).astype(width.dtype), axis - rank, width.ndim)
    return Lattice(start + numbers * width + spacing / 2, spacing, count)


def near_the_grid(
    axes: list[SampledAxis], lattices: list[Lattice]
) -> tuple[list[Lattice], jax.Array]:
    """So a huge box costs no more than the grid's own. Also whether a bin has too many still."""
    parts = []
    for axis, (first, spacing, count) in zip(axes, lattices):
        start, step = lax.stop_gradient((first, keep(spacing > 0, spacing, 1)))
        skipped = _clamped(jnp.ceil((-1 - start) / step), 0, count)
        reached = _clamped(jnp.floor((axis.length - start) / step) + 1, 0, count)
        samples = _clamped(reached - skipped, 0, 2 * axis.length + 3)
        parts.append(Lattice(first + skipped * spacing, spacing, samples))
    has_too_many = total_samples(parts) >= MAX_LENGTH
    return [p._replace(samples=keep(~has_too_many, p.samples)) for p in parts], has_too_many


def total_samples(lattices: list[Lattice]) -> jax.Array:
    return functools.reduce(operator.mul, (lattice.samples for lattice in lattices))


def _clamped(x: jax.Array, least: ArrayLike, most: ArrayLike) -> jax.Array:
    """`jet` cannot take the minimum of arrays that are broadcast, and so not `jnp.clip`."""
    return jnp.where(x > most, most, jnp.maximum(x, least))
