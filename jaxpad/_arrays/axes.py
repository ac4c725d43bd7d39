"""Index vectors, and reading, padding and joining arrays along an axis."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.border import Border
from jaxpad._plan.layout import with_lengths


def arange(length: int) -> jax.Array:
    return lax.iota(jnp.int32, length)


def positions_like(x: jax.Array, axis: int) -> jax.Array:
    """Each entry's position on `axis`. On a GPU, work on a short vector would take a kernel."""
    return jnp.zeros_like(x, jnp.int32) + lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)


def along(vector: jax.Array | np.ndarray, axis: int, ndim: int) -> Any:
    """Turns `vector` to lie along `axis` of an array with `ndim` axes."""
    return vector.reshape(with_lengths((1,) * ndim, [(axis, vector.shape[0])]))


def all_of(conditions: Iterable[ArrayLike]) -> Any:
    start: ArrayLike = True
    return functools.reduce(jnp.logical_and, conditions, start)


def take(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    """Replaces `axis` with the axes of `positions`, which are clamped to the array.

    This form of gather leaves the axes in order, so XLA fuses it into its reader.
    """
    axis %= x.ndim
    index = lax.broadcast(jnp.clip(positions, 0, x.shape[axis] - 1), x.shape[:axis])
    return take_per_item(x, [index], axis)


def part(x: jax.Array, start: Any, length: int, axis: int) -> jax.Array:
    """From a traced `start` on, which is not negative."""
    return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)


def take_per_item(x: jax.Array, positions: Sequence[jax.Array], axis: int) -> jax.Array:
    """Indexes the axes from `axis` on. `positions` are in range, and start with the axes before."""
    batch, axes = tuple(range(axis)), tuple(range(axis, axis + len(positions)))
    index = jnp.stack(jnp.broadcast_arrays(*positions), axis=-1)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim - 1, index.ndim + x.ndim - axes[-1] - 2)),
        collapsed_slice_dims=axes,
        start_index_map=axes,
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    slice_sizes = with_lengths(x.shape, ((axis, 1) for axis in batch + axes))
    return lax.gather(x, index, numbers, slice_sizes, mode="promise_in_bounds")


def keep(condition: ArrayLike, x: jax.Array, otherwise: ArrayLike = 0) -> jax.Array:
    return jnp.where(condition, x, jnp.asarray(otherwise).astype(x.dtype))


def overlay(x: jax.Array, leading: jax.Array, trailing: jax.Array, axis: int) -> jax.Array:
    """Writes two strips over the ends of `x`. On a mesh, a concatenation would gather the axis."""
    position, length = along(arange(x.shape[axis]), axis, x.ndim), x.shape[axis]
    if (width := leading.shape[axis]) != 0:
        x = jnp.where(position < width, pad_axes(leading, 0, {axis: (0, length - width)}), x)
    if (width := trailing.shape[axis]) != 0:
        start = length - width
        x = jnp.where(position >= start, pad_axes(trailing, 0, {axis: (start, 0)}), x)
    return x


def varying_like(array: ArrayLike, *others: jax.Array) -> jax.Array:
    """Marks `array` as differing between the shards of `shard_map` wherever `others` do.

    Its gradient is summed over devices at this point, so this must come before it is broadcast.
    """
    return varying_over(jnp.asarray(array), varying_axes(*others))


def varying_axes(*arrays: jax.Array) -> frozenset[Hashable]:
    """Those of the mesh along which any of them differs between shards."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def varying_over(x: jax.Array, axes: frozenset[Hashable]) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def pad_axes(x: jax.Array, fill: ArrayLike, amounts: dict[int, tuple[int, int]]) -> jax.Array:
    config = [(*amounts.get(axis, (0, 0)), 0) for axis in range(-x.ndim, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def fill_borders(x: jax.Array, borders: Sequence[Border], fill: ArrayLike) -> jax.Array:
    for border in borders:
        x = lax.slice_in_dim(x, *border.kept, axis=border.axis)
    return pad_axes(x, fill, {border.axis: border.added for border in borders}) if borders else x


def merge_axes(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Flattens neighbouring axes into one, which takes the negative index `axes[-1]`."""
    return lax.collapse(x, axes[0] % x.ndim, axes[-1] % x.ndim + 1)


def lay_along(vector: jax.Array, ndim: int, axis: int) -> jax.Array:
    """Ready to broadcast against an array that shares its leading axes."""
    stacks = vector.shape[:-1]
    ones = (*stacks, *[1] * (ndim - len(stacks)))
    return vector.reshape(with_lengths(ones, [(axis, vector.shape[-1])]))


def add_along(y: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """The gradient of `vector` is a long sum, so this adds in a wide type."""
    wide = accumulator(y.dtype)
    return (y.astype(wide) + lay_along(vector.astype(wide), y.ndim, axis)).astype(y.dtype)
