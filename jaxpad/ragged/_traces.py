"""Traces a function of one item, at sizes that are ints or symbols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._accelerate.rewrite import suspended
from jaxpad._plan.layout import with_lengths
from jaxpad._program.derivatives import custom_of
from jaxpad._program.lengths.domain import Point
from jaxpad._program.lengths.length import lengths_in
from jaxpad._program.read.graph import Node, Params, Program, Sources
from jaxpad._program.rule import rule_of
from jaxpad._program.spelling import Speller


class Traces:
    """`item` has the type of the largest one, and `dims` its spatial dimensions."""

    def __init__(
        self, f: Callable[[jax.Array], Any], item: jax.ShapeDtypeStruct, dims: Sequence[int]
    ) -> None:
        self._f, self._item, self._dims = f, item, dims
        self.storage: Point = tuple(item.shape[dim] for dim in dims)
        self.structure: Any = None  # Of the results.
        self._plain: dict[Point, Program | Exception] = {}

    def jaxpr(self, size: Sequence[Any]) -> ClosedJaxpr:
        shape = with_lengths(self._item.shape, zip(self._dims, size))
        trace = jax.make_jaxpr(lambda x: self._f(x), return_shape=True)
        with suspended(True):  # The whole batch is accelerated instead.
            program, types = trace(jax.ShapeDtypeStruct(shape, self._item.dtype))
        self.structure = self.structure or jax.tree.structure(types)
        if jax.tree.structure(types) != self.structure:
            raise ValueError("its results are another tree")
        return program

    def plain(self, size: Point) -> Program | Exception:
        """The exception is what the function raised."""
        if size not in self._plain:
            try:
                jaxpr = self.jaxpr(size)
            except Exception as error:  # A function may refuse a size in any way.
                self._plain[size] = error
            else:
                self._plain[size] = read(jaxpr)
        return self._plain[size]

    def takes(self, size: Point) -> bool:
        return isinstance(self.plain(size), Program)


def read(jaxpr: ClosedJaxpr, sources: Sources = ()) -> Program:
    return _Reader().program(jaxpr, sources)


class _Reader(Speller):
    """Loops, branches and custom calls stay nodes, which hold their programs as graphs."""

    def __init__(self) -> None:
        super().__init__()
        self._read: dict[int, tuple[Params, Params]] = {}  # By the id of the first, which is kept.

    def add(self, node: Node) -> Node:
        is_a_reshape = node.name == "reshape" and not node.params["dimensions"]
        if is_a_reshape and node.shape == node.inputs[0].shape:  # JAX drops it only for ints.
            return node.inputs[0]
        if node.name in ("scan", "cond", "while"):
            if id(node.params) not in self._read:
                self._read[id(node.params)] = node.params, _with_graphs(node)
            node.params = self._read[id(node.params)][1]
        node = super().add(node)
        is_plain = not (rule_of(node).has_programs or lengths_in([node.shape, node.params]))
        node.is_known = node.is_known and is_plain
        return node

    def custom_call(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        custom = custom_of(equation, body, lambda jaxpr: read(jaxpr, here))
        return self.nodes("custom_call", equation, inputs, {"custom": custom}, here)


def _with_graphs(node: Node) -> Params:
    params, here = node.params, node.sources
    if node.name == "cond":
        return {"branches": tuple(read(branch, here) for branch in params["branches"])}
    if node.name == "while":
        return params | {name: read(params[name], here) for name in ("cond_jaxpr", "body_jaxpr")}
    loop = params["loop"]
    body = _Reader().body(loop, node.inputs, here)
    return {"body": body, "roles": loop.roles, "length": loop.length, "reverse": loop.reverse}
