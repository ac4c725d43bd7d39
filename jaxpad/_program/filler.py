"""What to put in positions that are computed and then thrown away.

Those lie outside the grid in a tile, and after the item in a ragged batch. Their cotangent is zero.
So as long as their values and slopes are finite, they reach no gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.dtypes import highest, lowest
from jaxpad._program import calls
from jaxpad._program.evaluate import value_of
from jaxpad._program.graph import Fault, Node
from jaxpad._program.rules import RULES, pointwise

_NEUTRAL: dict[Callable[[np.dtype], np.ndarray], str] = {
    partial(np.zeros, ()): "add cumsum dot_general jaxpad_moments reduce_or reduce_sum reduce_xor",
    partial(np.ones, ()): "cumprod mul reduce_prod",
    lambda dtype: ~np.zeros((), dtype): "reduce_and",
    lowest: "argmax cumlogsumexp cummax jaxpad_window_max reduce_max reduce_window_max",
    highest: "argmin cummin reduce_min reduce_window_min",
}
_NEUTRAL_OF = {name: value for value, names in _NEUTRAL.items() for name in names.split()}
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


def neutral_value(node: Node) -> np.ndarray:
    """The operand that a reduction, or a running one, is not changed by."""
    return _NEUTRAL_OF[node.name](node.inputs[0].dtype)


def fill_of(node: Node, operands: Sequence[Any]) -> Any:
    """What a window's constant border holds."""
    if node.name == "reduce_window" and (name := _sum_or_product(node)):
        return _NEUTRAL_OF[name](node.dtype)  # XLA counts the initial value once.
    if node.name in ("pad", "reduce_window"):
        return operands[1]
    return neutral_value(node) if node.name in _NEUTRAL_OF else 0


def check_fill(node: Node) -> None:
    """Raises for a window whose border holds nothing that could be written out."""
    if node.name != "reduce_window" or _sum_or_product(node):
        return
    if len(node.inputs) > 2:
        raise Fault("slides over several arrays at once")
    if node.inputs[1].is_known:
        initial = value_of(node.inputs[1])
        with jax.core.eval_context():
            reducer = node.params["jaxpr"], node.params["consts"]
            if jax.core.eval_jaxpr(*reducer, initial, initial)[0] != initial:
                raise Fault(
                    f"starts from {initial}, which changes its result",
                    way_out="start from a neutral value, and combine the other with the result",
                )


def _sum_or_product(node: Node) -> str | None:
    names = [equation.primitive.name for equation in node.params["jaxpr"].eqns]
    return names[0] if names in (["add"], ["mul"]) else None
