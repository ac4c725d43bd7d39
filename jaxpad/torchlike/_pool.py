"""PyTorch's max, average and power-average pooling."""

from __future__ import annotations

import math
from typing import Any, Generic, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._arrays.powers import power
from jaxpad._plan.arguments import Ints, flag, real
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.types import Flag, Indexed, No, Yes
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, sizes, window


def _geometry(
    rank: int, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints
) -> dict[str, Any]:
    size, step = window(rank, kernel_size, stride)
    amounts, gaps = sizes("padding", padding, rank, minimum=0), sizes("dilation", dilation, rank)
    most = tuple(((k - 1) * d + 1) // 2 for k, d in zip(size, gaps))
    if any(amount > allowed for amount, allowed in zip(amounts, most)):
        raise ArgumentValueError(
            f"padding {amounts} may be at most {most}, half the extent of kernel_size {size}"
        )
    return {"window_shape": size, "strides": step, "padding": amounts, "window_dilation": gaps}


def max_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_first: bool = True,
) -> Any:
    """The maxima, or with `return_indices` the maxima and their int32 indices."""
    x, _ = read_input(input, rank, channels_first)
    geometry = _geometry(rank, kernel_size, stride, padding, dilation)
    pool = (
        jaxpad.max_pool_with_indices if flag("return_indices", return_indices) else jaxpad.max_pool
    )
    return pool(x, **geometry, ceil_mode=ceil_mode, channels_first=channels_first)


def max_pool_with_indices(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    channels_first: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The maxima and their int32 indices, whatever `return_indices` says."""
    geometry = kernel_size, stride, padding, dilation, ceil_mode
    return max_pool(rank, input, *geometry, True, channels_first=channels_first)


def avg_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """The mean of each window. Integers give floats."""
    return jaxpad.avg_pool(
        read_input(input, rank, channels_first)[0],
        **_geometry(rank, kernel_size, stride, padding, 1),
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor=divisor_override,
        channels_first=channels_first,
    )


def avg_pool_without_divisor(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """The mean of each window. Integers give floats."""
    options = kernel_size, stride, padding, ceil_mode, count_include_pad
    return avg_pool(rank, input, *options, channels_first=channels_first)


def lp_pool(
    rank: int,
    input: ArrayLike,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """Not a true norm: it takes no absolute value, and scales a partial window up to full size."""
    x, _ = read_input(input, rank, channels_first)
    p = real("norm_type", norm_type)
    if p == 0 or math.isnan(p):
        raise ArgumentValueError(f"norm_type must be a number other than 0, got {p:g}")
    size, step = window(rank, kernel_size, stride)
    options: dict[str, Any] = {"ceil_mode": ceil_mode, "channels_first": channels_first}
    if p == math.inf:
        return jaxpad.lp_pool(x, size, step, p=p, **options)
    dtype = inexact(x.dtype)
    x = x.astype(accumulator(dtype))
    if p == -math.inf:
        return jaxpad.min_pool(jnp.where(x == 0, 0, abs(x)), size, step, **options).astype(dtype)
    total = jaxpad.avg_pool(power(x, p), size, step, **options) * float(math.prod(size))
    # PyTorch gives a sum of zero no gradient, even where the root has a finite one.
    return power(jnp.where(total == 0, 0, total), 1 / p).astype(dtype)


class _MaxPool(Layer, Generic[Flag]):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    dilation: Ints = 1
    return_indices: Flag = False  # type: ignore[assignment]
    ceil_mode: bool = False

    @overload
    def __call__(self: _MaxPool[No], input: ArrayLike, *, key: Any = None) -> jax.Array: ...
    @overload
    def __call__(self: _MaxPool[Yes], input: ArrayLike, *, key: Any = None) -> Indexed: ...
    @overload
    def __call__(
        self: _MaxPool[bool], input: ArrayLike, *, key: Any = None
    ) -> jax.Array | Indexed: ...
    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> Any:
        return max_pool(self._rank, input, **self._arguments())


class _AvgPool(Layer):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return avg_pool(self._rank, input, **self._arguments())


class _LPPool(Layer):
    norm_type: float
    kernel_size: Ints
    stride: Ints | None = None
    ceil_mode: bool = False

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return lp_pool(self._rank, input, **self._arguments())


class MaxPool1d(_MaxPool[Flag]):
    """`torch.nn.MaxPool1d`."""

    _rank = 1


class MaxPool2d(_MaxPool[Flag]):
    """`torch.nn.MaxPool2d`."""

    _rank = 2


class MaxPool3d(_MaxPool[Flag]):
    """`torch.nn.MaxPool3d`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`torch.nn.AvgPool1d`."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`torch.nn.AvgPool2d`."""

    divisor_override: int | None = None
    _rank = 2


class AvgPool3d(_AvgPool):
    """`torch.nn.AvgPool3d`."""

    divisor_override: int | None = None
    _rank = 3


class LPPool1d(_LPPool):
    """`torch.nn.LPPool1d`."""

    _rank = 1


class LPPool2d(_LPPool):
    """`torch.nn.LPPool2d`."""

    _rank = 2


class LPPool3d(_LPPool):
    """`torch.nn.LPPool3d`."""

    _rank = 3
