"""Calls with a custom derivative that stay one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax

from jaxpad._program.derivatives import Arrays, Custom, with_derivative
from jaxpad._program.items import Item
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Node, Params, Program, ancestors
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.pointwise import Pointwise, run_elementwise

_RECTIFIERS = {"relu": jax.nn.relu, "relu6": jax.nn.relu6}


class CustomCall(Pointwise):
    """For an item it may be any call. For a chunk or a tile it is elementwise, as `relu` is."""

    primitives, has_programs = "custom_call", True

    def has_poles(self, node: Node) -> bool:
        rules = ((rule_of(each), each) for each in ancestors(node.params["custom"].body.results))
        return any(isinstance(rule, Pointwise) and rule.has_poles(each) for rule, each in rules)

    def compute(self, node: Node, operands: Sequence[jax.Array], params: Params) -> jax.Array:
        def run(program: Program, arrays: Arrays, _: None) -> Arrays:
            return run_elementwise(program, arrays)

        return with_derivative(params["custom"], run, operands, None)[node.index]

    def all_for_item(self, item: Item, node: Node, operands: Sequence[jax.Array]) -> Arrays:
        custom: Custom[Program] = node.params["custom"]
        domain, count = item.domain, len(operands)
        if rectifier := _rectifier(node):  # `accelerate` could not fuse it if it took the sizes.
            return [rectifier(*operands)]

        def run(program: Program, arrays: Arrays, sizes: Arrays) -> Arrays:
            own = Item(domain, sizes)
            results = own.run(program, arrays)
            # A custom VJP need not give zero for a cotangent of zero.
            is_a_pullback = not custom.is_forward and len(arrays) > count
            return list(map(own.filled, program.results, results)) if is_a_pullback else results

        return with_derivative(custom, run, operands, list(item.sizes))


def _rectifier(node: Node) -> Callable[..., jax.Array] | None:
    """JAX's own that the node calls, unless a user has given that another derivative."""
    program = node.equation and calls.inner_program(node.equation)
    if not program or any(map(calls.custom_derivative, calls.jaxpr_of(program).eqns)):
        return None
    return next((f for name, f in _RECTIFIERS.items() if calls.comes_from(program, name)), None)
