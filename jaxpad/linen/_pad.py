"""Padding modules."""

from collections.abc import Hashable, Sequence

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Amounts
from jaxpad._plan.errors import named


class Pad(Module):
    """`jaxpad.pad` as a module.

    >>> jaxpad.linen.Pad((1, 2), "reflect")(jnp.ones((8, 8, 3))).shape
    (10, 12, 3)
    """

    padding: Amounts
    mode: str | Sequence[str] = "constant"
    value: ArrayLike = 0
    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike, sizes: ArrayLike | None = None) -> jax.Array:
        return jaxpad.pad(x, sizes=sizes, **self._arguments())


class HaloPad(Module):
    """`jaxpad.halo_pad` as a module, for use inside `jax.shard_map`."""

    padding: Amounts
    axis_names: Sequence[Hashable | None]
    mode: str | Sequence[str] = "constant"
    value: ArrayLike = 0
    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike) -> jax.Array:
        return jaxpad.halo_pad(x, **self._arguments())
