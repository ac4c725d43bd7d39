"""Pooling modules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Generic, overload

import flax.linen as nn
import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._flax.module import Module, next_key
from jaxpad._plan.arguments import Ints, Padding, Shape, flag
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.errors import named
from jaxpad._plan.types import Flag, Indexed, No, Yes


class _SlidingPool(Module):
    window_shape: Shape
    strides: Ints | None = None
    padding: Padding = "VALID"
    window_dilation: Ints = 1
    ceil_mode: bool = False
    _: KW_ONLY
    channels_first: bool = False

    @nn.nowrap
    def _pool(self, pool: Callable[..., Any], x: ArrayLike, mask: ArrayLike | None) -> Any:
        return pool(x, mask=mask, **self._arguments("return_indices"))


class MaxPool(_SlidingPool, Generic[Flag]):
    """`jaxpad.max_pool` as a module. With `return_indices` it gives (values, indices).

    >>> jaxpad.linen.MaxPool((2, 2), 2)(jnp.ones((8, 8, 3))).shape
    (4, 4, 3)
    """

    return_indices: Flag = False  # type: ignore[assignment]

    @overload
    def __call__(
        self: MaxPool[No], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array: ...
    @overload
    def __call__(
        self: MaxPool[Yes], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> Indexed: ...
    @overload
    def __call__(
        self: MaxPool[bool], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array | Indexed: ...
    @named
    def __call__(self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None) -> Any:
        with_indices = flag("return_indices", self.return_indices)
        pool = jaxpad.max_pool_with_indices if with_indices else jaxpad.max_pool
        return self._pool(pool, x, mask)


class MinPool(_SlidingPool):
    """`jaxpad.min_pool` as a module."""

    @named
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array:
        return self._pool(jaxpad.min_pool, x, mask)


class AvgPool(_SlidingPool):
    """`jaxpad.avg_pool` as a module."""

    count_include_pad: bool = True
    divisor: float | None = None

    @named
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array:
        return self._pool(jaxpad.avg_pool, x, mask)


class LPPool(_SlidingPool):
    """`jaxpad.lp_pool` as a module."""

    p: float = 2

    @named
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array:
        return self._pool(jaxpad.lp_pool, x, mask)


class MaxUnpool(Module):
    """`jaxpad.max_unpool` as a module."""

    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike, indices: ArrayLike, output_size: Shape) -> jax.Array:
        return jaxpad.max_unpool(x, indices, output_size, **self._arguments())


class AdaptiveAvgPool(Module):
    """`jaxpad.adaptive_avg_pool` as a module."""

    output_size: OutputSize
    _: KW_ONLY
    channels_first: bool = False

    @named
    def __call__(
        self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array:
        return jaxpad.adaptive_avg_pool(x, mask=mask, **self._arguments())


class AdaptiveMaxPool(Module, Generic[Flag]):
    """`jaxpad.adaptive_max_pool` as a module. With `return_indices` it gives (values, indices)."""

    output_size: OutputSize
    return_indices: Flag = False  # type: ignore[assignment]
    _: KW_ONLY
    channels_first: bool = False

    @overload
    def __call__(
        self: AdaptiveMaxPool[No], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array: ...
    @overload
    def __call__(
        self: AdaptiveMaxPool[Yes], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> Indexed: ...
    @overload
    def __call__(
        self: AdaptiveMaxPool[bool], x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None
    ) -> jax.Array | Indexed: ...
    @named
    def __call__(self, x: ArrayLike, mask: ArrayLike | None = None, *, key: Any = None) -> Any:
        with_indices = flag("return_indices", self.return_indices)
        pool = jaxpad.adaptive_max_pool_with_indices if with_indices else jaxpad.adaptive_max_pool
        return pool(x, mask=mask, **self._arguments("return_indices"))


class FractionalMaxPool(Module, Generic[Flag]):
    """`jaxpad.fractional_max_pool` as a module. With `return_indices` it gives (values, indices).

    It draws from the RNG stream `rng_collection`, linen's or that of NNX's `rngs`, unless the
    call has a `key`.
    """

    window_shape: Shape
    output_size: Ints
    return_indices: Flag = False  # type: ignore[assignment]
    _: KW_ONLY
    channels_first: bool = False
    rng_collection: str = "dropout"

    @overload
    def __call__(
        self: FractionalMaxPool[No], x: ArrayLike, *, key: jax.Array | None = None, rngs: Any = None
    ) -> jax.Array: ...
    @overload
    def __call__(
        self: FractionalMaxPool[Yes],
        x: ArrayLike,
        *,
        key: jax.Array | None = None,
        rngs: Any = None,
    ) -> Indexed: ...
    @overload
    def __call__(
        self: FractionalMaxPool[bool],
        x: ArrayLike,
        *,
        key: jax.Array | None = None,
        rngs: Any = None,
    ) -> jax.Array | Indexed: ...
    @named
    def __call__(self, x: ArrayLike, *, key: jax.Array | None = None, rngs: Any = None) -> Any:
        pooled = jaxpad.fractional_max_pool_with_indices(
            next_key(self, self.rng_collection, key, rngs),
            x,
            **self._arguments("return_indices", "rng_collection"),
        )
        return pooled if flag("return_indices", self.return_indices) else pooled[0]
