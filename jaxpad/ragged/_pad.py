"""Padding and masks for ragged batches."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes, as_array, as_positions
from jaxpad._arrays.fills import fill_value
from jaxpad._arrays.items import is_within
from jaxpad._ops.item_pad import pad_items
from jaxpad._ops.sizes import read_sizes
from jaxpad._plan.arguments import Amounts, Shape, lengths, rank_of
from jaxpad._plan.border import Modes, read_borders
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout, layout_for


@named
def pad(
    x: ArrayLike,
    sizes: Sizes,
    padding: Amounts,
    *,
    mode: Modes = "constant",
    value: ArrayLike = 0,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.pad` of each item. One that is cropped away gets size 0."""
    x = as_array("x", x)
    layout = layout_for(x.shape, "padding", padding, channels_first, channels=False)
    borders = read_borders(layout, padding, mode)
    return pad_items(x, read_sizes(sizes, layout), layout, borders, fill_value(value, x.dtype))


@named
def mask(sizes: Sizes, shape: Shape) -> jax.Array:
    """Bools of shape (*batch, *spatial), True within each item. Pools take them as `mask`.

    >>> jaxpad.ragged.mask([[1], [2]], (3,)).tolist()
    [[True, False, False], [True, True, False]]

    Args:
        sizes: Integers of shape (*batch, rank).
        shape: The stored spatial shape. The batch's may come before it.
    """
    given = as_positions("sizes", sizes).shape
    whole = lengths("shape", shape, rank_of("shape", shape), minimum=0)
    if not given or whole[: -given[-1]] not in ((), given[:-1]) or len(whole) < given[-1]:
        raise ArgumentValueError(
            f"shape {whole} does not fit sizes of shape {given}; give the stored length of each "
            "spatial axis, without the channels, and sizes of shape (*batch, rank)"
        )
    layout = Layout((*given[:-1], *whole[-given[-1] :], 1), given[-1], channels_first=False)
    return is_within(read_sizes(sizes, layout).sizes, layout.shape, layout.axes)[..., 0]
