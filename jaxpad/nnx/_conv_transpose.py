"""Flax's transposed convolution for NNX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.arguments import as_array
from jaxpad._flax import convolution as shared
from jaxpad._flax.module import hashable
from jaxpad._plan.arguments import Ints, Padding, switch
from jaxpad._plan.errors import named
from jaxpad.nnx._conv import operands

_DEFAULTS = inspect.signature(nnx.ConvTranspose.__init__).parameters


class ConvTranspose(nnx.Module):
    """`flax.nnx.ConvTranspose`, with its arguments, parameters and initial values, on jaxpad.

    Numeric `padding` crops the output, as in PyTorch. It and the added arguments
    `output_padding`, `feature_group_count` and `channels_first` are described in
    `jaxpad.conv_transpose`.

    >>> from flax import nnx
    >>> layer = jaxpad.nnx.ConvTranspose(3, 5, (4, 4), strides=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((8, 8, 3))).shape
    (16, 16, 5)
    """

    @partial(named, features="out_features")
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints | None = None,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Ints | None = None,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Callable[..., jax.Array] = _DEFAULTS["kernel_init"].default,
        bias_init: Callable[..., jax.Array] = _DEFAULTS["bias_init"].default,
        transpose_kernel: bool = False,
        promote_dtype: Callable[..., Any] = _DEFAULTS["promote_dtype"].default,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        output_padding: Ints = 0,
        feature_group_count: int = 1,
        channels_first: bool = False,
    ) -> None:
        self.in_features, self.out_features = hashable((in_features, out_features))
        self.kernel_size = shared.read_kernel_size(kernel_size)
        self.strides = hashable(strides)
        self.padding = hashable(padding)
        self.kernel_dilation = hashable(kernel_dilation)
        self.use_bias = switch("use_bias", use_bias)
        self.mask = None if mask is None else as_array("mask", mask)
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = hashable(precision)
        self.transpose_kernel = transpose_kernel
        self.promote_dtype = promote_dtype
        self.preferred_element_type = preferred_element_type
        self.output_padding = hashable(output_padding)
        self.feature_group_count = hashable(feature_group_count)
        self.channels_first = channels_first

        shared.check_dtypes(self)
        self.kernel_shape = shared.kernel_shape(self, in_features, out_features)
        kernel_init = shared.kernel_initializer(kernel_init, self.strides)
        kernel = kernel_init(rngs.params(), self.kernel_shape, param_dtype)
        self.kernel = nnx.Param(kernel, **kernel_metadata)
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), (self.out_features,), param_dtype)
            self.bias = nnx.Param(bias, **bias_metadata)

    @named
    def __call__(self, inputs: ArrayLike, output_size: Ints | None = None) -> jax.Array:
        x, kernel, bias = operands(self, inputs)
        return shared.upsample(self, x, kernel, bias, output_size)
