"""The sizes of a ragged batch, as arrays that broadcast with it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import all_of, along, arange, keep
from jaxpad._plan.items import ItemPlan, Ranges


def item_lengths(sizes: jax.Array, ndim: int) -> list[jax.Array]:
    """Per axis, each item's length."""
    return [jnp.expand_dims(n, range(n.ndim, ndim)) for n in jnp.unstack(sizes, axis=-1)]


def is_within(sizes: jax.Array, shape: Sequence[int], axes: Sequence[int]) -> Any:
    lengths = item_lengths(sizes, len(shape))
    return all_of(along(arange(shape[a]), a, len(shape)) < n for a, n in zip(axes, lengths))


def item_ranges(sizes: jax.Array, plans: Sequence[ItemPlan], ndim: int) -> list[Ranges]:
    """Per axis, what each output of each item reads."""
    ranges = [
        plan.ranges(length, along(arange(plan.count), plan.axis, ndim))
        for plan, length in zip(plans, item_lengths(sizes, ndim))
    ]
    return [Ranges(*jnp.broadcast_arrays(*parts)) for parts in ranges]


def trimmed(x: jax.Array, sizes: jax.Array | None, axes: Sequence[int]) -> jax.Array:
    """With zeros after each item."""
    return x if sizes is None else keep(is_within(sizes, x.shape, axes), x)


def sizes_after(sizes: jax.Array, plans: Sequence[ItemPlan]) -> jax.Array:
    return jnp.stack([p.count_for(n) for p, n in zip(plans, jnp.unstack(sizes, axis=-1))], -1)
