"""The gradient of a bias. It is a primitive only because XLA sums columns slowly on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxpad._arrays.axes import add_along
from jaxpad._native import sums as native
from jaxpad._primitives.rules import bind, define, like


def channel_sums(x: jax.Array, axis: int, stacks: int) -> jax.Array:
    """Sums over all axes but the channels' `axis` and the first `stacks`."""
    return bind(_channel_sums_p, x, axis=axis, stacks=stacks)


def _stock(x: jax.Array, *, axis: int, stacks: int, **_: Any) -> jax.Array:
    return x.sum([other for other in range(stacks, x.ndim) if other != axis % x.ndim]).astype(
        x.dtype
    )


def _result_type(x: Any, *, axis: int, stacks: int) -> Any:
    return like(x, (*x.shape[:stacks], x.shape[axis]))


def _transpose(sums: jax.Array, x: Any, *, axis: int, stacks: int) -> list[jax.Array]:
    return [add_along(jnp.zeros_like(sums, shape=x.aval.shape), sums, axis)]


def _batch(_: Any, arrays: Any, axes: Any, *, axis: int, stacks: int) -> Any:
    if axes[0] is None:
        return channel_sums(arrays[0], axis, stacks), None
    return channel_sums(jnp.moveaxis(arrays[0], axes[0], 0), axis, stacks + 1), 0


_channel_sums_p = define("channel_sums", _result_type, _stock, native.channel_sums)
ad.deflinear2(_channel_sums_p, _transpose)
batching.fancy_primitive_batchers[_channel_sums_p] = _batch
