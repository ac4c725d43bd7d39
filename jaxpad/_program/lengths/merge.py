"""The second source of lengths: plain traces at several sizes, merged into one program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jaxpad._plan.resampling import Resampling
from jaxpad._program.derivatives import Custom
from jaxpad._program.lengths.domain import Domain
from jaxpad._program.lengths.fit import NO_FORMULA, Fit
from jaxpad._program.lengths.length import Length, Monomial, Size, fields_of, is_a_plan, lengths_in
from jaxpad._program.lengths.twins import DIFFERS, are_alike, has_same_form, in_step
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Node, Params, Program, Shape, ancestors
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.resampling import for_any_length

Row = tuple[Node, ...]  # What stands for one node in each of the traces.
_AXES = "axes", "axis", "broadcast_dimensions", "dimension", "dimension_numbers", "permutation"
_MOST_NUMBERS = 16  # In an array whose entries are explained one by one, as indices are.


def lined_up(programs: Sequence[Program]) -> dict[Row, list[Row]]:
    """Each row with those of its operands, which come before it. A `Fault` if there are none."""
    if len({(len(p.arguments), len(p.results)) for p in programs}) > 1:
        raise Fault(DIFFERS, programs[0].results[0])
    rows: dict[Row, list[Row]] = {row: [] for row in zip(*(p.arguments for p in programs))}
    waiting = [(row, row[0]) for row in zip(*(p.results for p in programs))]
    while waiting:
        row, reader = waiting.pop()
        if row not in rows:
            nodes = in_step(row)
            is_alike = all(
                has_same_form(nodes[0], n) and _axes(n) == _axes(nodes[0]) for n in nodes
            )
            if not is_alike or nodes[0].name == "input":
                raise Fault(DIFFERS, nodes[0]).at(reader)
            rows[row] = list(zip(*(node.inputs for node in nodes)))
            waiting += [(operands, nodes[0]) for operands in rows[row]]
    ordered: dict[Row, list[Row]] = {}
    for row in sorted(rows, key=lambda row: sum(node.order for node in row)):
        # An idle pad borrows its fill from another trace, which may have been made later.
        fills = [operand for operand in rows[row] if operand not in ordered]
        ordered |= {each: rows[each] for each in (*_with_operands(fills, rows), row)}
    return ordered


def _with_operands(chosen: list[Row], rows: dict[Row, list[Row]]) -> list[Row]:
    return [each for row in chosen for each in (*_with_operands(rows[row], rows), row)]


def _axes(node: Node) -> list[object]:
    """`einsum` orders them by their lengths, and a resize leaves out one that keeps its length."""
    planned = [plan.axis for plan in node.params.get("stencils", ())]
    return [planned, *(node.params.get(name) for name in _AXES)]


def require_fitting_shapes(program: Program, domain: Domain) -> None:
    """JAX's own rules for shapes check the formulas, and leave only the sizes at which they fit."""
    seen = set()
    for node in ancestors(program.results):
        shapes = [each.shape for each in (node, *node.inputs)]
        key = node.name, *(length.key for length in lengths_in([shapes, node.params]))
        if node.inputs and key[1:] and key not in seen and not rule_of(node).has_programs:
            seen.add(key)
            # Each way leaves out more sizes. JAX also compares lengths that need not be equal.
            ways = (False, False), (True, False), (True, True)
            if not any(_fits(node, domain, *way) for way in ways):
                raise Fault(NO_FORMULA, node)
    domain.is_open = False


def _fits(node: Node, domain: Domain, is_open: bool, follows_the_witness: bool) -> bool:
    domain.is_open, domain.follows_the_witness = is_open, follows_the_witness
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in node.inputs]
    try:
        return jax.eval_shape(partial(compute, node), types).shape == node.shape
    except (TypeError, ValueError, InconclusiveDimensionOperation):
        return False


def merged(programs: Sequence[Program], fit: Fit) -> Program:
    nodes: dict[Row, Node] = {}
    shared: dict[tuple[int, ...], Node] = {}  # The first result of each equation.
    rows = lined_up(programs)
    for row, operands in rows.items():
        each = in_step(row)
        try:
            sibling = shared.get(equation := tuple(id(node.inputs) for node in row))
            is_a_sibling = (
                sibling and sibling.name == each[0].name and sibling.index != each[0].index
            )
            inputs = sibling.inputs if sibling and is_a_sibling else [nodes[r] for r in operands]
            nodes[row] = shared[equation] = _Merger(fit, inputs).node(each)
        except Fault as fault:
            reader = next((other[0] for other, own in rows.items() if row in own), each[0])
            raise fault.at(each[0]).at(reader) from None
    return Program(*([nodes[row] for row in zip(*column)] for column in zip(*programs)))


