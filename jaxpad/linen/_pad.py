"""Padding modules."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import Sizes
from jaxpad._flax.module import Module
from jaxpad._ops.halo import is_mapped
from jaxpad._plan.arguments import Amounts, choice, integer, integers, is_sequence, rank_of
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import named


class Pad(Module):
    """`jaxpad.pad` as a module.

    >>> jaxpad.linen.Pad((1, 2), "reflect")(jnp.ones((8, 8, 3))).shape
    (10, 12, 3)
    """

    padding: Amounts
    mode: Modes = "constant"
    value: ArrayLike = 0
    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike, sizes: Sizes | None = None, *, key: Any = None) -> jax.Array:
        return jaxpad.pad(x, sizes=sizes, **self._arguments())


class HaloPad(Module):
    """`jaxpad.halo_pad` as a module, for use inside `jax.shard_map`. `init` works outside too."""

    padding: Amounts
    axis_names: Sequence[Hashable | None]
    mode: Modes = "constant"
    value: ArrayLike = 0
    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        if self.scope is not None and self.is_initializing() and not is_mapped(self.axis_names):
            return jaxpad.pad(x, **self._arguments("axis_names"))
        return jaxpad.halo_pad(x, **self._arguments())


class CausalPad(Module):
    """Pads the start of time.

    Followed by a VALID convolution of extent K and stride s, with `amount` from K - s to K - 1, it
    makes that convolution causal.

    >>> jaxpad.linen.CausalPad(2, mode="edge")(jnp.array([[1], [2], [3]]))[:, 0].tolist()
    [1, 1, 1, 2, 3]

    Attributes:
        amount: How many frames to add. With more spatial axes than time, a sequence: that number,
            and then the padding of each other axis.
        stride: That of the layer which follows. It does not change the result.
        mode: "constant" or "edge".
        value: What constant mode fills with.
    """

    amount: int | Amounts
    _: KW_ONLY
    stride: int = 1
    mode: str = "constant"
    value: ArrayLike = 0
    channels_first: bool = False

    @partial(named, padding="amount")
    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        given: Any = self.amount if is_sequence(self.amount) else [self.amount]
        rank_of("amount", given)
        amount = integer("amount", given[0], minimum=0)
        amounts = [(amount, 0), *given[1:]]
        mode = choice("mode", self.mode, ("constant", "edge", "replicate"))
        integers("stride", self.stride, 1)
        return jaxpad.pad(
            x, amounts, mode=mode, value=self.value, channels_first=self.channels_first
        )
