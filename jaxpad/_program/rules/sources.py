"""Values that have no operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._program.items import Item, fitted, ragged_dims
from jaxpad._program.lengths.domain import axes_of
from jaxpad._program.lengths.length import Monomial, at
from jaxpad._program.read.graph import Node, Params, Shape
from jaxpad._program.rule import Crossing, Rule


class Constant(Rule):
    primitives = "constant input"

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        is_cut = ragged_dims(node.shape)
        return (
            jnp.asarray(fitted(node.value, item.stored(node.shape), np)) if is_cut else node.value
        )


class Empty(Rule):
    primitives, parameters = "empty", None

    def for_piece(
        self,
        node: Node,
        operands: Sequence[jax.Array],
        shape: Shape,
        crossings: Sequence[Crossing] = (),
    ) -> jax.Array:
        return jnp.zeros(shape, node.dtype)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        return jnp.zeros(item.stored(node.shape), node.dtype)


class Iota(Rule):
    primitives, parameters = "iota", "dimension dtype shape"

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        return node.params | {"shape": shape}


class Lengths(Rule):
    """Numbers that follow from an item's size."""

    primitives, parameters = "jaxpad_length", "for_a_double monomials"

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        numbers = [_own(item, monomial).astype(node.dtype) for monomial in node.params["monomials"]]
        return jnp.stack(numbers).reshape(node.shape) if node.shape else numbers[0]


def _own(item: Item, monomial: Monomial) -> jax.Array:
    coefficient, powers = monomial
    if coefficient == 1 and [power for _, power in powers] == [1]:
        return jnp.asarray(item.own(powers[0][0]))
    if len(axes := axes_of(*(length for length, _ in powers))) == 1:  # It rounds as Python does.
        return item.tabulated(
            lambda sizes: coefficient * np.prod([at(n, sizes) ** float(p) for n, p in powers], 0),
            *axes,
        )

    def product(sign: int) -> jax.Array | int:
        chosen = ((length, sign * power) for length, power in powers if sign * power > 0)
        return math.prod(jnp.asarray(item.own(length), float) ** power for length, power in chosen)

    return jnp.asarray(coefficient * product(1) / product(-1))  # So a whole ratio is exact.
