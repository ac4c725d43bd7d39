"""Fractional max pooling, after Graham (2014), with PyTorch's placement of the windows."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import along, arange
from jaxpad._arrays.dtypes import promote
from jaxpad._arrays.regions import flat_indices, tap_number
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import check_ordered
from jaxpad._plan.arguments import Ints, Shape, integers
from jaxpad._plan.errors import ArgumentTypeError, arg, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import check_indexable
from jaxpad._plan.regions import Anywhere
from jaxpad._plan.window import Window
from jaxpad._primitives.picking import pick
from jaxpad._primitives.window_max import window_max_with_taps

# Windows are copied out side by side if that takes at most this many times the input.
_MOST_OVERLAP = 4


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
    layout = layout_for(x.shape, "window_shape", window_shape, channels_first)
    shape = (*layout.batch, layout.channels, layout.rank)
    try:
        samples = jax.random.uniform(key, shape, jnp.float32)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"key must be one key from jax.random.key: {error}") from None
    return pool_at_samples(x, samples, layout, window_shape, output_size)


def pool_at_samples(
    x: jax.Array, samples: jax.Array, layout: Layout, window_shape: Shape, output_size: Ints
) -> tuple[jax.Array, jax.Array]:
    """`samples` lie in [0, 1) and have shape (*batch, channels, rank)."""
    check_ordered(x)
    layout.require_known("fractional pooling")
    check_indexable("x", layout.spatial)
    sizes = integers("window_shape", window_shape, layout.rank)
    counts = integers("output_size", output_size, layout.rank)
    most = tuple(length - size + 1 for length, size in zip(layout.spatial, sizes))
    if any(count > allowed for count, allowed in zip(counts, most)):
        raise layout.error(
            f"output_size {counts} is too large: {arg('window_shape')} {sizes} has only "
            f"{most} places in {layout.spatial}"
        )
    return _pool(x, samples, layout=layout, sizes=sizes, counts=counts)


@compiled(keeps_split=False)
def _pool(
    x: jax.Array,
    samples: jax.Array,
    *,
    layout: Layout,
    sizes: tuple[int, ...],
    counts: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    axes, samples = layout.axes, lax.stop_gradient(samples)
    starts = [
        _starts(jnp.expand_dims(samples[..., i], axes), axes[i], length - sizes[i], counts[i])
        for i, length in enumerate(layout.spatial)
    ]
    if math.prod(sizes) * math.prod(counts) <= _MOST_OVERLAP * math.prod(layout.spatial):
        windows = [Window(a, n * k, k, k) for a, n, k in zip(axes, counts, sizes)]
        taps = [
            jnp.repeat(start, w.size, w.axis) + along(arange(w.length) % w.size, w.axis, x.ndim)
            for start, w in zip(starts, windows)
        ]
        values, positions = _read(lax.stop_gradient(x), taps, axes)
        indices = pick(positions, window_max_with_taps(values, windows)[1], windows)
    else:  # Pool at every position, and keep the windows that were drawn.
        windows = list(map(Window, axes, layout.spatial, sizes))
        numbers = window_max_with_taps(lax.stop_gradient(x), windows)[1]
        indices = _read(flat_indices(numbers, windows), starts, axes)[0]
    return pick(x, indices, list(map(Anywhere, axes, layout.spatial, counts))), indices


def _read(
    x: jax.Array, positions: list[jax.Array], axes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The entries at a position per axis, and their flat indices."""
    regions = [Anywhere(a, x.shape[a], p.shape[a]) for a, p in zip(axes, positions)]
    indices = tap_number(regions, positions)
    return pick(x, indices, regions), indices


def _starts(sample: jax.Array, axis: int, last: int, count: int) -> jax.Array:
    dtype = promote(sample.dtype, jnp.float32)
    sample = sample.astype(dtype)
    step = np.array(last, dtype) / np.array(max(count - 1, 1), dtype)
    window = along(arange(count), axis, sample.ndim)
    starts = ((window.astype(dtype) + sample) * step).astype(jnp.int32)
    starts -= (sample * step).astype(jnp.int32)
    return jnp.where(window == count - 1, last, jnp.clip(starts, 0, last))
