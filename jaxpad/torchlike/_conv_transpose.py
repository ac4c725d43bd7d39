"""PyTorch's transposed convolution."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike, DTypeLike

import jaxpad
from jaxpad._ops.kernels import forward_kernel, read_groups, read_kernel
from jaxpad._plan.arguments import Ints, Shape
from jaxpad._plan.types import TorchPaddingMode
from jaxpad.torchlike._conv import WithWeight, check_weight_norm
from jaxpad.torchlike._conventions import in_torch_words, read_input, sizes, spatial_size


def conv_transpose(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`weight` is (in, out / groups, *window), whichever layout the input has."""
    options = stride, padding, output_padding, groups, dilation
    return _conv_transpose(rank, input, weight, bias, *options, None, channels_first)


def _conv_transpose(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    output_size: Shape | None,
    channels_first: bool,
) -> jax.Array:
    (x, layout), weight = read_input(input, rank, channels_first), read_kernel("weight", weight)
    if weight.ndim != rank + 2 or weight.shape[0] != layout.channels:
        raise layout.error(
            f"weight {weight.shape} does not fit {layout.channels} input channels; it must be "
            f"(in_channels, out_channels / groups) and then a {rank}-D window"
        )
    return jaxpad.conv_transpose(
        x,
        forward_kernel(weight),
        sizes("stride", stride, rank),
        sizes("padding", padding, rank, minimum=0),
        bias=bias,
        output_padding=sizes("output_padding", output_padding, rank, minimum=0),
        output_size=None if output_size is None else spatial_size(output_size, layout),
        kernel_dilation=sizes("dilation", dilation, rank),
        feature_group_count=read_groups(
            "groups", groups, weight.shape[0], f"weight {weight.shape}"
        ),
        transpose_kernel=True,
        channels_first=channels_first,
    )


class _ConvTranspose(WithWeight):
    padding: Ints = 0
    output_padding: Ints = 0
    groups: int = 1
    bias: bool = True
    dilation: Ints = 1
    padding_mode: TorchPaddingMode | str = "zeros"
    device: Any = None
    dtype: DTypeLike | None = None

    _transposes = True

    @nn.compact
    @in_torch_words
    def __call__(self, input: ArrayLike, output_size: Shape | None = None) -> jax.Array:
        return self._convolve(input, *self._parameters(self.param), output_size)

    @nn.nowrap
    def _convolve(
        self, input: ArrayLike, weight: jax.Array, bias: jax.Array | None, output_size: Shape | None
    ) -> jax.Array:
        check_weight_norm()
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _conv_transpose(
            self._rank, input, weight, bias, *options, output_size, self.channels_first
        )


class ConvTranspose1d(_ConvTranspose):
    """`torch.nn.ConvTranspose1d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`torch.nn.ConvTranspose2d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`torch.nn.ConvTranspose3d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 3
