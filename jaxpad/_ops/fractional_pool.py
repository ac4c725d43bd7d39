"""Fractional max pooling, after Graham (2014), with PyTorch's placement of the windows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import compiled
from jaxpad._engine.dtypes import as_array, promote
from jaxpad._engine.indexing import along, arange
from jaxpad._geometry.arguments import Ints, Shape, integers, rank_of
from jaxpad._geometry.errors import ArgumentTypeError, named
from jaxpad._geometry.layout import Layout, read_layout
from jaxpad._geometry.limits import check_indexable
from jaxpad._ops.max_pool import flat_positions, values_at
from jaxpad._ops.pool_arguments import check_ordered


@named
def fractional_max_pool(
    key: jax.Array,
    x: ArrayLike,
    window_shape: Shape,
    output_size: Ints,
    *,
    channels_first: bool = False,
) -> jax.Array:
    """Max pooling with windows at pseudo-random steps, drawn anew for each item and channel.

    >>> x = jnp.ones((8, 10, 10, 3))
    >>> jaxpad.fractional_max_pool(jax.random.key(0), x, (2, 2), (7, 7)).shape
    (8, 7, 7, 3)

    Args:
        key: A random key.
        x: An array of shape (*batch, *spatial, channels).
        window_shape: The window's size on each spatial axis.
        output_size: The number of windows per axis: at most its length - window + 1.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    return fractional_max_pool_with_indices(
        key, x, window_shape, output_size, channels_first=channels_first
    )[0]


@named
def fractional_max_pool_with_indices(
    key: jax.Array,
    x: ArrayLike,
    window_shape: Shape,
    output_size: Ints,
    *,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`fractional_max_pool`, and indices like those of `max_pool_with_indices`."""
    x = as_array("x", x)
    rank = rank_of("window_shape", window_shape)
    layout = read_layout(x.shape, rank, channels_first, f"window_shape {window_shape!r}")
    try:
        samples = jax.random.uniform(key, (*layout.batch, layout.channels, rank), jnp.float32)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"key must be one key from jax.random.key: {error}") from None
    return pool_at_samples(x, samples, layout, window_shape, output_size)


def pool_at_samples(
    x: jax.Array, samples: jax.Array, layout: Layout, window_shape: Shape, output_size: Ints
) -> tuple[jax.Array, jax.Array]:
    """`samples` lie in [0, 1) and have shape (*batch, channels, rank)."""
    check_ordered(x)
    check_indexable("x", layout.spatial)
    sizes = integers("window_shape", window_shape, layout.rank)
    counts = integers("output_size", output_size, layout.rank)
    most = tuple(length - size + 1 for length, size in zip(layout.spatial, sizes))
    if any(count > allowed for count, allowed in zip(counts, most)):
        raise layout.error(
            f"output_size {counts} is too large: window_shape {sizes} has only {most} places "
            f"in {layout.spatial}"
        )
    return _pool(x, samples, layout=layout, sizes=sizes, counts=counts)


@compiled
def _pool(
    x: jax.Array,
    samples: jax.Array,
    *,
    layout: Layout,
    sizes: tuple[int, ...],
    counts: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    best = lax.stop_gradient(x)
    indices = flat_positions(best, layout)
    # The last axis goes first, which keeps ties in row-major order.
    for i, axis in reversed(list(enumerate(layout.axes))):
        sample = jnp.expand_dims(lax.stop_gradient(samples[..., i]), layout.axes)
        starts = _starts(sample, axis, layout.spatial[i] - sizes[i], counts[i])
        best, winners = _winners(best, starts, axis, sizes[i])
        indices = jnp.take_along_axis(indices, winners, axis, mode="clip")
    return values_at(x, indices, layout), indices


def _starts(sample: jax.Array, axis: int, last: int, count: int) -> jax.Array:
    dtype = promote(sample.dtype, jnp.float32)
    sample = sample.astype(dtype)
    step = np.array(last, dtype) / np.array(max(count - 1, 1), dtype)
    window = along(arange(count), axis, sample.ndim)
    starts = ((window.astype(dtype) + sample) * step).astype(jnp.int32)
    starts -= (sample * step).astype(jnp.int32)
    return jnp.where(window == count - 1, last, jnp.clip(starts, 0, last))


def _winners(x: jax.Array, starts: jax.Array, axis: int, size: int) -> tuple[jax.Array, jax.Array]:
    def challenge(best: tuple[jax.Array, jax.Array], tap: jax.Array) -> tuple[tuple, None]:
        value = jnp.take_along_axis(x, starts + tap, axis, mode="clip")
        wins = (value > best[0]) | jnp.isnan(value)
        return (jnp.where(wins, value, best[0]), jnp.where(wins, starts + tap, best[1])), None

    first = jnp.take_along_axis(x, starts, axis, mode="clip")
    # Adding to zeros_like gives the positions the type of a varying value under shard_map.
    best = first, jnp.zeros_like(first, jnp.int32) + starts
    return lax.scan(challenge, best, arange(size)[1:], unroll=2)[0]
