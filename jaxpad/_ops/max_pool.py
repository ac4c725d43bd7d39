"""Max and min pooling."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import by_platform, compiled
from jaxpad._engine.dtypes import accumulator, lowest
from jaxpad._engine.indexing import along, arange, merge_axes
from jaxpad._geometry.arguments import Ints, Padding, Shape
from jaxpad._geometry.bins import Cells
from jaxpad._geometry.errors import named
from jaxpad._geometry.layout import Layout
from jaxpad._geometry.limits import check_indexable
from jaxpad._ops.pool_arguments import Pool, check_ordered, sliding_pool
from jaxpad._portable import pool as portable
from jaxpad._tuned import pool as tuned


@named
def max_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The maximum of each window. NaN propagates, and padding never wins.

    The whole gradient goes to the window's last NaN, or else to its first maximum.

    >>> x = jnp.arange(1, 7)[:, None]
    >>> jaxpad.max_pool(x, (3,), 2, ceil_mode=True)[:, 0]
    Array([3, 5, 6], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        window_shape: The window's size on each spatial axis.
        strides: An int or one per axis. None means 1, as in Flax.
        padding: "VALID", "SAME", "SAME_LOWER", "CAUSAL", an int, or per axis an int or a
            (before, after) pair.
        window_dilation: The distance between a window's taps: an int or one per axis.
        ceil_mode: Whether to keep a last, partial window that starts within the input.
        mask: Bools of shape (*batch, *spatial). Entries that are False take no part, and a
            window with no others gives 0.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    return maxima(
        sliding_pool(
            x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
        )
    )


@named
def min_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The minimum of each window. The arguments and the rules are those of `max_pool`.

    >>> jaxpad.min_pool(jnp.array([[4], [1], [3], [2]]), (2,))[:, 0]
    Array([1, 1, 2], dtype=int32)
    """
    return maxima(
        sliding_pool(
            x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
        ),
        reverse=True,
    )


@named
def max_pool_with_indices(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    ceil_mode: bool = False,
    mask: ArrayLike | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`max_pool`, and where each maximum was.

    Indices are int32 and count in row-major order within one channel's spatial block. A window
    that `mask` empties has index -1.

    >>> values, indices = jaxpad.max_pool_with_indices(jnp.array([[1], [5], [4], [4]]), (2,), 2)
    >>> values[:, 0], indices[:, 0]
    (Array([5, 4], dtype=int32), Array([1, 2], dtype=int32))
    """
    return maxima_with_indices(
        sliding_pool(
            x, window_shape, strides, padding, window_dilation, ceil_mode, mask, channels_first
        )
    )


def maxima(pool: Pool, *, reverse: bool = False) -> jax.Array:
    check_ordered(pool.x)
    if pool.mask is not None:
        check_indexable("x", pool.layout.spatial)
    return _maxima(pool.x, pool.mask, layout=pool.layout, cells=pool.cells, reverse=reverse)


def maxima_with_indices(pool: Pool) -> tuple[jax.Array, jax.Array]:
    check_ordered(pool.x)
    check_indexable("x", pool.layout.spatial)
    return _maxima_with_indices(pool.x, pool.mask, layout=pool.layout, cells=pool.cells)


@compiled
def _maxima(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, cells: tuple[Cells, ...], reverse: bool
) -> jax.Array:
    # Negation would overflow on the lowest integer; the complement reverses the order too.
    flip = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    ranked = flip(x) if reverse else x
    if mask is not None:
        return values_at(x, _masked_indices(ranked, mask, layout, cells), layout)
    y = window_max(ranked, cells)
    return flip(y) if reverse else y


@compiled
def _maxima_with_indices(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, cells: tuple[Cells, ...]
) -> tuple[jax.Array, jax.Array]:
    if mask is None:
        return _locate(x, layout, cells)
    indices = _masked_indices(x, mask, layout, cells)
    return values_at(x, indices, layout), indices


def window_max(x: jax.Array, cells: tuple[Cells, ...]) -> jax.Array:
    return by_platform(tuned.window_max, portable.window_max, x, None, cells=cells)[0]


def _locate(x: jax.Array, layout: Layout, cells: tuple[Cells, ...]) -> tuple[jax.Array, jax.Array]:
    positions = flat_positions(x, layout)
    return by_platform(tuned.window_max, portable.window_max, x, positions, cells=cells)


def flat_positions(x: jax.Array, layout: Layout) -> jax.Array:
    """The index of each entry of `x` within its channel's spatial block."""
    index = jnp.zeros_like(x, jnp.int32)
    for i, axis in enumerate(layout.axes):
        index += along(arange(x.shape[axis]), axis, x.ndim) * math.prod(layout.spatial[i + 1 :])
    return index


def values_at(x: jax.Array, indices: jax.Array, layout: Layout) -> jax.Array:
    """Reads `x` at flat spatial indices; -1 gives 0."""
    block = merge_axes(x, layout.axes).astype(accumulator(x.dtype))
    flat = jnp.maximum(merge_axes(indices, layout.axes), 0)
    values = jnp.take_along_axis(block, flat, layout.axes[-1], mode="promise_in_bounds")
    return jnp.where(
        indices < 0, jnp.zeros((), x.dtype), values.reshape(indices.shape).astype(x.dtype)
    )


def _masked_indices(
    x: jax.Array, mask: jax.Array, layout: Layout, cells: tuple[Cells, ...]
) -> jax.Array:
    y, indices = _locate(jnp.where(mask, lax.stop_gradient(x), lowest(x.dtype)), layout, cells)
    # A masked entry can tie only with the lowest value. Then the first valid entry wins.
    any_valid, first_valid = _locate(mask, layout, cells)
    return jnp.where(y == lowest(x.dtype), jnp.where(any_valid, first_valid, -1), indices)
