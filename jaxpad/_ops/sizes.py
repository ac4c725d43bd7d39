"""The `sizes` argument of a ragged batch."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.arguments import Sizes, as_positions
from jaxpad._arrays.checks import report_outside
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import is_symbolic
from jaxpad._primitives.tools import without_series


class Items(NamedTuple):
    """Traced sizes cannot be refused. An item with a wrong one is read whole, and spoiled."""

    sizes: jax.Array
    is_wrong: jax.Array | None  # For each item; None if the sizes have been checked.

    def spoil(self, y: jax.Array) -> jax.Array:
        """Puts NaN in the wrong items of a result, if its type has one."""
        if self.is_wrong is None or not jnp.issubdtype(y.dtype, jnp.inexact):
            return y
        return _spoil(y, self.is_wrong)


@jax.jit
def _spoil(y: jax.Array, is_wrong: jax.Array) -> jax.Array:
    # As a factor, NaN reaches the gradients too.
    factors = jnp.where(is_wrong, np.array(np.nan, y.dtype), np.ones((), y.dtype))
    return y * jnp.expand_dims(factors, range(factors.ndim, y.ndim))


def read_sizes(sizes: Sizes, layout: Layout, name: str = "sizes") -> Items:
    array = as_positions(name, sizes)
    expected = (*layout.batch, layout.rank)
    if array.shape != expected:
        raise layout.error(
            f"{name} has shape {array.shape} but needs {expected}: one per item and spatial axis"
        )
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes))
    if is_traced or is_symbolic(*layout.spatial):
        return within(without_series(array), layout)
    known = np.asarray(sizes)
    if (wrong := (known < 0) | (known > layout.spatial)).any():
        raise layout.error(
            f"{name} holds {known[wrong][0]}, but {name} run from 0 to {layout.spatial}"
        )
    return Items(array, None)


def within(sizes: jax.Array, layout: Layout) -> Items:
    for lengths, limit in zip(jnp.unstack(sizes, axis=-1), layout.spatial):
        report_outside(lengths, limit + 1)
    limits = jnp.stack([jnp.asarray(length, jnp.int32) for length in layout.spatial])
    limits = jnp.zeros_like(sizes) + jnp.broadcast_to(limits, sizes.shape)  # Sharded as they are.
    fits = (sizes >= 0) & (sizes <= limits)
    return Items(jnp.where(fits, sizes, limits), ~fits.all(-1))
