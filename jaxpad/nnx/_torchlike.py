"""PyTorch's convolutions for NNX."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxpad import torchlike
from jaxpad._plan.arguments import Ints, Shape
from jaxpad._plan.types import TorchPaddingMode
from jaxpad.torchlike._conventions import in_torch_words, sizes


class _WithWeight(nnx.Module):
    _linen: ClassVar[Any]

    def _build(self, fields: tuple[Any, ...], rngs: nnx.Rngs, **options: Any) -> None:
        self.layer = self._linen(*fields, **options, parent=None)
        arrays = self.layer._parameters(lambda _, init, shape: init(rngs.params(), shape))
        self.weight = nnx.Param(arrays[0])
        self.bias = nnx.data(None if arrays[1] is None else nnx.Param(arrays[1]))

    # PyTorch's attributes, with a size for each axis as it has them.
    in_channels = property(lambda self: self.layer.in_channels)
    out_channels = property(lambda self: self.layer.out_channels)
    groups = property(lambda self: self.layer.groups)
    padding_mode = property(lambda self: self.layer.padding_mode)
    transposed = property(lambda self: self.layer._transposes)
    kernel_size = property(lambda self: self._per_axis("kernel_size"))
    stride = property(lambda self: self._per_axis("stride"))
    dilation = property(lambda self: self._per_axis("dilation"))
    padding = property(lambda self: self._per_axis("padding"))
    output_padding = property(lambda self: self._per_axis("output_padding"))

    def _per_axis(self, name: str) -> tuple[int, ...] | str:
        value = getattr(self.layer, name, 0)
        return value if isinstance(value, str) else sizes(name, value, self.layer._rank, minimum=0)

    def _convolve(self, input: ArrayLike, *options: Any) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        return self.layer._convolve(input, self.weight[...], bias, *options)


class _Conv(_WithWeight):
    @in_torch_words
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: TorchPaddingMode | str = "zeros",
        device: None = None,
        dtype: DTypeLike | None = None,
        *,
        rngs: nnx.Rngs,
        channels_first: bool = True,
    ) -> None:
        fields = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        self._build((*fields, padding_mode, device, dtype), rngs, channels_first=channels_first)

    @in_torch_words
    def __call__(self, input: ArrayLike) -> jax.Array:
        return self._convolve(input)


class _ConvTranspose(_WithWeight):
    @in_torch_words
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: TorchPaddingMode | str = "zeros",
        device: None = None,
        dtype: DTypeLike | None = None,
        *,
        rngs: nnx.Rngs,
        channels_first: bool = True,
        name: str | None = None,
    ) -> None:
        geometry = in_channels, out_channels, kernel_size, stride, padding, output_padding
        fields = *geometry, groups, bias, dilation, padding_mode, device, dtype
        self._build(fields, rngs, channels_first=channels_first, name=name)

    @in_torch_words
    def __call__(self, input: ArrayLike, output_size: Shape | None = None) -> jax.Array:
        return self._convolve(input, output_size)


class Conv1d(_Conv):
    """`torchlike.Conv1d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.Conv1d


class Conv2d(_Conv):
    """`torchlike.Conv2d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.Conv2d


class Conv3d(_Conv):
    """`torchlike.Conv3d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.Conv3d


class ConvTranspose1d(_ConvTranspose):
    """`torchlike.ConvTranspose1d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose1d


class ConvTranspose2d(_ConvTranspose):
    """`torchlike.ConvTranspose2d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose2d


class ConvTranspose3d(_ConvTranspose):
    """`torchlike.ConvTranspose3d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose3d
