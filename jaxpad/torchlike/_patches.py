"""PyTorch's unfold and fold. Its patches are (batch, channels · taps, windows)."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import merge_axes
from jaxpad._ops.patches import add_back, copy_out, plan_patches
from jaxpad._plan.arguments import Ints, flag
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.window import Window
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, sizes


@in_torch_words
def unfold(
    input: ArrayLike,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.unfold`. With `channels_first=False` the result's last two axes swap."""
    x, layout = read_input(input, 2, channels_first)
    windows = _plan(layout, kernel_size, dilation, padding, stride)
    patches = copy_out(x, layout=layout, regions=windows, taps_first=layout.channels_first)
    if layout.channels_first:
        return merge_axes(merge_axes(patches, [-2, -1]), [-4, -2])
    return merge_axes(merge_axes(jnp.moveaxis(patches, -1, -3), [-3, -1]), [-3, -2])


@in_torch_words
def fold(
    input: ArrayLike,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.fold`, the adjoint of `unfold` in either layout."""
    x, first = as_array("input", input), flag("channels_first", channels_first)
    spatial, window = sizes("output_size", output_size, 2), sizes("kernel_size", kernel_size, 2)
    if x.ndim not in (2, 3):
        raise ArgumentValueError(f"input of shape {x.shape} needs 3 axes, or 2 without a batch")
    batch, (depth, given) = x.shape[:-2], x.shape[-2:] if first else x.shape[:-3:-1]
    channels, rest = divmod(depth, math.prod(window))
    item = (channels, *spatial) if first else (*spatial, channels)
    layout = Layout((*batch, *item), 2, first)
    windows = _plan(layout, kernel_size, dilation, padding, stride)
    counts = [r.count for r in windows]
    if rest != 0 or given != math.prod(counts):
        raise ArgumentValueError(
            f"input of shape {x.shape} holds {given} patches of {depth} entries, but output_size "
            f"{spatial} has {math.prod(counts)} of a multiple of {math.prod(window)}; pass the "
            "arguments of unfold"
        )
    if first:
        x = x.reshape(*batch, channels, *window, *counts)
    else:
        x = jnp.moveaxis(x.reshape(*batch, *counts, channels, *window), -3, -1)
    return add_back(x, layout=layout, regions=windows, taps_first=first)


def _plan(
    layout: Layout, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> tuple[Window, ...]:
    return plan_patches(
        layout,
        sizes("kernel_size", kernel_size, 2),
        sizes("stride", stride, 2),
        sizes("padding", padding, 2, minimum=0),
        sizes("dilation", dilation, 2),
    )


class Unfold(Layer):
    """`torch.nn.Unfold`."""

    kernel_size: Ints
    dilation: Ints = 1
    padding: Ints = 0
    stride: Ints = 1

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return unfold(input, **self._arguments())


class Fold(Layer):
    """`torch.nn.Fold`."""

    output_size: Ints
    kernel_size: Ints
    dilation: Ints = 1
    padding: Ints = 0
    stride: Ints = 1

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return fold(input, **self._arguments())
