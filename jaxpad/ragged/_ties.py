"""Makes an item's arithmetic on its lengths round as a plain trace's does, so that ties agree.

There the lengths are constants. XLA divides two of those exactly. It divides an array by one
through its reciprocal, and may join that to the next factor.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import numpy as np

from jaxpad._program.derivatives import nodes_in
from jaxpad._program.lengths.domain import axes_of
from jaxpad._program.lengths.length import lengths_in
from jaxpad._program.read import nearest
from jaxpad._program.read.graph import Node, Program
from jaxpad._program.read.walk import constant
from jaxpad._program.rules.sources import ARITHMETIC

_MOST_STEPS = 8
_FLOATS = np.float32, np.float64


def keep_ties(program: Program) -> None:
    of_the_data, arrays = set[Node](), list[Node]()
    for node in nodes_in(program):
        if node.name == "input" or not of_the_data.isdisjoint(node.inputs):
            of_the_data.add(node)
        elif node.dtype in _FLOATS and node.shape:
            arrays.append(node)
        elif node.name == "div" and (exact := _exact(replace(node))):
            vars(node).update(vars(exact))
    for node in reversed(arrays):  # So each finds the ones before it as they were traced.
        x, factors = _scaled(node)
        if factors and (exact := _exact(reduce(_product, factors))):
            inputs = [x, replace(exact, order=x.order)]
            vars(node).update(name="mul", inputs=inputs, params={}, equation=None)


def _scaled(node: Node) -> tuple[Node, list[Node]]:
    """An array, and the factors by which the node is its multiple, as for those of `linspace`."""
    orders = {"div": [node.inputs], "mul": [node.inputs, node.inputs[::-1]]}
    for x, operand in orders.get(node.name, ()):
        number = operand
        while number.name in ("broadcast_in_dim", "reshape"):
            number = number.inputs[0]
        if x.shape != node.shape or _axes_behind(number) is None:
            continue
        if node.name == "div":
            reciprocal = Node("div", (), node.dtype, [constant(node.dtype.type(1)), number])
            number = _exact(reciprocal) or reciprocal
        source, earlier = _scaled(x)
        # Newer releases join only a factor that is spread first, as the ends of `linspace` are.
        if not earlier or not (operand.shape or nearest.xla_joins_factors()):
            return x, [number]
        if (x.name, node.name) == ("div", "mul"):  # XLA joins these two first.
            return source, [*earlier[:-1], _product(earlier[-1], number)]
        return source, [*earlier, number]
    return node, []


def _product(first: Node, second: Node) -> Node:
    return Node("mul", (), first.dtype, [first, second])


def _exact(number: Node) -> Node | None:
    """For one that follows from the sizes."""
    if not (axes := _axes_behind(number)):
        return None
    params = {"axes": axes, "number": number}
    return Node("exact", (), number.dtype, params=params, order=number.order)


def _axes_behind(node: Node, steps: int = _MOST_STEPS) -> frozenset[int] | None:
    """None unless it is a number that NumPy can compute from the sizes, in so many steps."""
    if node.name == "exact":
        return node.params["axes"]
    if node.shape or (node.name == "div" and node.dtype not in _FLOATS):
        return None
    if node.name == "jaxpad_length" or (node.name == "constant" and node.is_known):
        return axes_of(*lengths_in(node.params))
    if node.name not in ARITHMETIC or not steps:
        return None
    parts = [_axes_behind(operand, steps - 1) for operand in node.inputs]
    return None if None in parts else frozenset().union(*filter(None, parts))
