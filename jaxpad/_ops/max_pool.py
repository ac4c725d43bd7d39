"""Max and min pooling."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import lowest
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import Pool, Pooling, check_ordered, sliding_pool
from jaxpad._plan.arguments import Ints, Padding, Shape
from jaxpad._plan.errors import also_called, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import check_indexable
from jaxpad._primitives.picking import pick
from jaxpad._primitives.window_max import window_max, window_max_with_taps
from jaxpad._stock.picking import flat_indices


@named
@also_called(inputs="x")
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
        padding: "VALID", "SAME", "SAME_LOWER", "CAUSAL", "CIRCULAR" or an int; or per axis
            a name, an int or a (before, after) pair.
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
@also_called(inputs="x")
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
    x, mask, layout, pooling = pool
    check_ordered(x)
    check_indexable("window_shape", [r.size for r in pooling.regions])
    return _maxima(x, mask, layout=layout, pooling=pooling, reverse=reverse)


def maxima_with_indices(pool: Pool) -> tuple[jax.Array, jax.Array]:
    x, mask, layout, pooling = pool
    check_ordered(x)
    check_indexable("x", layout.spatial)
    check_indexable("window_shape", [r.size for r in pooling.regions])
    return _maxima_with_indices(x, mask, layout=layout, pooling=pooling)


@compiled
def _maxima(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, pooling: Pooling, reverse: bool
) -> jax.Array:
    # Negation would overflow on the lowest integer; the complement reverses the order too.
    flip = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    ranked = pooling.wrap(flip(x) if reverse else x)
    if mask is None:
        y = window_max(ranked, pooling.wrapped)
        return flip(y) if reverse else y
    y, _, any_valid = _masked_maxima(ranked, mask, pooling)
    return keep(any_valid, flip(y) if reverse else y)


@compiled
def _maxima_with_indices(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, pooling: Pooling
) -> tuple[jax.Array, jax.Array]:
    if mask is None:
        y, numbers = window_max_with_taps(pooling.wrap(x), pooling.wrapped)
        return y, flat_indices(numbers, pooling.regions, pooling.circular)
    y, numbers, any_valid = _masked_maxima(pooling.wrap(x), mask, pooling)
    indices = flat_indices(numbers, pooling.regions, pooling.circular)
    return keep(any_valid, y), keep(any_valid, indices, -1)


def _masked_maxima(
    x: jax.Array, mask: jax.Array, pooling: Pooling
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The maxima, their taps, and which regions hold anything valid."""
    mask, regions = pooling.wrap(mask), pooling.wrapped
    y, numbers = window_max_with_taps(keep(mask, lax.stop_gradient(x), lowest(x.dtype)), regions)
    # A masked entry can tie only with the lowest value. Then the first valid entry wins.
    any_valid, first_valid = window_max_with_taps(mask, regions)
    numbers = jnp.where(y == lowest(x.dtype), first_valid, numbers)
    return pick(x, numbers, regions), numbers, any_valid
