"""PyTorch's transposed convolution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

import jaxpad
from jaxpad._ops.kernels import forward_kernel, read_groups, read_kernel
from jaxpad._plan.arguments import Ints, Shape, choice, flag, integer
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._plan.limits import check_elements
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, sizes, spatial_size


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


class _ConvTranspose(Layer):
    """The parameters are `weight` and `bias`, shaped and initialised as PyTorch's are."""

    in_channels: int
    out_channels: int
    kernel_size: Ints
    stride: Ints = 1
    padding: Ints = 0
    output_padding: Ints = 0
    groups: int = 1
    bias: bool = True
    dilation: Ints = 1
    padding_mode: str = "zeros"
    device: Any = None
    dtype: DTypeLike | None = None

    @nn.compact
    @in_torch_words
    def __call__(self, input: ArrayLike, output_size: Shape | None = None) -> jax.Array:
        return self._convolve(input, *self._parameters(self.param), output_size)

    @nn.nowrap
    def _parameters(self, make: Callable[..., Any]) -> tuple[jax.Array, jax.Array | None]:
        """`make` takes a name, an initializer and a shape."""
        choice("padding_mode", self.padding_mode, ["zeros"])
        if self.device is not None:
            raise ArgumentValueError(
                f"device must be None, got {self.device!r}; move parameters with jax.device_put"
            )
        shape, dtype = self._weight_shape(), self._parameter_dtype()
        bound = 1 / math.sqrt(math.prod(shape[1:]))

        def uniform(key: jax.Array, shape: Sequence[int]) -> jax.Array:
            if jnp.issubdtype(dtype, jnp.floating):
                return jax.random.uniform(key, shape, dtype, -bound, bound)
            parts = jax.random.uniform(key, (2, *shape), jnp.finfo(dtype).dtype, -bound, bound)
            return jax.lax.complex(*parts)

        weight, has_bias = make("weight", uniform, shape), flag("bias", self.bias)
        return weight, make("bias", uniform, (self.out_channels,)) if has_bias else None

    @nn.nowrap
    def _convolve(
        self, input: ArrayLike, weight: jax.Array, bias: jax.Array | None, output_size: Shape | None
    ) -> jax.Array:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _conv_transpose(
            self._rank, input, weight, bias, *options, output_size, self.channels_first
        )

    @nn.nowrap
    def _weight_shape(self) -> tuple[int, ...]:
        inputs = integer("in_channels", self.in_channels, minimum=1)
        outputs = integer("out_channels", self.out_channels, minimum=1)
        groups = read_groups("groups", self.groups, inputs, "in_channels")
        read_groups("groups", groups, outputs, "out_channels")
        shape = (inputs, outputs // groups, *sizes("kernel_size", self.kernel_size, self._rank))
        check_elements(f"kernel_size {self.kernel_size}", shape)
        return shape

    @nn.nowrap
    def _parameter_dtype(self) -> DTypeLike:
        dtype = jnp.float32 if self.dtype is None else self.dtype
        if not (isinstance(dtype, type | str | jnp.dtype) and jnp.issubdtype(dtype, jnp.inexact)):
            raise ArgumentTypeError(
                f"dtype must be a float or complex type such as jnp.float32, got {dtype!r}"
            )
        return dtype


class ConvTranspose1d(_ConvTranspose):
    """`torch.nn.ConvTranspose1d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`torch.nn.ConvTranspose2d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`torch.nn.ConvTranspose3d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 3