class _Merger:
    """For one node. What it has explained so far is near what follows."""

    def __init__(self, fit: Fit, inputs: list[Node]) -> None:
        self.fit, self.inputs = fit, inputs
        self.near = {n.key: n for n in lengths_in([operand.shape for operand in inputs])}

    def node(self, each: Sequence[Node]) -> Node:
        first = each[0]
        try:
            shape: Shape = self.value([node.shape for node in each])
        except Fault:  # It may be a sum of its parameters, which are near once they are explained.
            self.value([node.params for node in each])
            shape = self.value([node.shape for node in each])
        self.fit.learn(math.prod(lengths_in(shape)))  # type: ignore[arg-type]
        if first.name == "constant":
            return self._constant(each, shape)
        params: Params = self.value([node.params for node in each])
        is_known = first.is_known and all(operand.is_known for operand in self.inputs)
        is_known = is_known and not lengths_in([shape, params])
        changes = {"shape": shape, "inputs": self.inputs, "params": params, "is_known": is_known}
        return _renewed(first, **changes)

    def value(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, Program):
            return merged(values, self.fit)
        if isinstance(first, Custom):
            return self._custom(values)
        if all(isinstance(value, int | np.integer) for value in values):
            return first if len(set(values)) == 1 else self._integer(values)
        if any(type(value) is not type(first) for value in values):
            raise Fault(DIFFERS)
        if isinstance(first, dict) and all(value.keys() == first.keys() for value in values):
            return {name: self.value([value[name] for value in values]) for name in first}
        if type(first) in (tuple, list) and len(set(map(len, values))) == 1:
            return type(first)(map(self.value, zip(*values)))
        if all(are_alike(first, value) for value in values[1:]):
            return first
        if isinstance(first, Resampling):
            length, count = (
                self.value([getattr(p, n) for p in values]) for n in ("length", "count")
            )
            return for_any_length(values, length, count)
        if is_a_plan(first):
            return type(first)(**self.value(list(map(fields_of, values))))
        raise Fault(DIFFERS)

    def _integer(self, values: Sequence[int]) -> Size:
        size = self.fit.integer(values, list(self.near.values()))
        if isinstance(size, Length):
            self.near[size.key] = size
        return size

    def _custom(self, each: Sequence[Custom[Program]]) -> Custom[Program]:
        """Its rules are traced only if it is differentiated."""
        return replace(
            each[0],
            body=merged([custom.body for custom in each], self.fit),
            rule=cache(lambda *part: merged([custom.rule(*part) for custom in each], self.fit)),
        )

    def _constant(self, each: Sequence[Node], shape: Shape) -> Node:
        first = each[0]
        if all(are_alike(first, node) for node in each[1:]):
            return _renewed(first)
        if not all(node.is_known for node in each):
            raise Fault(DIFFERS)
        arrays = [np.asarray(node.value) for node in each]
        if lengths_in(shape):
            return self._cut_from_the_largest(first, arrays, shape)
        if arrays[0].size > _MOST_NUMBERS:
            raise Fault(NO_FORMULA)
        return self._numbers(np.reshape(arrays, (len(arrays), -1)).T, shape, first.dtype)

    def _numbers(self, entries: np.ndarray, shape: Shape, dtype: np.dtype) -> Node:
        if not np.isfinite(entries).all() or np.iscomplexobj(entries):
            raise Fault(NO_FORMULA)
        monomials = tuple(
            self.fit.number(own.astype(float), _rounding(dtype))
            if len(set(own)) > 1
            else Monomial(own[0].item(), ())
            for own in entries
        )
        return Node("jaxpad_length", shape, dtype, params={"monomials": monomials})

    def _cut_from_the_largest(self, first: Node, arrays: list[np.ndarray], shape: Shape) -> Node:
        """As NumPy's positions and masks are. They may be shifted or scaled by the length too."""
        largest = max(arrays, key=np.size)
        needed = [self.fit.domain.extremes(length)[1] for length in shape]
        corners = [largest[*map(slice, array.shape)] for array in arrays]
        is_enough = all(n <= room for n, room in zip(needed, largest.shape))
        table = _renewed(first, shape=shape, value=largest, is_known=False)
        if is_enough and all(map(np.array_equal, corners, arrays)):
            return table
        for name in ("add", "mul") if is_enough and first.dtype != bool else ():
            combine, solve = (np.add, np.subtract) if name == "add" else (np.multiply, np.divide)
            with np.errstate(all="ignore"):
                numbers = np.array([solve(a.flat[-1], c.flat[-1]) for a, c in zip(arrays, corners)])
                made = map(combine, corners, numbers)
                if all(np.allclose(a, b, _rounding(first.dtype), 0) for a, b in zip(made, arrays)):
                    inputs = [table, self._numbers(numbers[None], (), first.dtype)]
                    return Node(name, shape, first.dtype, inputs)
        raise Fault(
            "uses an array that was made for one length, outside JAX", way_out="make it with jnp"
        )


def _renewed(node: Node, **changes: Any) -> Node:
    """With a later place in the order."""
    return replace(node, order=Node("", (), node.dtype).order, **changes)


def _rounding(dtype: np.dtype) -> float:
    return 4 * float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0
