"""Checks a program of lengths against a plain trace at one size.

JAX spells a program differently for a symbol, for an int, and for a length of 1. Where the two
differ, both spellings are computed from the same random values. That settles it only for the kinds
of operation that `can_be_sampled`, so all others must be the same in both, and in the same order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.lax import Precision

from jaxpad._plan.convolution import Convolution
from jaxpad._program.derivatives import Arrays, programs_in
from jaxpad._program.items import Item, fitted
from jaxpad._program.lengths.domain import Domain, Point
from jaxpad._program.lengths.length import Atom, Values, at, substituted
from jaxpad._program.lengths.twins import are_alike
from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, Params, Program, Shape, ancestors, evaluate
from jaxpad._program.read.structure import Structure, compiled
from jaxpad._program.read.walk import Walk
from jaxpad._program.rule import rule_of

Pair = tuple[Node, Node]  # Ours, which has the lengths, and that of the plain trace.
_MOST_MISSES = 4  # Operations in a row that may differ, before the two spellings meet again.


def first_difference(ours: Program, domain: Domain, size: Point, theirs: Program) -> Node | None:
    return _Check(domain, size).programs(ours, theirs)


class _Check:
    def __init__(self, domain: Domain, size: Point) -> None:
        self._domain, self._size = domain, size
        self._found: dict[Atom, Values] = {}
        self._live: set[Node] = set()  # Made from what is traced.
        self._twins: dict[Node, Node] = {}  # Both ways, of those that agree.
        self._misses: dict[Pair, list[Node]] = {}  # Empty if they agree.
        self._verdicts: dict[tuple[Structure, Structure], bool] = {}

    def programs(self, ours: Program, theirs: Program) -> Node | None:
        if list(map(len, ours)) != list(map(len, theirs)):
            return ours.results[0]
        for pair in zip(ours.arguments, theirs.arguments):
            self._note(pair, [])
        for a, b in itertools.zip_longest(self._anchors(ours), self._anchors(theirs)):
            if not (a and b and self._are_alike(a, b)):
                return a or b
            if node := self._difference(a.inputs, b.inputs, a):
                return node
            for inner in zip(programs_in(a.params), programs_in(b.params)):
                if node := self.programs(*inner):
                    return node
            self._note((a, b), [])
        return self._difference(ours.results, theirs.results, ours.results[0])

    def _anchors(self, program: Program) -> list[Node]:
        nodes = ancestors([*program.arguments, *program.results], _Empties(self))
        for node in nodes:
            is_traced = node.name == "input" or isinstance(node.value, jax.core.Tracer)
            if (is_traced or not self._live.isdisjoint(node.inputs)) and 0 not in self.shape(node):
                self._live.add(node)
        return [n for n in nodes if n in self._live and n.inputs and not self._can_be_sampled(n)]

    def _can_be_sampled(self, node: Node) -> bool:
        """An associative scan of one position only copies it."""
        copies = node.params.get("is_a_tree") and at(node.params["length"], self._size) == 1
        return copies or rule_of(node).can_be_sampled(node)

    def shape(self, node: Node) -> Shape:
        return tuple(at(length, self._size, self._found) for length in node.shape)

    def _are_alike(self, a: Node, b: Node) -> bool:
        if a.name != b.name or a.name == "input" or self.shape(a) != b.shape:
            return False
        params = substituted(_outer(a.params), lambda n: at(n, self._size, self._found))
        return are_alike(replace(a, params=params), replace(b, params=_outer(b.params)))

    def _note(self, pair: Pair, misses: list[Node]) -> None:
        self._misses[pair] = misses
        if not misses:
            self._twins |= {pair[0]: pair[1], pair[1]: pair[0]}

    def _difference(self, ours: Sequence[Node], theirs: Sequence[Node], user: Node) -> Node | None:
        operands: dict[Pair, list[Pair] | None] = {}
        waiting = list(zip(ours, theirs))
        while waiting:
            if (pair := waiting.pop()) not in self._misses and pair not in operands:
                is_alike = 0 not in pair[1].shape and self._are_alike(*pair)
                is_alike = is_alike and not programs_in(pair[0].params)
                operands[pair] = list(zip(pair[0].inputs, pair[1].inputs)) if is_alike else None
                waiting += operands[pair] or []
        for pair, own in sorted(operands.items(), key=lambda entry: entry[0][0].order):
            earlier = max((self._misses[each] for each in own or []), key=len, default=[])
            is_same = own is not None and not earlier
            agrees = is_same or (len(earlier) < _MOST_MISSES and self._give_the_same(*pair))
            self._note(pair, [] if agrees else [*earlier, pair[0] if pair[0].sources else pair[1]])
        misses = [node for pair in zip(ours, theirs) for node in self._misses[pair]]
        return next((node for node in misses if node.sources), user) if misses else None

    def _give_the_same(self, a: Node, b: Node) -> bool:
        if (self.shape(a), a.dtype) != (b.shape, b.dtype) or 0 in b.shape:
            return (self.shape(a), a.dtype) == (b.shape, b.dtype)
        if not b.shape and self._live.isdisjoint([a, b]):  # A count, which needs no compiling.
            with calls.eagerly():
                x, y = (Item(self._domain, self._size).evaluate([end], {})[0] for end in (a, b))
            return _are_close(np.asarray(x), np.asarray(y))
        known = {node: twin for node, twin in self._twins.items() if node in self._live}
        ours, theirs = ([n for n in ancestors([end], known) if n in self._live] for end in (a, b))
        if not all(n in known or self._can_be_sampled(n) for n in ours + theirs):
            return False
        # An array that f closes over is one object in both traces.
        sources = [
            {
                node: id(
                    node.value if node.name == "constant" else known[node] if is_ours else node
                )
                for node in nodes
                if node in known or not node.inputs
            }
            for nodes, is_ours in [(ours, True), (theirs, False)]
        ]
        numbers = {key: i for i, key in enumerate({k: 0 for own in sources for k in own.values()})}
        seeds = [{node: numbers[key] for node, key in own.items()} for own in sources]
        with calls.eagerly():
            return self._on_random_values(a, b, *seeds)

    def _on_random_values(
        self, a: Node, b: Node, ours: dict[Node, int], theirs: dict[Node, int]
    ) -> bool:
        def program_of(end: Node, seeds: dict[Node, int]) -> Structure:
            def run(size: jax.Array, *arrays: jax.Array) -> jax.Array:
                given = {node: arrays[i] for i, node in enumerate(seeds)}
                return jnp.asarray(Item(self._domain, list(size)).evaluate([end], given)[0])

            types = [jax.ShapeDtypeStruct(stored(node.shape), node.dtype) for node in seeds]
            return Structure.of(jax.make_jaxpr(run)(size, *types))

        def value_of(structure: Structure, seeds: dict[Node, int]) -> np.ndarray:
            arrays = [
                fitted(_random(seed, self.shape(node), node.dtype), stored(node.shape), np)
                for node, seed in seeds.items()
            ]
            (y,) = compiled(structure.program, _unrounded)(structure.program.consts, size, *arrays)
            return np.asarray(y)[*map(slice, b.shape)]

        stored, size = Item(self._domain, ()).stored, np.array(self._size, np.int32)
        key = program_of(a, ours), program_of(b, theirs)
        if key not in self._verdicts:
            x, y = value_of(key[0], ours), value_of(key[1], theirs)
            self._verdicts[key] = _are_close(x, y)
        return self._verdicts[key]


class _Empties:
    """What an empty value is made from does not matter."""

    def __init__(self, check: _Check) -> None:
        self._check = check

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and 0 in self._check.shape(node)


def _unrounded(jaxpr: Jaxpr, constants: Arrays, *arrays: jax.Array) -> Arrays:
    """By default, a GPU rounds the factors of a product for some shapes and not for others."""

    def precisely(node: Node, operands: Arrays) -> jax.Array:
        params = node.params
        if isinstance(params.get("plan"), Convolution):
            params = params | {"plan": replace(params["plan"], precision=Precision.HIGHEST)}
        elif "precision" in params:
            params = params | {"precision": (Precision.HIGHEST,) * 2}
        return compute(node, operands, params)

    arguments, results = Walk().program(ClosedJaxpr(jaxpr, constants))
    return evaluate(results, dict(zip(arguments, arrays)), precisely)


def _outer(params: Params) -> Params:
    return {name: value for name, value in params.items() if not programs_in({name: value})}


def _are_close(x: np.ndarray, y: np.ndarray) -> bool:
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return np.array_equal(x, y)
    share = max(2 * float(jnp.finfo(y.dtype).eps), 1e-4 if y.shape else 1e-6)
    x, y = (z.astype(complex) for z in (x, y))
    error = share * np.abs(y[np.isfinite(y)]).max(initial=0)
    return np.allclose(x, y, share, error, equal_nan=True)


def _random(seed: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return np.asarray(values if jnp.issubdtype(dtype, jnp.inexact) else abs(2 * values) // 1, dtype)
