"""Operations on each element alone."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._program.items import Item, ragged_dims
from jaxpad._program.read.graph import Fault, Link, Node, Program, Track, ancestors, scalar_behind
from jaxpad._program.rule import SUMS, Outside, Rule, moved, other_dims, rule_of

# Random operands show all that these do.
_RATIONAL = """
    add add_any complex conj convert_element_type copy custom device_put div imag integer_pow
    jaxpad_affine jaxpad_with_value mul neg real result sharding_constraint square stop_gradient
    sub"""
# These are finite, and have a finite slope, wherever their operands are finite.
_TAME = f"""{_RATIONAL}
    abs asinh atan ceil clamp cos eq erf erfc floor ge gt is_finite le logistic lt max min name ne
    reduce_precision round select_n sign sin tanh"""
_OTHERS = """
    acos acosh acospi and asin asinpi atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt clz cosh
    cospi digamma eq_to erf_inv exp exp2 exp2m1 expm1 fma fmuladd igamma igamma_grad_a igammac le_to
    lgamma log log1p log2 log2p1 lt_to mulhi nextafter not one_minus_square or polygamma polynomial
    population_count pow regularized_incomplete_beta rem rsqrt shift_left shift_right_arithmetic
    shift_right_logical sinh sinpi sqrt tan tanpi xor zeta"""
# Zero gives zero, whatever finite values the other operands hold.
_KEEP_ZERO = "abs convert_element_type copy mul neg square stop_gradient tanh"
_LINEAR = "add add_any broadcast_in_dim complex conj convert_element_type copy imag neg real sub"


class Pointwise(Rule):
    primitives, parameters = f"{_TAME} {_OTHERS}", None

    def link(self, node: Node, place: int, track: Track) -> Link:
        if len(node.inputs[place].shape) != len(node.shape):
            raise Fault(SUMS)
        return moved(track)

    def can_be_sampled(self, node: Node) -> bool:
        return node.name in _RATIONAL.split()

    def outside(self, node: Node, place: int) -> Outside | None:
        """Filler has a cotangent of zero, so it does no harm while its slopes are finite."""
        if not jnp.issubdtype(node.inputs[place].dtype, jnp.inexact):
            return None
        if node.name == "select_n":  # It must not choose a mask's infinity.
            is_chosen = any(map(_is_infinite, node.inputs[1:]))
            return Outside(is_for_gradients=True) if is_chosen else None
        if not self.has_poles(node) or (node.name == "div" and place == 0):
            return None
        is_an_exponent = node.name == "exp" and jnp.issubdtype(node.dtype, jnp.floating)
        value = -np.inf if is_an_exponent else 2 if node.name == "acosh" else 0.5
        return Outside(value, is_for_gradients=True)

    def has_poles(self, node: Node) -> bool:
        if node.name == "integer_pow":
            return node.params["y"] < 0
        return node.name == "div" or node.name not in _TAME.split()

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        factors = node.inputs if node.name in _KEEP_ZERO.split() else []
        factors = node.inputs[:1] if node.name == "div" else factors
        dims = ragged_dims(node.shape)
        has_zeros = any(a in item.clean and ragged_dims(a.shape) == dims for a in factors)
        if has_zeros or (node.name == "exp" and jnp.issubdtype(node.dtype, jnp.floating)):
            item.clean.add(node)
        return item.bind(node, operands)


class ShiftedExp(Pointwise):
    """`exp(x - shift)` for an item. Its `x` then has the very mask that a softmax's maximum has."""

    primitives, masks_items = "shifted_exp", True

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, shift), dims = node.inputs, ragged_dims(node.inputs[1].shape)
        hidden = item.filled(x, operands[0], -np.inf, other_dims(len(x.shape), dims))
        item.clean.add(node)
        return jnp.exp(hidden - item.filled(shift, operands[1], np.inf))


def _is_infinite(node: Node) -> bool:
    value = scalar_behind(node)
    return value is not None and not np.isfinite(value)


class Bits(Rule):
    """A cast between types of different widths adds or takes a last axis."""

    primitives, parameters = "bitcast_convert_type", "new_dtype"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if track.dim >= len(node.shape):
            raise Fault("joins neighbours on the axis into one number")
        return moved(track)

    def can_be_sampled(self, node: Node) -> bool:
        return False


def is_elementwise(program: Program) -> bool:
    """Whether all its arrays have one shape, and each element is computed alone."""
    shapes = {node.shape for node in (*program.arguments, *program.results)} - {()}
    return len(shapes) <= 1 and all(map(keeps_elements_apart, ancestors(program.results)))


def keeps_elements_apart(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return all(not each.shape for each in ancestors(node.inputs) if not each.inputs)
    is_a_scalar = not node.shape and not node.inputs
    return node.name == "input" or isinstance(rule_of(node), Pointwise) or is_a_scalar


def run_elementwise(program: Program, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """On arrays of any one shape, and scalars."""
    shape = max(map(jnp.shape, arrays), key=len)

    def for_piece(node: Node, operands: list[jax.Array]) -> jax.Array:
        if node.name == "broadcast_in_dim":
            return jnp.broadcast_to(operands[0], shape)
        return rule_of(node).compute(node, operands, node.params)

    return program.run(arrays, for_piece)


def is_linear(program: Program, variables: Sequence[Node]) -> bool:
    """For one that is elementwise."""
    linear = set(variables)
    for node in ancestors(program.results):
        varies = [operand in linear for operand in node.inputs]
        if not any(varies):
            continue
        terms = node.inputs[1:] if node.name == "select_n" else node.inputs
        is_a_sum = node.name in (*_LINEAR.split(), "select_n") and all(
            term in linear or scalar_behind(term) == 0 for term in terms
        )
        is_scaled = (node.name == "mul" and sum(varies) == 1) or (
            node.name == "div" and not varies[1]
        )
        if not (is_a_sum or is_scaled) or not jnp.issubdtype(node.dtype, jnp.inexact):
            return False
        linear.add(node)
    return True
