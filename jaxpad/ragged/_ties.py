"""Makes an item's arithmetic on its lengths round as a plain trace's does, so that ties agree.

There the lengths are constants. XLA divides two of those exactly. It divides an array by one
through its reciprocal, and may join that to the next factor.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from jaxpad._program.lengths.domain import axes_of
from jaxpad._program.lengths.length import lengths_in
from jaxpad._program.read import nearest
from jaxpad._program.read.graph import Node, Program
from jaxpad._program.read.walk import constant
from jaxpad._program.rules.sources import ARITHMETIC
from jaxpad.ragged._savings import nodes_in

_MOST_STEPS = 8


def keep_ties(program: Program) -> None:
    of_the_data = set[Node]()
    for node in nodes_in(program):
        if node.name == "input" or not of_the_data.isdisjoint(node.inputs):
            of_the_data.add(node)
        elif node.dtype == np.float32 and (changed := _rounded_alike(node)):
            vars(node).update(vars(changed))


def _rounded_alike(node: Node) -> Node | None:
    """For a quotient of numbers, or for positions that are scaled, as those of `linspace` are."""
    if not node.shape:
        return _as_a_table(replace(node)) if node.name == "div" else None
    x, factor = _scaled(node)
    if not (table := factor and _as_a_table(factor)):
        return None
    inputs = [x, replace(table, order=x.order)]
    return replace(node, name="mul", inputs=inputs, params={}, equation=None)


def _scaled(node: Node) -> tuple[Node, Node | None]:
    """An array, and the number by which the node is its multiple."""
    orders = {"div": [node.inputs], "mul": [node.inputs, node.inputs[::-1]]}
    for x, operand in orders.get(node.name, ()):
        number = operand
        while number.name in ("broadcast_in_dim", "reshape"):
            number = number.inputs[0]
        if x.shape != node.shape or _axes_behind(number) is None:
            continue
        if node.name == "div":
            number = Node("div", (), node.dtype, [constant(np.float32(1)), number])
        source, earlier = _scaled(x)
        # Newer releases join only a factor that is spread first, as the ends of `linspace` are.
        if earlier and (operand.shape or nearest.xla_joins_factors()):
            return source, Node("mul", (), node.dtype, [earlier, number])
        return x, number
    return node, None


def _as_a_table(number: Node) -> Node | None:
    """For one that follows from the size on one axis."""
    if len(axes := _axes_behind(number) or ()) != 1:
        return None
    params = {"axis": min(axes), "number": number}
    return Node("tabulated", (), number.dtype, params=params, order=number.order)


def _axes_behind(node: Node, steps: int = _MOST_STEPS) -> frozenset[int] | None:
    """None unless it is a number that NumPy can compute from the sizes, in so many steps."""
    if node.name == "tabulated":
        return frozenset([node.params["axis"]])
    if node.shape or (node.name == "div" and node.dtype != np.float32):
        return None
    if node.name == "jaxpad_length" or (node.name == "constant" and node.is_known):
        return axes_of(*lengths_in(node.params))
    if node.name not in ARITHMETIC or not steps:
        return None
    parts = [_axes_behind(operand, steps - 1) for operand in node.inputs]
    return None if None in parts else frozenset().union(*filter(None, parts))
