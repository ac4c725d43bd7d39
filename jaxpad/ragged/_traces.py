"""Traces a function of one item, at sizes that are ints or symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._accelerate.rewrite import suspended
from jaxpad._plan.layout import with_lengths
from jaxpad._program.derivatives import custom_of
from jaxpad._program.lengths.domain import Point
from jaxpad._program.lengths.length import Size, lengths_in
from jaxpad._program.read import nearest, scans
from jaxpad._program.read.graph import Node, Params, Program, Sources
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.gathers import as_a_slice
from jaxpad._program.spelling import Speller


class Traces:
    """`f` takes arrays of the `types` at most, whose spatial dimensions are the `dims`.

    Attributes:
        axes: For each of all the `dims`, the axis of a size that gives its length. Two share one
            if `f` needs them to be equal, as it does for a signal and its mask.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        types: Sequence[jax.ShapeDtypeStruct],
        dims: Sequence[Sequence[int]],
    ) -> None:
        self._f, self._types, self._dims = f, types, dims
        self.storage: Point = tuple(t.shape[dim] for t, own in zip(types, dims) for dim in own)
        self.axes = list(range(len(self.storage)))
        self.structure: Any = None  # Of the results.
        self._plain: dict[Point, Program | Exception] = {}
        if sum(map(bool, dims)) > 1:
            firsts, axes = np.unique(self._leaders(), return_inverse=True)
            self.axes = axes.tolist()
            self.storage, self._plain = tuple(self.storage[axis] for axis in firsts), {}

    def _leaders(self) -> list[int]:
        """For each axis, the first of those that can only be shortened together with it."""
        places = [place for own in self._dims for place in range(len(own))]
        kinds, leaders = list(zip(places, self.storage)), list(self.axes)

        def can_shorten(axes: Sequence[int]) -> bool:
            halves = ((axis, max(self.storage[axis] // 2, 2)) for axis in axes)
            return self.takes(with_lengths(self.storage, halves))

        for kind in dict.fromkeys(kinds):
            alike = [axis for axis, own in enumerate(kinds) if own == kind]
            if len(alike) > 1 and can_shorten(alike):
                bound = [axis for axis in alike if not can_shorten([axis])]
                leaders = [bound[0] if axis in bound else n for axis, n in enumerate(leaders)]
        return leaders

    def jaxpr(self, size: Sequence[Size]) -> ClosedJaxpr:
        lengths: Iterator[Any] = (size[axis] for axis in self.axes)
        types = [
            jax.ShapeDtypeStruct(with_lengths(t.shape, zip(own, lengths)), t.dtype)
            for t, own in zip(self._types, self._dims)
        ]
        trace = jax.make_jaxpr(lambda *arrays: self._f(*arrays), return_shape=True)
        with suspended(True):  # The whole batch is accelerated instead.
            program, types = trace(*types)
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
        if sliced := as_a_slice(node):
            return self.in_place_of(node, sliced, node.inputs[:1])
        if node.name in ("scan", "cond", "while"):
            if id(node.params) not in self._read:
                self._read[id(node.params)] = node.params, _with_graphs(node)
            node.params = self._read[id(node.params)][1]
        node = super().add(node)
        is_plain = not (rule_of(node).has_programs or lengths_in([node.shape, node.params]))
        node.is_known = node.is_known and is_plain
        return node

    def equations(self, equations: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        return scans.with_loops(equations)

    def keeps_resize(self, equation: JaxprEqn) -> bool:
        """Only one with no products is kept, as their order depends on the sizes."""
        return bool(nearest.divisions_in(equation))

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
    params = {"body": body, "roles": loop.roles, "length": loop.length, "reverse": loop.reverse}
    return params | {"is_a_tree": scans.stands_for_a_tree(loop)}
