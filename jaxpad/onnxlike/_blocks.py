"""ONNX's operators that rearrange blocks."""

from __future__ import annotations

import math

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._ops.patches import add_back, plan_patches
from jaxpad._plan.arguments import Shape, integers, rank_of
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad.onnxlike._conventions import Text, operator, per_axis_or, read_grid, read_pads, text


@operator(x="input", order="mode")
def DepthToSpace(input: ArrayLike, *, blocksize: int, mode: Text = "DCR") -> jax.Array:
    """Spreads each pixel's channels over a block of pixels."""
    x, layout = read_grid(input)
    return jaxpad.depth_to_space(
        x, [blocksize] * layout.rank, order=text(mode), channels_first=True
    )


@operator(x="input", order="mode")
def SpaceToDepth(input: ArrayLike, *, blocksize: int, mode: Text = "DCR") -> jax.Array:
    """The inverse of `DepthToSpace`."""
    x, layout = read_grid(input)
    return jaxpad.space_to_depth(
        x, [blocksize] * layout.rank, order=text(mode), channels_first=True
    )


@operator(x="the image", window_shape="block_shape", output_size="image_shape")
def Col2Im(
    input: ArrayLike,
    image_shape: Shape,
    block_shape: Shape,
    *,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """Adds blocks of shape (batch, channels · taps, blocks) onto an image."""
    x, rank = as_array("input", input), rank_of("image_shape", image_shape)
    spatial = integers("image_shape", image_shape, rank)
    window = integers("block_shape", block_shape, rank)
    if x.ndim != 3 or x.shape[1] % math.prod(window):
        raise ArgumentValueError(
            f"input of shape {x.shape} must be (batch, a multiple of {math.prod(window)}, blocks)"
        )
    layout = Layout((x.shape[0], x.shape[1] // math.prod(window), *spatial), rank, True)
    steps = per_axis_or(1, "strides", strides, rank)
    gaps = per_axis_or(1, "dilations", dilations, rank)
    windows = plan_patches(layout, window, steps, read_pads(pads, rank), gaps)
    counts = [r.count for r in windows]
    if x.shape[2] != math.prod(counts):
        raise ArgumentValueError(
            f"input of shape {x.shape} holds {x.shape[2]} blocks, but image_shape {spatial} has "
            f"{math.prod(counts)} with these strides, pads and dilations"
        )
    x = x.reshape(*layout.shape[:2], *window, *counts)
    return add_back(x, layout=layout, regions=windows, taps_first=True)
