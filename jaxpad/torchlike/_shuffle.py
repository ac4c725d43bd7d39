"""PyTorch's pixel shuffles."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import named
from jaxpad.torchlike._conventions import Layer, in_torch_words


@partial(named, x="input", block="upscale_factor")
def pixel_shuffle(
    input: ArrayLike, upscale_factor: int, *, channels_first: bool = True
) -> jax.Array:
    """`torch.nn.functional.pixel_shuffle`."""
    block = (integer("block", upscale_factor, minimum=1),) * 2
    return jaxpad.depth_to_space(input, block, order="crd", channels_first=channels_first)


@partial(named, x="input", block="downscale_factor")
def pixel_unshuffle(
    input: ArrayLike, downscale_factor: int, *, channels_first: bool = True
) -> jax.Array:
    """`torch.nn.functional.pixel_unshuffle`."""
    block = (integer("block", downscale_factor, minimum=1),) * 2
    return jaxpad.space_to_depth(input, block, order="crd", channels_first=channels_first)


class PixelShuffle(Layer):
    """`torch.nn.PixelShuffle`."""

    upscale_factor: int

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return pixel_shuffle(input, **self._arguments())


class PixelUnshuffle(Layer):
    """`torch.nn.PixelUnshuffle`."""

    downscale_factor: int

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return pixel_unshuffle(input, **self._arguments())
