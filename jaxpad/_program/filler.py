"""What to put in positions that are computed and then thrown away.

Those lie outside the grid in a tile, and after the item in a ragged batch. Their cotangent is zero.
So as long as their values and slopes are finite, they reach no gradient.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.dtypes import lowest
from jaxpad._program import calls
from jaxpad._program.graph import Node
from jaxpad._program.rebind import highest
from jaxpad._program.rules import RULES, pointwise

# These are finite, and have a finite slope, wherever their operands are finite.
_TAME = """
    abs add add_any asinh atan broadcast_in_dim ceil clamp complex conj convert_element_type copy
    cos device_put eq erf erfc floor ge gt imag is_finite jaxpad_affine jaxpad_with_value le
    logistic lt max min mul name ne neg real reduce_precision reshard result round select_n
    sharding_constraint sign sin square stop_gradient sub tanh"""


def harmless_value(node: Node, place: int) -> float | None:
    """For an operand of a pointwise node. None if any finite value will do."""
    operand = node.inputs[place]
    if RULES.get(node.name) is not pointwise or not jnp.issubdtype(operand.dtype, jnp.inexact):
        return None
    if node.name == "custom_call":
        assert node.equation
        return None if _is_tame(node.equation) else 0.5
    if _has_no_poles(node.name, node.params) or (node.name == "div" and place == 0):
        return None
    return 2 if node.name == "acosh" else 0.5


def _has_no_poles(name: str, params: Any) -> bool:
    return name in _TAME.split() or (name == "integer_pow" and params["y"] >= 0)


def _is_tame(equation: Any) -> bool:
    if (program := calls.inner_program(equation)) is None:
        return _has_no_poles(equation.primitive.name, equation.params)
    return all(map(_is_tame, calls.jaxpr_of(program).eqns))


def neutral_value(node: Node) -> Any:
    """The operand that a reduction, or a running one, is not changed by."""
    dtype, name = node.inputs[0].dtype, node.name
    if name.endswith(("max", "logsumexp")):
        return lowest(dtype)
    if name.endswith("min"):
        return highest(dtype)
    if name == "reduce_and":
        return ~np.zeros((), dtype)
    return np.array(name.endswith("prod")).astype(dtype)
