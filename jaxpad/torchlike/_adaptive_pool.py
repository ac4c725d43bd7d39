"""PyTorch's adaptive pooling."""

from __future__ import annotations

from typing import Any, Generic, SupportsIndex, overload

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._plan.arguments import flag, per_axis
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.types import Flag, Indexed, No, Yes
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, unwrap


def adaptive_avg_pool(
    rank: int,
    input: ArrayLike,
    output_size: SupportsIndex | OutputSize,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """The mean of each bin. None in `output_size` keeps an axis."""
    x, _ = read_input(input, rank, channels_first)
    counts = per_axis("output_size", unwrap(output_size), rank)
    return jaxpad.adaptive_avg_pool(x, counts, channels_first=channels_first)


def adaptive_max_pool(
    rank: int,
    input: ArrayLike,
    output_size: SupportsIndex | OutputSize,
    return_indices: bool = False,
    *,
    channels_first: bool = True,
) -> Any:
    """The maximum of each bin, and with `return_indices` its int32 index."""
    x, _ = read_input(input, rank, channels_first)
    counts = per_axis("output_size", unwrap(output_size), rank)
    if flag("return_indices", return_indices):
        return jaxpad.adaptive_max_pool_with_indices(x, counts, channels_first=channels_first)
    return jaxpad.adaptive_max_pool(x, counts, channels_first=channels_first)


def adaptive_max_pool_with_indices(
    rank: int,
    input: ArrayLike,
    output_size: SupportsIndex | OutputSize,
    return_indices: bool = False,
    *,
    channels_first: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The maximum of each bin and its int32 index, whatever `return_indices` says."""
    return adaptive_max_pool(rank, input, output_size, True, channels_first=channels_first)


class _AdaptiveAvgPool(Layer):
    output_size: SupportsIndex | OutputSize

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return adaptive_avg_pool(self._rank, input, **self._arguments())


class _AdaptiveMaxPool(Layer, Generic[Flag]):
    output_size: SupportsIndex | OutputSize
    return_indices: Flag = False  # type: ignore[assignment]

    @overload
    def __call__(self: _AdaptiveMaxPool[No], input: ArrayLike, *, key: Any = None) -> jax.Array: ...
    @overload
    def __call__(self: _AdaptiveMaxPool[Yes], input: ArrayLike, *, key: Any = None) -> Indexed: ...
    @overload
    def __call__(
        self: _AdaptiveMaxPool[bool], input: ArrayLike, *, key: Any = None
    ) -> jax.Array | Indexed: ...
    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> Any:
        return adaptive_max_pool(self._rank, input, **self._arguments())


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`torch.nn.AdaptiveAvgPool1d`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`torch.nn.AdaptiveAvgPool2d`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`torch.nn.AdaptiveAvgPool3d`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool[Flag]):
    """`torch.nn.AdaptiveMaxPool1d`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool[Flag]):
    """`torch.nn.AdaptiveMaxPool2d`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool[Flag]):
    """`torch.nn.AdaptiveMaxPool3d`."""

    _rank = 3
