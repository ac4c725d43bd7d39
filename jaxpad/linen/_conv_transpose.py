"""Transposed convolution modules."""

from __future__ import annotations

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad import streaming
from jaxpad._flax import convolution as shared
from jaxpad._plan.arguments import Ints, Padding, choice, integers
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad.linen._conv import WithKernel


class _Base(WithKernel, nn.ConvTranspose):
    """Flax's fields, in its order and with its defaults, and three more."""

    # These take more spellings than Flax's do.
    strides: Ints | None = None  # type: ignore[assignment]
    padding: Padding = "SAME"  # type: ignore[assignment]
    kernel_dilation: Ints | None = None  # type: ignore[assignment]

    output_padding: Ints = 0
    feature_group_count: int = 1
    channels_first: bool = False


class ConvTranspose(_Base):
    """`flax.linen.ConvTranspose`, with its fields, parameters and initial values, on jaxpad.

    Numeric `padding` crops the output, as in PyTorch. It and the added fields `output_padding`,
    `feature_group_count` and `channels_first` are described in `jaxpad.conv_transpose`.

    >>> layer = jaxpad.linen.ConvTranspose(5, (4, 4), strides=2)
    >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((8, 8, 3)))
    >>> y.shape, variables["params"]["kernel"].shape
    ((16, 16, 5), (4, 4, 3, 5))
    """

    @nn.compact
    @named
    def __call__(self, inputs: ArrayLike, output_size: Ints | None = None) -> jax.Array:
        x, kernel, bias = self._operands(inputs)
        return shared.upsample(self, x, kernel, bias, output_size)


class StreamingConvTranspose(_Base):
    """A 1-D `ConvTranspose` with CAUSAL padding, run one chunk at a time.

    It has the same fields and parameters. Like a recurrent cell, it maps (carry, chunk) to
    (carry, output).

    >>> layer = jaxpad.linen.StreamingConvTranspose(5, 4, strides=2)
    >>> chunk = jnp.ones((1, 3, 8))
    >>> carry = layer.initialize_carry(chunk.shape)
    >>> (carry, y), variables = layer.init_with_output(jax.random.key(0), carry, chunk)
    >>> y.shape
    (1, 6, 5)
    """

    padding: str = "CAUSAL"

    @nn.nowrap
    @named
    def initialize_carry(self, input_shape: Sequence[int]) -> jax.Array:
        """The carry before the first chunk. The number of frames in `input_shape` is not used."""
        layout = self._layout(input_shape)
        sizes = shared.read_kernel_size(self.kernel_size)
        return streaming.initial_carry(
            jnp.zeros((*sizes, layout.channels, 1), self.param_dtype),
            layout.batch,
            stride=1 if self.strides is None else self.strides,
            kernel_dilation=1 if self.kernel_dilation is None else self.kernel_dilation,
            channels_first=self.channels_first,
        )

    @nn.compact
    @named
    def __call__(self, carry: ArrayLike, inputs: ArrayLike) -> tuple[jax.Array, jax.Array]:  # type: ignore[override]
        choice("padding", self.padding, ["CAUSAL"])
        if integers("output_padding", self.output_padding, 1, minimum=0) != (0,):
            raise ArgumentValueError(
                f"output_padding must be 0, as a stream has no end; got {self.output_padding}"
            )
        x, kernel, bias = self._operands(inputs)
        stride = 1 if self.strides is None else self.strides
        return streaming.conv_transpose(
            carry, x, kernel, stride=stride, bias=bias, **shared.shared_options(self)
        )
