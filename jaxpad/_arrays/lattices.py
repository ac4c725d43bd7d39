"""Goes through the points of many lattices at once, in a time that follows their total number.

A loop with a step for each point of the largest lattice would make all the others wait for it. So a
large lattice is divided among several *slots*, and each slot takes one point in each step.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import arange, keep, take_per_item
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.limits import MAX_LENGTH


class Slots(NamedTuple):
    """Their arrays have the shape (items, slots)."""

    owners: jax.Array  # The number of each slot's lattice.
    firsts: jax.Array  # The number of its first point there, in row-major order.
    lengths: jax.Array  # How many points it has.
    counts: jax.Array  # Those of its lattice, along one more axis.
    steps: jax.Array

    @classmethod
    def of(cls, counts: jax.Array) -> Slots:
        """`counts` is (items, lattices, rank). A lattice has at most `MAX_LENGTH` points."""
        counts = counts.astype(np.int32)
        totals, lattices = counts.prod(-1, dtype=np.int32), counts.shape[1]
        numbers = arange(lattices + lattices // 4 + 64)
        steps = _fewest_steps(totals, numbers.shape[0])
        needed = ceil_div(totals, steps)
        ends = needed.cumsum(1, dtype=np.int32)
        # `jnp.searchsorted` fails within a `shard_map` over some of the axes.
        ending = jax.vmap(lambda ends: jnp.zeros_like(numbers).at[ends].add(1, mode="drop"))(ends)
        owners = ending.cumsum(1, dtype=np.int32)
        is_used, owners = owners < lattices, jnp.minimum(owners, lattices - 1)
        firsts = keep(is_used, numbers[None] - take_per_item(ends - needed, [owners], 1)) * steps
        lengths = keep(is_used, jnp.minimum(take_per_item(totals, [owners], 1) - firsts, steps))
        return cls(owners, firsts, lengths, take_per_item(counts, [owners], 1), steps)

    def take(self, array: jax.Array) -> jax.Array:
        """From a row for each lattice to one for each slot."""
        return take_per_item(array, [self.owners], 1)

    @property
    def places(self) -> tuple[jax.Array, jax.Array]:
        """The index of each slot's row, in an array with a row for each lattice."""
        return arange(self.owners.shape[0])[:, None], self.owners

    def points(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each slot's index along every axis of its lattice, and whether it has a point at all."""
        number, indices = self.firsts + step, list[jax.Array]()
        for count in reversed(jnp.unstack(jnp.maximum(self.counts, 1), axis=-1)):
            indices.insert(0, lax.rem(number, count))
            number = lax.div(number, count)
        return jnp.stack(indices, -1), step < self.lengths


def _fewest_steps(totals: jax.Array, slots: int) -> jax.Array:
    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        too_few, enough = bounds
        middle = too_few + (enough - too_few) // 2
        needed = ceil_div(totals, middle)
        cannot_overflow = needed.astype(np.float32).sum(1) < MAX_LENGTH
        fits = (cannot_overflow & (needed.sum(1, dtype=np.int32) <= slots)).all()
        return jnp.where(fits, too_few, middle), jnp.where(fits, middle, enough)

    most = jnp.maximum(totals.max(initial=0), 1)
    return lax.while_loop(lambda b: b[1] - b[0] > 1, halve, (jnp.zeros_like(most), most))[1]
