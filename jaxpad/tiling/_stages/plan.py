"""All that is known of a function's stages before any of them runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from jaxpad._program.graph import Node, Track
from jaxpad._program.walk import argument
from jaxpad.tiling._stages.demands import Demands, Piece
from jaxpad.tiling._stages.reading import Flows
from jaxpad.tiling._stages.rewriting import Rewriting
from jaxpad.tiling._stages.schedule import Schedule, size_in_bytes
from jaxpad.tiling._stages.tile import compute_whole, is_a_literal


class Plan:
    """`dims` has the tiled dimensions of each argument, and `counts` the tiles along each axis."""

    def __init__(
        self,
        program: ClosedJaxpr,
        dims: Sequence[Sequence[int]],
        counts: list[int],
        is_traced: bool,
    ) -> None:
        self.flows = Flows(counts, is_traced)
        self.arguments = list(map(argument, program.in_avals))
        for node, own in zip(self.arguments, dims):
            self.flows.of[node].cuts = {axis: Track(dim) for axis, dim in enumerate(own)}
        walk = Rewriting(self.flows)
        self.results = walk.results(program, self.arguments)
        self.lost_derivatives = walk.lost_derivatives
        self.stored = set(self.arguments)
        self.stages: list[Demands] = []
        for stage in Schedule(self.flows.read(self.results), self.flows).stages:
            self.stages.append(Demands(stage, self.flows, frozenset(self.stored)))
            self.stored.update(stage.outputs)

    @property
    def tiles(self) -> int:
        return sum(math.prod(demands.stage.counts) for demands in self.stages)

    def back_to(self, nodes: Iterable[Node], is_given: Callable[[Node], bool]) -> list[Node]:
        """The nodes, and those that they are made from, as far back as what `is_given`."""
        seen = set(nodes)
        waiting = list(seen)
        while waiting:
            if not is_given(node := waiting.pop()):
                waiting += set(node.inputs) - seen
                seen.update(node.inputs)
        return sorted(seen, key=lambda node: node.order)

    def evaluate(self, nodes: Sequence[Node], given: Mapping[Node, Any]) -> list[Any]:
        """Whole values, such as a norm's statistics, from the stored ones."""
        values = dict(given)
        for node in self.back_to(nodes, given.__contains__):
            if node not in values:
                values[node] = compute_whole(node, [values[operand] for operand in node.inputs])
        return [values[node] for node in nodes]

    def needed_from(self, number: int) -> set[Node]:
        """What the stages from that one on, and the results, still read."""
        nodes = [piece.node for demands in self.stages[number:] for piece in inputs_of(demands)]
        return set(self.back_to([*nodes, *self.results], self.stored.__contains__))

    def most_stored_bytes(self) -> int:
        held: set[Node] = set()
        most = 0
        for number, demands in enumerate(self.stages):
            held &= self.needed_from(number)
            held |= set(demands.stage.outputs) - set(self.results)
            most = max(most, sum(map(size_in_bytes, held)))
        return most


def inputs_of(demands: Demands) -> list[Piece]:
    return [p for p in demands.pieces if p.operands is None and not is_a_literal(p.node)]
