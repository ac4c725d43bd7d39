"""The partial inverse of max pooling."""

from __future__ import annotations

import math

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array, as_positions
from jaxpad._arrays.axes import keep
from jaxpad._arrays.checks import report_outside
from jaxpad._ops.compiled import compiled
from jaxpad._plan.arguments import Shape, lengths
from jaxpad._plan.errors import arg, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import check_elements, check_indexable
from jaxpad._plan.regions import Anywhere
from jaxpad._primitives.picking import last_writers, place
from jaxpad._primitives.tools import without_series


@named
def max_unpool(
    x: ArrayLike, indices: ArrayLike, output_size: Shape, *, channels_first: bool = False
) -> jax.Array:
    """Puts pooled values back where they came from, with zeros elsewhere.

    An index of -1 writes nothing. Nor does any other one out of range, which `checkify` reports.
    Of several entries with one index, the last is written and gets the gradient.

    >>> jaxpad.max_unpool(jnp.array([[5], [4]]), jnp.array([[1], [2]]), (5,))[:, 0]
    Array([0, 5, 4, 0, 0], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        indices: Integers of the same shape, as from `max_pool_with_indices`.
        output_size: The spatial shape before pooling.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, indices = as_array("x", x), as_positions("indices", indices)
    layout = layout_for(x.shape, "output_size", output_size, channels_first)
    sizes = lengths("output_size", output_size, layout.rank)
    if indices.shape != x.shape:
        raise layout.error(
            f"{arg('indices')} has shape {indices.shape} but needs the shape of {arg('x')}"
        )
    check_indexable("x", layout.spatial)
    check_indexable("output_size", sizes)
    check_elements(f"{arg('output_size')} {sizes}", layout.resized(sizes))
    positions = without_series(indices)
    report_outside(keep(positions != -1, positions), math.prod(sizes))
    return _unpool(x, indices, layout=layout, sizes=sizes)


@compiled()
def _unpool(
    x: jax.Array, indices: jax.Array, *, layout: Layout, sizes: tuple[int, ...]
) -> jax.Array:
    regions = list(map(Anywhere, layout.axes, sizes, layout.spatial))
    return place(x, last_writers(indices, regions), regions)
