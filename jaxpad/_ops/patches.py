"""Copying windows out of a grid, and adding them back."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._ops.borders import inner, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.pool_arguments import sliding
from jaxpad._plan.arguments import Ints, Padding, Shape, flag, lengths, rank_of
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import check_elements
from jaxpad._plan.patches import unfolded_shape
from jaxpad._plan.window import Window
from jaxpad._primitives import patches as primitives


@named
def unfold(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    channels_first: bool = False,
) -> jax.Array:
    """Every window of a pool, as an array of shape (*batch, *windows, *window_shape, channels).

    The arguments are those of `max_pool`, and padding holds zeros. With `channels_first` the
    result is (*batch, channels, *windows, *window_shape).

    >>> jaxpad.unfold(jnp.array([[1], [2], [3], [4]]), (3,))[..., 0].tolist()
    [[1, 2, 3], [2, 3, 4]]
    """
    x = as_array("x", x)
    layout = layout_for(x.shape, "window_shape", window_shape, channels_first)
    regions = plan_patches(layout, window_shape, strides, padding, window_dilation)
    return copy_out(x, layout=layout, regions=regions, taps_first=False)


@named
def fold(
    patches: ArrayLike,
    output_size: Shape,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    window_dilation: Ints = 1,
    channels_first: bool = False,
) -> jax.Array:
    """Adds each patch back where `unfold` took it from. It is the adjoint of `unfold`.

    >>> jaxpad.fold(jaxpad.unfold(jnp.ones((4, 1), int), (3,)), (4,))[:, 0].tolist()
    [1, 2, 2, 1]

    Args:
        patches: An array of shape (*batch, *windows, *window_shape, channels).
        output_size: The spatial shape before unfolding.
        strides, padding, window_dilation, channels_first: As they were for `unfold`.
    """
    patches, rank = as_array("patches", patches), rank_of("output_size", output_size)
    sizes, first = lengths("output_size", output_size, rank), flag("channels_first", channels_first)
    if patches.ndim < 2 * rank + 1:
        raise ArgumentValueError(
            f"patches of shape {patches.shape} needs {2 * rank + 1} axes or more for output_size "
            f"{sizes}: the windows, their taps and the channels"
        )
    batch, item = patches.shape[: -2 * rank - 1], patches.shape[-2 * rank - 1 :]
    shape = (*batch, item[0], *sizes) if first else (*batch, *sizes, item[-1])
    layout = Layout(shape, rank, first)
    taps = item[-rank:] if first else item[rank:-1]
    regions = plan_patches(layout, taps, strides, padding, window_dilation)
    if patches.shape != (expected := unfolded_shape(shape, inner(regions), False)):
        raise ArgumentValueError(
            f"patches has shape {patches.shape}, but unfolding output_size {sizes} with strides "
            f"{strides} and padding {padding!r} gives {expected}; pass the arguments of unfold"
        )
    return add_back(patches, layout=layout, regions=regions, taps_first=False)


def plan_patches(layout: Layout, *geometry: Any) -> tuple[Window, ...]:
    regions = sliding(layout, *geometry, may_be_empty=True)
    shape = unfolded_shape(layout.shape, inner(regions), False)
    check_elements(f"{arg('window_shape')} {geometry[0]!r}", shape)
    check_elements(f"{arg('output_size')} {layout.spatial}", layout.shape)
    return regions


@compiled()
def copy_out(
    x: jax.Array, *, layout: Layout, regions: tuple[Window, ...], taps_first: bool
) -> jax.Array:
    return primitives.unfold(surround(x, regions), inner(regions), taps_first)


@compiled()
def add_back(
    x: jax.Array, *, layout: Layout, regions: tuple[Window, ...], taps_first: bool
) -> jax.Array:
    return surround(primitives.fold(x, inner(regions), taps_first), regions, transposed=True)
