"""The convolution module, and what the transposed ones share with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._flax import convolution as shared
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Ints, Padding, switch
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import named
from jaxpad._plan.layout import Layout, read_layout


class WithKernel(Module):
    """Makes the parameters from the fields of one of Flax's convolutions."""

    @nn.nowrap
    def _layout(self: Any, shape: Sequence[int]) -> Layout:
        sizes = shared.read_kernel_size(self.kernel_size)
        return read_layout(shape, len(sizes), self.channels_first, f"kernel_size {sizes}")

    @nn.nowrap
    def _operands(self: Any, inputs: ArrayLike) -> list[Any]:
        """The input, the kernel and the bias, in the layer's dtype."""
        x = as_array("inputs", inputs)
        shared.check_dtypes(self)
        shape = shared.kernel_shape(self, self._layout(x.shape).channels, self.features)
        initializer = self.kernel_init
        if isinstance(self, nn.ConvTranspose):
            initializer = shared.kernel_initializer(initializer, self.strides)
        kernel = shared.masked(self, self.param("kernel", initializer, shape, self.param_dtype))
        bias = None
        if switch("use_bias", self.use_bias):
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        with jax.numpy_dtype_promotion("standard"):
            return self.promote_dtype(x, kernel, bias, dtype=self.dtype)


class Conv(WithKernel, nn.Conv):
    """`flax.linen.Conv`, with its fields, parameters and initial values, on jaxpad.

    The added fields `mode` and `channels_first` are described in `jaxpad.conv`. Called with
    `sizes`, it is `jaxpad.ragged.conv`, and returns (y, sizes).

    >>> layer = jaxpad.linen.Conv(5, (3, 3), mode="reflect")
    >>> y, variables = layer.init_with_output(jax.random.key(0), jnp.ones((8, 8, 3)))
    >>> y.shape, variables["params"]["kernel"].shape
    ((8, 8, 5), (3, 3, 3, 5))
    """

    # These take more spellings than Flax's do.
    strides: Ints | None = 1  # type: ignore[assignment]
    padding: Padding = "SAME"  # type: ignore[assignment]
    kernel_dilation: Ints | None = 1  # type: ignore[assignment]

    mode: Modes = "constant"
    channels_first: bool = False

    @overload
    def __call__(self, inputs: ArrayLike, sizes: None = None) -> jax.Array: ...
    @overload
    def __call__(self, inputs: ArrayLike, sizes: Sizes) -> tuple[jax.Array, jax.Array]: ...
    @nn.compact
    @named
    def __call__(self, inputs: ArrayLike, sizes: Sizes | None = None) -> Any:
        if self.conv_general_dilated or self.conv_general_dilated_cls:
            shared.check_plain(self, sizes)
            return super().__call__(as_array("inputs", inputs))
        x, kernel, bias = self._operands(inputs)
        return shared.convolve(self, x, kernel, bias, sizes)
