"""Pooling to a chosen output size."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike

from jaxpad._ops.avg_pool import means
from jaxpad._ops.max_pool import maxima, maxima_with_indices
from jaxpad._ops.pool_arguments import adaptive_pool
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.errors import named


@named
def adaptive_avg_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The mean of each bin. Of `o` bins on `n` positions, bin `i` is [⌊i·n/o⌋, ⌈(i+1)·n/o⌉).

    >>> jaxpad.adaptive_avg_pool(jnp.arange(1.0, 6.0)[:, None], (3,))[:, 0]
    Array([1.5, 3. , 4.5], dtype=float32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        output_size: The number of bins on each spatial axis. None keeps an axis, and all ones
            is global pooling.
        mask: Bools of shape (*batch, *spatial). Entries that are False take no part, and a bin
            with no others gives 0. The mask does not move the bins.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    return means(adaptive_pool(x, output_size, mask, channels_first))


@named
def adaptive_max_pool(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The maximum of each bin of `adaptive_avg_pool`, by the rules of `max_pool`.

    >>> jaxpad.adaptive_max_pool(jnp.arange(1, 6)[:, None], (3,))[:, 0]
    Array([2, 4, 5], dtype=int32)
    """
    return maxima(adaptive_pool(x, output_size, mask, channels_first))


@named
def adaptive_max_pool_with_indices(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`adaptive_max_pool`, and indices like those of `max_pool_with_indices`."""
    return maxima_with_indices(adaptive_pool(x, output_size, mask, channels_first))
