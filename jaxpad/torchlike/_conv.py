"""PyTorch's convolution, and the parameters that the transposed one shares with it."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxpad._ops.conv import read_conv
from jaxpad._ops.kernels import forward_kernel, read_groups, read_kernel
from jaxpad._plan.arguments import Ints, choice, integer, switch
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._plan.limits import check_elements
from jaxpad._plan.types import TorchPaddingMode
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, sizes

_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def conv(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`weight` is (out, in / groups, *window), whichever layout the input has."""
    options = stride, padding, dilation, groups
    return _conv(rank, input, weight, bias, *options, "zeros", channels_first)


def _conv(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    padding_mode: str,
    channels_first: bool,
) -> jax.Array:
    (x, layout), weight = read_input(input, rank, channels_first), read_kernel("weight", weight)
    groups = read_groups("groups", groups, weight.shape[0], f"weight {weight.shape}")
    if weight.ndim != rank + 2 or weight.shape[1] * groups != layout.channels:
        raise layout.error(
            f"weight {weight.shape} does not fit {layout.channels} input channels; it must be "
            f"(out_channels, in_channels / groups) and then a {rank}-D window, "
            f"and groups is {groups}"
        )
    strides = sizes("stride", stride, rank)
    name = isinstance(padding, str) and choice("padding", padding, ("same", "valid"))
    if name == "same" and max(strides) > 1:
        raise ArgumentValueError(
            f"padding 'same' needs a stride of 1, got {stride!r}; give the padding as numbers"
        )
    call = read_conv(
        x,
        forward_kernel(weight),
        strides,
        name or sizes("padding", padding, rank, minimum=0),  # type: ignore[arg-type]
        bias=bias,
        mode=_MODES[choice("padding_mode", padding_mode, _MODES)],
        kernel_dilation=sizes("dilation", dilation, rank),
        feature_group_count=groups,
        channels_first=channels_first,
    )
    return call.with_outputs_first().run()


def check_weight_norm() -> None:
    """Flax does not show a layer its wrappers, so they are looked for among its callers."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    wrappers = [f.f_locals["self"] for f in frames if f.f_code.co_qualname == "WeightNorm.__call__"]
    filters = [getattr(wrapper, "variable_filter", None) for wrapper in wrappers]
    if filters and all(f == {"kernel"} or getattr(f, "key", None) == "kernel" for f in filters):
        raise ArgumentValueError(
            "WeightNorm looks for a parameter called 'kernel', and would do nothing to this "
            "layer's 'weight'; give it feature_axes=0 and variable_filter={'weight'}, or in NNX "
            "variable_filter=nnx.PathContains('weight')"
        )


class WithWeight(Layer):
    """The parameters are `weight` and `bias`, shaped and initialised as PyTorch's are."""

    in_channels: int
    out_channels: int
    kernel_size: Ints
    stride: Ints = 1

    _transposes: ClassVar[bool] = False

    @nn.nowrap
    def _parameters(self: Any, make: Callable[..., Any]) -> tuple[jax.Array, jax.Array | None]:
        """`make` takes a name, an initializer and a shape."""
        choice("padding_mode", self.padding_mode, ["zeros"] if self._transposes else _MODES)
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

        weight, has_bias = make("weight", uniform, shape), switch("bias", self.bias)
        return weight, make("bias", uniform, (self.out_channels,)) if has_bias else None

    @nn.nowrap
    def _weight_shape(self: Any) -> tuple[int, ...]:
        inputs = integer("in_channels", self.in_channels, minimum=1)
        outputs = integer("out_channels", self.out_channels, minimum=1)
        groups = read_groups("groups", self.groups, inputs, "in_channels")
        read_groups("groups", groups, outputs, "out_channels")
        first, second = (inputs, outputs) if self._transposes else (outputs, inputs)
        shape = (first, second // groups, *sizes("kernel_size", self.kernel_size, self._rank))
        check_elements(f"kernel_size {self.kernel_size}", shape)
        return shape

    @nn.nowrap
    def _parameter_dtype(self: Any) -> DTypeLike:
        dtype = jnp.float32 if self.dtype is None else self.dtype
        if not (isinstance(dtype, type | str | jnp.dtype) and jnp.issubdtype(dtype, jnp.inexact)):
            raise ArgumentTypeError(
                f"dtype must be a float or complex type such as jnp.float32, got {dtype!r}"
            )
        return dtype


class _Conv(WithWeight):
    padding: Ints | str = 0
    dilation: Ints = 1
    groups: int = 1
    bias: bool = True
    padding_mode: TorchPaddingMode | str = "zeros"
    device: Any = None
    dtype: DTypeLike | None = None

    @nn.compact
    @in_torch_words
    def __call__(self, input: ArrayLike) -> jax.Array:
        return self._convolve(input, *self._parameters(self.param))

    @nn.nowrap
    def _convolve(self, input: ArrayLike, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        check_weight_norm()
        options = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _conv(self._rank, input, weight, bias, *options, self.channels_first)


class Conv1d(_Conv):
    """`torch.nn.Conv1d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 1


class Conv2d(_Conv):
    """`torch.nn.Conv2d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 2


class Conv3d(_Conv):
    """`torch.nn.Conv3d`, with parameters `weight` and `bias` in PyTorch's layout."""

    _rank = 3
