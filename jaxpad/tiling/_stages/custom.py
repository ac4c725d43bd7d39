"""Calls with a custom derivative that treat each element alone, as `relu` does."""

from collections.abc import Sequence
from typing import Any

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program import calls
from jaxpad._program.derivatives import first_not_linear, with_derivative
from jaxpad._program.elementwise import Program
from jaxpad._program.evaluate import compute
from jaxpad._program.graph import Node, Shape, ancestors
from jaxpad._program.rules import RULES, pointwise
from jaxpad._program.walk import Walk, argument


def _read(program: Any) -> Program:
    arguments = list(map(argument, calls.types_of(calls.jaxpr_of(program).invars)))
    return Program(arguments, Walk().call(program, arguments, ()))


def is_elementwise(program: Any) -> bool:
    arguments, results = _read(program)
    shapes = {node.shape for node in results}
    if len(shapes) != 1 or not shapes >= {node.shape for node in arguments if node.shape}:
        return False
    return all(map(_keeps_elements_apart, ancestors(results)))


def _keeps_elements_apart(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return not node.inputs[0].shape
    is_a_scalar_constant = not node.shape and not node.inputs
    return node.name == "input" or RULES.get(node.name) is pointwise or is_a_scalar_constant


def on_a_tile(node: Node, operands: Sequence[Any], shape: Shape) -> Any:
    assert node.equation
    count, is_backward = len(operands), calls.custom_derivative(node.equation) == "vjp"

    def run(program: Any, arrays: Sequence[Any], _: None) -> list[Any]:
        read = _read(program)
        changes = read.arguments[count:]
        if not is_elementwise(program):
            raise lost_derivative(node)
        if changes and is_backward and first_not_linear(read.results, changes):
            raise lost_derivative(node, "is not linear, so that the tiles' would not add up")
        return read.run(arrays, shape, compute)

    return with_derivative(node.equation, run, operands, None)[node.index]


def lost_derivative(call: Node, reason: str = "looks beyond each element") -> ArgumentValueError:
    error = ArgumentValueError(
        f"f cannot be differentiated in stages: {call.place} has a custom derivative that "
        f"{reason}; differentiate the whole call, or move the layer out of f"
    )
    error.function = "apply"
    return error
