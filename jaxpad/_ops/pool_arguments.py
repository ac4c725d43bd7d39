"""The arguments that the pools have in common, read once."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import Ints, Padding, Shape, flag, on_host
from jaxpad._plan.bins import OutputSize, adaptive_regions
from jaxpad._plan.errors import ArgumentTypeError, arg
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.window import Window, check_windows, place_window, read_padding, unplaced_windows


class Pool(NamedTuple):
    x: jax.Array
    mask: jax.Array | None  # It has a channel axis of length 1.
    layout: Layout
    regions: tuple[Any, ...]  # Windows or bins, one for each axis.


def sliding_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None,
    padding: Padding,
    window_dilation: Ints,
    ceil_mode: bool,
    mask: ArrayLike | None,
    channels_first: bool,
) -> Pool:
    x = as_array("x", x)
    layout = layout_for(x.shape, "window_shape", window_shape, channels_first)
    windows = sliding(layout, window_shape, strides, padding, window_dilation, ceil_mode)
    return Pool(x, read_mask(mask, layout), layout, windows)


def sliding(
    layout: Layout,
    window_shape: Shape,
    strides: Ints | None,
    padding: Padding,
    window_dilation: Ints,
    ceil_mode: bool = False,
    *,
    may_be_empty: bool = False,
) -> tuple[Window, ...]:
    unplaced = unplaced_windows(layout, window_shape, strides, window_dilation)
    paddings, ceil = read_padding(padding, layout.rank), flag("ceil_mode", ceil_mode)
    windows = tuple(place_window(w, amount, ceil) for w, amount in zip(unplaced, paddings))
    check_windows(layout, windows, padding, may_be_empty=may_be_empty)
    return windows


def adaptive_pool(
    x: ArrayLike, output_size: OutputSize, mask: ArrayLike | None, channels_first: bool
) -> Pool:
    x, output_size = as_array("x", x), on_host(output_size)
    layout = layout_for(x.shape, "output_size", output_size, channels_first)
    return Pool(x, read_mask(mask, layout), layout, adaptive_regions(layout, output_size))


def check_ordered(x: jax.Array) -> None:
    if jnp.iscomplexobj(x):
        name = arg("x")
        raise ArgumentTypeError(
            f"{name} is {x.dtype}, which has no order; pool abs({name}) or {name}.real"
        )


def read_mask(mask: ArrayLike | None, layout: Layout) -> jax.Array | None:
    if mask is None:
        return None
    mask = as_array("mask", mask)
    if mask.dtype != jnp.bool_:
        raise ArgumentTypeError(
            f"mask must be bool, True where x is valid, got {mask.dtype}; use mask.astype(bool)"
        )
    expected = layout.batch + layout.spatial
    if mask.shape != expected:
        raise layout.error(
            f"mask has shape {mask.shape} but needs {expected}, that of x without its channels"
        )
    return jnp.expand_dims(mask, layout.channel_axis)
