"""Flax's convolution for NNX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._flax import convolution as shared
from jaxpad._flax.module import hashable
from jaxpad._plan.arguments import Ints, Padding, switch
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import named

_DEFAULTS = inspect.signature(nnx.Conv.__init__).parameters


class Conv(nnx.Conv):
    """`flax.nnx.Conv`, with its arguments, parameters and initial values, on jaxpad.

    The added arguments `mode` and `channels_first` are described in `jaxpad.conv`. Called with
    `sizes`, it is `jaxpad.ragged.conv`, and returns (y, sizes).

    >>> from flax import nnx
    >>> layer = jaxpad.nnx.Conv(3, 5, (3, 3), strides=2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((8, 8, 3))).shape
    (4, 4, 5)
    """

    @partial(named, features="out_features")
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints | None = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: Ints | None = 1,
        kernel_dilation: Ints | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Callable[..., jax.Array] = _DEFAULTS["kernel_init"].default,
        bias_init: Callable[..., jax.Array] = _DEFAULTS["bias_init"].default,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: Callable[..., Any] = _DEFAULTS["promote_dtype"].default,
        preferred_element_type: DTypeLike | None = None,
        rngs: nnx.Rngs,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        mode: Modes = "constant",
        channels_first: bool = False,
    ) -> None:
        self.mode, self.channels_first = hashable((mode, channels_first))
        self.kernel_size = shared.read_kernel_size(kernel_size)
        self.feature_group_count = hashable(feature_group_count)
        self.dtype, self.param_dtype = dtype, param_dtype
        shared.check_dtypes(self)
        shared.kernel_shape(self, in_features, out_features)
        super().__init__(
            hashable(in_features),
            hashable(out_features),
            self.kernel_size,
            hashable(strides),
            padding=hashable(padding),
            input_dilation=hashable(input_dilation),
            kernel_dilation=hashable(kernel_dilation),
            feature_group_count=self.feature_group_count,
            use_bias=switch("use_bias", use_bias),
            mask=None if mask is None else as_array("mask", mask),
            dtype=dtype,
            param_dtype=param_dtype,
            precision=hashable(precision),
            kernel_init=kernel_init,
            bias_init=bias_init,
            conv_general_dilated=conv_general_dilated,
            promote_dtype=promote_dtype,
            preferred_element_type=preferred_element_type,
            rngs=rngs,
            kernel_metadata=kernel_metadata,
            bias_metadata=bias_metadata,
        )

    @overload  # type: ignore[override]
    def __call__(
        self, inputs: ArrayLike, sizes: None = None, *, out_sharding: Any = None
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, inputs: ArrayLike, sizes: Sizes, *, out_sharding: Any = None
    ) -> tuple[jax.Array, jax.Array]: ...
    @named
    def __call__(self, inputs: ArrayLike, sizes: Any = None, *, out_sharding: Any = None) -> Any:
        if isinstance(sizes, jax.P | jax.NamedSharding):  # Flax takes it in this place.
            sizes, out_sharding = None, sizes
        if self.conv_general_dilated is not lax.conv_general_dilated:
            shared.check_plain(self, sizes)
            return super().__call__(as_array("inputs", inputs), out_sharding)
        x, kernel, bias = operands(self, inputs)
        result = shared.convolve(self, x, kernel, bias, sizes)
        if out_sharding is None:
            return result
        if sizes is None:
            return jax.sharding.reshard(result, out_sharding)
        return jax.sharding.reshard(result[0], out_sharding), result[1]


def operands(layer: Any, inputs: ArrayLike) -> list[Any]:
    """The input, the kernel and the bias, in the layer's dtype."""
    x, kernel = as_array("inputs", inputs), shared.masked(layer, layer.kernel[...])
    bias = None if layer.bias is None else layer.bias[...]
    with jax.numpy_dtype_promotion("standard"):
        return layer.promote_dtype((x, kernel, bias), dtype=layer.dtype)
