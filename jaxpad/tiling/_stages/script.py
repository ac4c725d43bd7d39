"""A plan as programs and the boxes that they read and write. This process or Dask can run it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._program.read.graph import Node, ancestors, evaluate
from jaxpad._program.rule import rule_of
from jaxpad.tiling._boxes import Boxes, Row, Run
from jaxpad.tiling._devices import Program
from jaxpad.tiling._stages.demands import Demands, Piece, Use
from jaxpad.tiling._stages.plan import Plan, inputs_of
from jaxpad.tiling._stages.tile import Tile, compute_whole
from jaxpad.tiling._stages.widening import as_held


class Output(NamedTuple):
    """Along a tiled axis that it neither has nor is summed over, only the first tile counts."""

    node: Node
    boxes: Boxes
    summed_axes: tuple[int, ...] = ()
    combiner: np.ufunc | None = None

    @property
    def axes(self) -> set[int]:
        return {*self.summed_axes, *(row.axis for row in self.boxes.rows.values())}

    @property
    def sum_dtype(self) -> np.dtype:
        """Thousands of tiles may add to a sum."""
        is_a_float = jnp.issubdtype(self.node.dtype, jnp.floating)
        return np.dtype(np.float64) if is_a_float else self.node.dtype


@dataclass(eq=False)
class Pass:
    """One program over all its tiles. With no `counts`, it computes its outputs whole."""

    function: Callable[..., Sequence[jax.Array]]
    counts: Sequence[int]
    operands: list[tuple[Node, Boxes]]
    outputs: list[Output]
    spent: set[Node] = field(default_factory=set)  # What no later step reads.

    @cached_property
    def program(self) -> Program:
        return Program.of(self.function, len(self.counts), [boxes for _, boxes in self.operands])

    @property
    def reads(self) -> list[Node]:
        return [node for node, _ in self.operands]

    @property
    def makes(self) -> list[Node]:
        return [output.node for output in self.outputs]


@dataclass(eq=False)
class Unpooling:
    """An index may point anywhere, so no tile can do this."""

    reads: list[Node]
    makes: list[Node]
    spent: set[Node] = field(default_factory=set)


class Script:
    """`constants` are those that are read like the arguments. The programs hold the others."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.steps = plan, list[Pass | Unpooling]()
        self._stored = set(plan.arguments)
        for demands in plan.stages:
            pieces = [p for p in inputs_of(demands) if p.cuts or p.node.name != "constant"]
            self._prepare([piece.node for piece in pieces])
            operands = [(piece.node, _read_by(piece)) for piece in pieces]
            outputs = [_output(demands, use) for use in demands.outputs]
            function = partial(_run_tile, demands, pieces)
            self.steps.append(Pass(function, demands.stage.counts, operands, outputs))
            self._stored.update(demands.stage.outputs)
        self._prepare(plan.results)
        needed = set(plan.results)
        for step in reversed(self.steps):
            step.spent = {*step.reads, *step.makes} - needed
            needed = needed.difference(step.makes).union(step.reads)
        self.constants = needed - set(plan.arguments)

    @property
    def passes(self) -> Iterator[Pass]:
        return (step for step in self.steps if isinstance(step, Pass))

    def _prepare(self, nodes: Sequence[Node]) -> None:
        """Those that are not stored are computed whole, again for each stage that reads them."""
        for node in ancestors(nodes, self._stored):
            if node.name == "unpool" and node not in self._stored:
                self._prepare(node.inputs)
                self.steps.append(Unpooling(node.inputs, [node]))
                self._stored.add(node)
        wanted = dict.fromkeys(nodes)
        if missing := [n for n in wanted if n not in self._stored and n.name != "constant"]:
            given = [node for node in ancestors(missing, self._stored) if node in self._stored]
            operands = [(node, _whole(node)) for node in given]
            outputs = [Output(node, _whole(node)) for node in missing]
            self.steps.append(Pass(partial(_run_whole, given, missing), (), operands, outputs))


def _run_tile(
    demands: Demands, pieces: list[Piece], indices: jax.Array, *arrays: jax.Array
) -> list[jax.Array]:
    return Tile(demands, indices).run(
        dict(zip(pieces, arrays)), list(map(as_held, demands.outputs))
    )


def _run_whole(
    given: list[Node], wanted: list[Node], _: jax.Array, *arrays: jax.Array
) -> list[jax.Array]:
    return evaluate(wanted, dict(zip(given, arrays)), compute_whole)


def _whole(node: Node) -> Boxes:
    return Boxes(node.shape, node.shape, node.dtype)


def _read_by(piece: Piece) -> Boxes:
    factors, rows = piece.factors, {}
    for axis, span in piece.spans.items():
        if axis in piece.listed:
            row = Row(axis, list(map(_runs, piece.listed[axis])))
        else:
            row = Row.of_spans(axis, span.starts, span.length, factors.length(axis))
        rows[factors.dims[axis]] = row
    return Boxes(factors.shape, factors.of_a_tile(piece.lengths), piece.node.dtype, rows)


def _runs(positions: np.ndarray) -> list[Run]:
    positions = positions[positions >= 0]
    edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return [Run(a, int(positions[a]), b - a) for a, b in itertools.pairwise(edges) if b > a]


def _output(demands: Demands, use: Use) -> Output:
    """Where the last tiles have slid inward, each writes only what the one before it has not."""
    node, factors, rows = use.piece.node, use.piece.factors, {}
    held = as_held(use).spans
    for axis, (starts, length) in use.spans.items():
        evenly = Row.of_spans(axis, np.arange(len(starts)) * length, length, factors.length(axis))
        for runs, start in zip(evenly.runs, held[axis].starts.tolist()):
            runs[:] = [run._replace(place=run.first - start) for run in runs]
        rows[factors.dims[axis]] = evenly
    tile = factors.of_a_tile({axis: span.length for axis, span in held.items()})
    boxes, summed = Boxes(factors.shape, tile, node.dtype, rows), demands.flows.of[node].summed
    if not summed:
        return Output(node, boxes)
    axes = tuple(sorted({axis for cuts in summed for axis in cuts}))
    return Output(node, boxes, axes, getattr(np, rule_of(node).combiner(node)))
