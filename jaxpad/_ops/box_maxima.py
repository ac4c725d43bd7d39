"""The mode "max" of ONNX's RoiAlign."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, keep, take_per_item
from jaxpad._arrays.lattices import Slots
from jaxpad._arrays.neighbours import neighbours
from jaxpad._ops.boxes import Bins, Lattice, near_the_grid, total_samples
from jaxpad._plan.sampling import SampledAxis, Sampling


class _Term(NamedTuple):
    value: jax.Array
    pixel: jax.Array
    weight: jax.Array


def maxima(
    x: jax.Array, axes: list[SampledAxis], lattices: list[Lattice], items: Any, bins: Bins
) -> jax.Array:
    """The largest term of any sample: one of its pixels, times that pixel's weight.

    A loop of traced length has no gradient, so it only finds the winners, which are read again.
    """
    near, has_too_many = (lattices, False) if bins.samples else near_the_grid(axes, lattices)
    shape = (len(items), *bins.size)
    if 0 in shape:
        return jnp.zeros((*shape, x.shape[-1]), x.dtype)

    def rows(columns: Sequence[jax.Array]) -> jax.Array:
        stacked = jnp.stack([jnp.broadcast_to(column, shape) for column in columns], -1)
        return lax.stop_gradient(stacked).reshape(1, -1, len(columns))

    firsts, spacings, counts = map(rows, zip(*near))
    slots, pixels = Slots.of(counts), x.reshape(-1, x.shape[-1])
    item = slots.take(rows([along(jnp.clip(items, 0, len(x) - 1), 0, len(shape))]))[..., 0]
    plan = Sampling(tuple(axes), "linear", 1, False)
    lengths = np.array([[plan.lengths]], firsts.dtype)

    def meet(step: jax.Array, best: _Term) -> _Term:
        indices, is_within = slots.points(step)
        positions = slots.take(firsts) + indices.astype(firsts.dtype) * slots.take(spacings)
        is_near = ((positions >= -1) & (positions <= lengths)).all(-1)
        found = neighbours(jnp.clip(positions, 0, lengths - 1), plan)
        for taps in itertools.product(*(axis.taps for axis in found)):
            pixel = jnp.ravel_multi_index(
                (item, *(tap.pixel for tap in taps)), x.shape[:-1], "clip"
            )
            weight = functools.reduce(
                operator.mul, (t.weight for t in taps if t.weight is not None)
            )
            weight = keep(is_near, weight).astype(x.dtype)[..., None]
            value = weight * take_per_item(lax.stop_gradient(pixels), [pixel], 0)
            wins = is_within[..., None] & ((value > best.value) | jnp.isnan(value))
            term = _Term(value, pixel.astype(np.int32)[..., None], weight)
            best = jax.tree.map(functools.partial(jnp.where, wins), term, best)
        return best

    zeros = jnp.zeros((*slots.owners.shape, x.shape[-1]), x.dtype)
    nothing = _Term(zeros - jnp.inf, zeros.astype(np.int32), zeros)
    best = lax.fori_loop(np.int32(0), slots.steps, meet, nothing)
    terms = best.weight * jnp.take_along_axis(pixels[None], best.pixel, 1)
    terms = keep((slots.lengths > 0)[..., None], terms, -jnp.inf)
    # A sample that is left out, and a bin without any, count as 0.
    taken = total_samples(near)
    has_a_zero = rows([(taken < total_samples(lattices)) | (taken == 0)])
    floors = jnp.broadcast_to(jnp.where(has_a_zero, 0, -jnp.inf), (*counts.shape[:2], x.shape[-1]))
    y = floors.astype(x.dtype).at[slots.places].max(terms).reshape(*shape, -1)
    return keep(~jnp.broadcast_to(has_too_many, shape)[..., None], y, jnp.nan)
