"""Max and min pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import lowest
from jaxpad._arrays.regions import flat_indices
from jaxpad._ops.borders import inner, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import Pool, check_ordered, sliding_pool
from jaxpad._plan.arguments import Ints, Padding, Shape
from jaxpad._plan.errors import also_called, named
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import check_indexable
from jaxpad._plan.regions import Regions
from jaxpad._primitives.picking import pick
from jaxpad._primitives.window_max import window_max, window_max_with_taps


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
    x, mask, layout, regions = pool
    check_ordered(x)
    check_indexable("window_shape", [r.size for r in regions])
    return _maxima(x, mask, layout=layout, regions=regions, reverse=reverse)


def maxima_with_indices(pool: Pool) -> tuple[jax.Array, jax.Array]:
    x, mask, layout, regions = pool
    check_ordered(x)
    check_indexable("x", layout.spatial)
    check_indexable("window_shape", [r.size for r in regions])
    return _maxima_with_indices(x, mask, layout=layout, regions=regions)


@compiled()
def _maxima(
    x: jax.Array,
    mask: jax.Array | None,
    *,
    layout: Layout,
    regions: tuple[Regions, ...],
    reverse: bool,
) -> jax.Array:
    # Negation would overflow on the lowest integer; the complement reverses the order too.
    flip = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert
    ranked = surround(flip(x) if reverse else x, regions)
    if mask is None:
        y = window_max(ranked, inner(regions))
        return flip(y) if reverse else y
    y, _, any_valid = _masked(ranked, mask, regions)
    return keep(any_valid, flip(y) if reverse else y)


@compiled()
def _maxima_with_indices(
    x: jax.Array, mask: jax.Array | None, *, layout: Layout, regions: tuple[Regions, ...]
) -> tuple[jax.Array, jax.Array]:
    x = surround(x, regions)
    if mask is None:
        y, numbers = window_max_with_taps(x, inner(regions))
        return y, flat_indices(numbers, regions)
    y, numbers, any_valid = _masked(x, mask, regions)
    return keep(any_valid, y), keep(any_valid, flat_indices(numbers, regions), -1)


def _masked(x: jax.Array, mask: jax.Array, regions: tuple[Regions, ...]) -> tuple[jax.Array, ...]:
    search = partial(window_max_with_taps, regions=inner(regions))
    return masked_maxima(search, x, surround(mask, regions), inner(regions))


def masked_maxima(
    search: Callable[[jax.Array], Any], x: jax.Array, mask: jax.Array, regions: Sequence[Regions]
) -> tuple[jax.Array, ...]:
    """The maxima, their taps, and which hold anything valid. `search` numbers taps in `regions`."""
    y, numbers = search(keep(mask, lax.stop_gradient(x), lowest(x.dtype)))
    # A masked entry can tie only with the lowest value. Then the first valid entry wins.
    any_valid, first_valid = search(mask)
    numbers = jnp.where(y == lowest(x.dtype), first_valid, numbers)
    return pick(x, numbers, regions), numbers, any_valid
