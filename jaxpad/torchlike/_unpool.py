"""PyTorch's max unpooling."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._plan.arguments import Ints, Shape
from jaxpad.torchlike._conventions import (
    Layer,
    in_torch_words,
    read_input,
    sizes,
    spatial_size,
    window,
)


def max_unpool(
    rank: int,
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Shape | None = None,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """An index out of range writes nothing, as it cannot raise an error under `jit`."""
    x, layout = read_input(input, rank, channels_first)
    size, step = window(rank, kernel_size, stride)
    amounts = sizes("padding", padding, rank, minimum=0)
    usual = [(n - 1) * s + k - 2 * p for n, s, k, p in zip(layout.spatial, step, size, amounts)]
    lengths = tuple(usual) if output_size is None else spatial_size(output_size, layout)
    low, high = zip(*((n - s + 1, n + s - 1) for n, s in zip(usual, step)))
    if not all(least <= n <= most for least, n, most in zip(low, lengths, high)):
        raise layout.error(
            f"output_size {lengths} is out of reach: with kernel_size {size}, stride {step} and "
            f"padding {amounts} it ranges from {low} to {high}"
        )
    return jaxpad.max_unpool(x, indices, lengths, channels_first=channels_first)


class _MaxUnpool(Layer):
    kernel_size: Ints
    stride: Ints | None = None
    padding: Ints = 0

    @in_torch_words
    def __call__(
        self, input: ArrayLike, indices: ArrayLike, output_size: Shape | None = None
    ) -> jax.Array:
        return max_unpool(self._rank, input, indices, output_size=output_size, **self._arguments())


class MaxUnpool1d(_MaxUnpool):
    """`torch.nn.MaxUnpool1d`."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """`torch.nn.MaxUnpool2d`."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """`torch.nn.MaxUnpool3d`."""

    _rank = 3
