"""All that is known of a function's stages before any of them runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from jax.extend.core import ClosedJaxpr

from jaxpad._program.read.graph import Node, ancestors
from jaxpad._program.read.walk import argument
from jaxpad._program.rule import rule_of
from jaxpad.tiling._stages.cuts import Cuts
from jaxpad.tiling._stages.demands import Demands, Piece
from jaxpad.tiling._stages.flows import Flows, size_in_bytes
from jaxpad.tiling._stages.rewriting import Rewriting
from jaxpad.tiling._stages.staging import Staging
from jaxpad.tiling._stages.tile import is_a_literal
from jaxpad.tiling._stages.widening import widened


class Plan:
    """`cuts` say where each argument has the tiled axes."""

    def __init__(self, program: ClosedJaxpr, cuts: Sequence[Cuts], flows: Flows) -> None:
        self.flows, self.arguments = flows, list(map(argument, program.in_avals))
        for node, own in zip(self.arguments, cuts):
            flows.start(node, own)
        self.results = Rewriting(flows).results(program, self.arguments)
        staging = Staging(flows.read(self.results), flows)
        self._stages, self.largest_tile = staging.stages, staging.budget
        self._outputs = [node for stage in self._stages for node in stage.outputs]

    @cached_property
    def stages(self) -> list[Demands]:
        stages, finished = [], set(self.arguments)
        for stage in self._stages:
            stages.append(widened(Demands(stage, self.flows, frozenset(finished))))
            finished.update(stage.outputs)
        return stages

    @property
    def tiles(self) -> int:
        return sum(math.prod(stage.counts) for stage in self._stages)

    @property
    def stores_no_grids(self) -> bool:
        return all(node in self.results or self.flows.of[node].summed for node in self._outputs)

    @property
    def is_local(self) -> bool:
        """Whether each output depends only on its neighbourhood."""
        return all(node in self.results for node in self._outputs)

    @property
    def work(self) -> float:
        """The positions that the tiles compute in costly layers, over those of the whole call."""
        pieces = [(p, d.stage) for d in self.stages for p in d.pieces if p.operands and p.cuts]
        pieces = [(p, stage) for p, stage in pieces if not rule_of(p.node).is_cheap] or pieces
        done = sum(math.prod([*p.factors.of_a_tile(p.lengths), *s.counts]) for p, s in pieces)
        return done / max(sum(math.prod(node.shape) for node in {p.node for p, _ in pieces}), 1)

    def without_vain_cuts(self) -> Plan:
        """Where a tile would read the whole axis of an input, that axis is left whole."""
        for number, demands in enumerate(self.stages):
            counts = list(demands.stage.counts)
            for piece in (piece for piece in demands.pieces if piece.node in self.arguments):
                for axis, length in piece.lengths.items():
                    counts[axis] = 1 if length >= piece.factors.length(axis) > 1 else counts[axis]
            if counts != demands.stage.counts:
                self._stages[number] = replace(demands.stage, counts=counts)
                self.stages[number] = widened(
                    Demands(self._stages[number], self.flows, demands.finished)
                )
        return self

    def _last_readers(self) -> dict[Node, int]:
        """For each stored value, the last stage that reads it. The results come after them all."""
        stored, last = {*self.arguments, *self._outputs}, dict[Node, int]()
        wanted = [[piece.node for piece in inputs_of(demands)] for demands in self.stages]
        for number, nodes in enumerate([*wanted, self.results]):
            last |= dict.fromkeys(ancestors(nodes, stored), number)
        return last

    def most_stored_bytes(self) -> int:
        held: set[Node] = set()
        most, last = 0, self._last_readers()
        for number, stage in enumerate(self._stages):
            held = {node for node in held if last.get(node, 0) >= number}
            held |= set(stage.outputs) - set(self.results)
            most = max(most, sum(map(size_in_bytes, held)))
        return most


def inputs_of(demands: Demands) -> list[Piece]:
    return [p for p in demands.pieces if p.operands is None and not is_a_literal(p.node)]
