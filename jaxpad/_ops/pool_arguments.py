"""The arguments that the pools have in common, read once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._engine.dtypes import as_array
from jaxpad._geometry.arguments import Ints, Padding, Shape, rank_of
from jaxpad._geometry.bins import Cells, OutputSize, adaptive_cells
from jaxpad._geometry.errors import ArgumentTypeError
from jaxpad._geometry.layout import Layout, read_layout
from jaxpad._geometry.window import pool_windows


class Pool(NamedTuple):
    x: jax.Array
    mask: jax.Array | None  # It has a channel axis of length 1.
    layout: Layout
    cells: tuple[Cells, ...]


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
    rank = rank_of("window_shape", window_shape)
    layout = read_layout(x.shape, rank, channels_first, f"window_shape {window_shape!r}")
    windows = pool_windows(layout, window_shape, strides, padding, window_dilation, ceil_mode)
    return Pool(x, _read_mask(mask, layout), layout, windows)


def adaptive_pool(
    x: ArrayLike, output_size: OutputSize, mask: ArrayLike | None, channels_first: bool
) -> Pool:
    x = as_array("x", x)
    rank = rank_of("output_size", output_size)
    layout = read_layout(x.shape, rank, channels_first, f"output_size {output_size!r}")
    return Pool(x, _read_mask(mask, layout), layout, adaptive_cells(layout, output_size))


def check_ordered(x: jax.Array) -> None:
    if jnp.iscomplexobj(x):
        raise ArgumentTypeError(f"x is {x.dtype}, which has no order; pool abs(x) or x.real")


def _read_mask(mask: ArrayLike | None, layout: Layout) -> jax.Array | None:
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
