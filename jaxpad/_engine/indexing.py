"""Index vectors, and reading arrays through them."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._geometry.layout import with_lengths


def arange(length: int) -> jax.Array:
    return lax.iota(jnp.int32, length)


def along(vector: jax.Array | np.ndarray, axis: int, ndim: int) -> Any:
    """Turns `vector` to lie along `axis` of an array with `ndim` axes."""
    return vector.reshape(with_lengths((1,) * ndim, [(axis, len(vector))]))


def all_of(conditions: Iterable[ArrayLike]) -> Any:
    start: ArrayLike = True
    return functools.reduce(jnp.logical_and, conditions, start)


def take(x: jax.Array, positions: Sequence[jax.Array], first_axis: int) -> jax.Array:
    """Indexes neighbouring axes of `x` with arrays of equal rank that broadcast together.

    Positions are clamped to the array. This is a single gather, which XLA fuses into its one
    reader; a chain of gathers would leave arrays in between.
    """
    batch = tuple(range(first_axis % x.ndim))
    axes = tuple(range(len(batch), len(batch) + len(positions)))
    index = jnp.stack(jnp.broadcast_arrays(*positions), axis=-1)
    # XLA lays a gather's result out with the index axes first. Indexing the batch axes as well
    # keeps them in front, and saves a transpose.
    index = lax.broadcast(index, x.shape[: len(batch)])
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim - 1, index.ndim + x.ndim - axes[-1] - 2)),
        collapsed_slice_dims=axes,
        start_index_map=axes,
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )
    slice_sizes = with_lengths(x.shape, ((axis, 1) for axis in batch + axes))
    return lax.gather(x, index, numbers, slice_sizes, mode="clip")


def grid(vectors: Sequence[jax.Array]) -> list[jax.Array]:
    """Gives each vector an axis of its own."""
    return [along(vector, axis, len(vectors)) for axis, vector in enumerate(vectors)]


def pad_axes(x: jax.Array, fill: ArrayLike, amounts: dict[int, tuple[int, int]]) -> jax.Array:
    config = [(*amounts.get(axis, (0, 0)), 0) for axis in range(-x.ndim, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config)


def merge_axes(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Flattens neighbouring axes into one, which takes the negative index `axes[-1]`."""
    return lax.collapse(x, axes[0] % x.ndim, axes[-1] % x.ndim + 1)
