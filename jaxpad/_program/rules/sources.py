"""Values that have no operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.powers import divided
from jaxpad._program.items import Item, fitted, ragged_dims
from jaxpad._program.lengths.domain import axes_of
from jaxpad._program.lengths.length import Monomial, at
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, Params, Shape, evaluate
from jaxpad._program.rule import Crossing, Rule, rule_of

_MOST_DENOMINATOR = 2**20  # Enough for six decimal places.
ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "div": np.divide,
    "mul": np.multiply,
    "sub": np.subtract,
}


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


class Exact(Rule):
    """Arithmetic on such numbers. NumPy does it for every size, unless they are of several axes.

    XLA would multiply by a reciprocal, or estimate that on a GPU. This moves ties, as of 21 / 7.
    """

    primitives, parameters = "exact", "axes number"

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if len(axes := node.params["axes"]) == 1:
            return item.tabulated(lambda sizes: _in_numpy(sizes, node, []), *axes)
        return evaluate([node.params["number"]], {}, partial(_in_jax, item))[0]


def _in_jax(item: Item, node: Node, operands: list[jax.Array]) -> jax.Array:
    if not operands:
        return rule_of(node).for_item(item, node)
    return divided(*operands) if node.name == "div" else compute(node, operands)


def _in_numpy(sizes: Sequence[np.ndarray], node: Node, operands: list[np.ndarray]) -> np.ndarray:
    if node.name == "exact":
        return evaluate([node.params["number"]], {}, partial(_in_numpy, sizes))[0]
    if node.name == "jaxpad_length":
        return _for_sizes(node.params["monomials"][0], sizes).astype(node.dtype)
    return np.asarray(ARITHMETIC[node.name](*operands) if operands else node.value, node.dtype)


def _for_sizes(monomial: Monomial, sizes: Sequence[np.ndarray]) -> np.ndarray:
    coefficient, powers = monomial
    return coefficient * np.prod([at(length, sizes) ** float(p) for length, p in powers], 0)


def _own(item: Item, monomial: Monomial) -> jax.Array:
    coefficient, powers = monomial
    if coefficient == 1 and [power for _, power in powers] == [1]:
        return jnp.asarray(item.own(powers[0][0]))
    if len(axes := axes_of(*(length for length, _ in powers))) == 1:  # It rounds as Python does.
        return item.tabulated(partial(_for_sizes, monomial), *axes)

    def product(sign: int) -> jax.Array | int:
        chosen = ((length, sign * power) for length, power in powers if sign * power > 0)
        return math.prod(jnp.asarray(item.own(length), float) ** power for length, power in chosen)

    # A float32 has no 0.7, so it is 7 / 10 here, and only the quotient is rounded.
    below = Fraction(float(coefficient)).limit_denominator(_MOST_DENOMINATOR).denominator
    return divided(jnp.asarray(coefficient * below * product(1), float), below * product(-1))
