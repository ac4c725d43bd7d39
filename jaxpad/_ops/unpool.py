"""The partial inverse of max pooling."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import compiled
from jaxpad._engine.dtypes import as_array, as_integers
from jaxpad._engine.indexing import merge_axes
from jaxpad._engine.linear import LinearMap
from jaxpad._geometry.arguments import Shape, integers, rank_of
from jaxpad._geometry.errors import named
from jaxpad._geometry.layout import Layout, read_layout, with_lengths
from jaxpad._geometry.limits import check_elements, check_indexable


@named
def max_unpool(
    x: ArrayLike, indices: ArrayLike, output_size: Shape, *, channels_first: bool = False
) -> jax.Array:
    """Puts pooled values back where they came from, with zeros elsewhere.

    An index out of range, or negative, writes nothing. Of several entries with one index, the
    last is written and gets the gradient.

    >>> jaxpad.max_unpool(jnp.array([[5], [4]]), jnp.array([[1], [2]]), (5,))[:, 0]
    Array([0, 5, 4, 0, 0], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        indices: Integers of the same shape, as from `max_pool_with_indices`.
        output_size: The spatial shape before pooling.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, indices = as_array("x", x), as_integers("indices", indices)
    rank = rank_of("output_size", output_size)
    layout = read_layout(x.shape, rank, channels_first, f"output_size {output_size!r}")
    lengths = integers("output_size", output_size, rank)
    if indices.shape != x.shape:
        raise layout.error(f"indices has shape {indices.shape} but needs the shape of x")
    check_indexable("x", layout.spatial)
    check_indexable("output_size", lengths)
    check_elements(f"output_size {lengths}", layout.resized(lengths))
    return _unpool(x, indices, layout=layout, lengths=lengths)


@compiled
def _unpool(
    x: jax.Array, indices: jax.Array, *, layout: Layout, lengths: tuple[int, ...]
) -> jax.Array:
    axis, length = layout.axes[-1], math.prod(lengths)
    x, indices = merge_axes(x, layout.axes), merge_axes(indices, layout.axes)
    if indices.dtype.itemsize > 4:  # Narrowing could wrap a far index into range.
        indices = jnp.where((indices >= 0) & (indices < length), indices.astype(jnp.int32), -1)
    indices = indices.astype(jnp.int32)
    target = with_lengths(x.shape, [(axis, length)])

    # Scattering the values would leave the choice among duplicates to the platform.
    numbers = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
    batch = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    writers = lax.scatter_max(
        jnp.full_like(indices, -1, shape=target),
        indices[..., None],
        numbers,
        lax.ScatterDimensionNumbers((), (axis % x.ndim,), (axis % x.ndim,), batch, batch),
        mode="drop",
    )
    targets = jnp.where(_read(axis, writers, indices, -1) == numbers, indices, -1)
    place = LinearMap(
        lambda x, _, writers: _read(axis, x, writers, 0),
        lambda y, targets, _: _read(axis, y, targets, 0),
        x.shape[axis:],
        target[axis:],
    )
    return place(x, targets, writers).reshape(layout.resized(lengths))


def _read(axis: int, x: jax.Array, positions: jax.Array, if_negative: int) -> jax.Array:
    values = jnp.take_along_axis(x, jnp.maximum(positions, 0), axis, mode="clip")
    return jnp.where(positions < 0, jnp.asarray(if_negative, x.dtype), values)
