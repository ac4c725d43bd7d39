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
    if indices.dtype.itemsize > 4:
        indices = jnp.minimum(jnp.maximum(indices, -(indices.dtype == jnp.int64)), length)
    indices = indices.astype(jnp.int32)
    return _place(x, indices, axis, length).reshape(layout.resized(lengths))


def _place(x, indices, axis, length):
    shape = with_lengths(x.shape, [(axis, length)])
    source = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
    batch = tuple(a for a in range(x.ndim) if a != axis % x.ndim)
    numbers = lax.ScatterDimensionNumbers((), (axis % x.ndim,), (axis % x.ndim,), batch, batch)
    owners = lax.scatter_max(jnp.full(shape, -1, jnp.int32), indices[..., None], source, numbers, mode="drop")
    def forward(x, indices, owners):
        return jnp.where(owners >= 0, jnp.take_along_axis(x, jnp.maximum(owners, 0), axis, mode="promise_in_bounds"), 0)
    def backward(y, indices, owners):
        source = lax.broadcasted_iota(jnp.int32, indices.shape, axis % indices.ndim)
        return jnp.where(jnp.take_along_axis(owners, indices, axis, mode="clip") == source, jnp.take_along_axis(y, indices, axis, mode="clip"), 0)
    return LinearMap(forward, backward, x.shape[axis:], shape[axis:])(x, indices, owners)
