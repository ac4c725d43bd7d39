"""Gives each node its stage, and each stage its tiles."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxpad._program.read.graph import Node
from jaxpad.tiling._stages.cuts import Factors
from jaxpad.tiling._stages.flows import Flows, size_in_bytes

# A stage ends when its first layers would work on this much more than the tile.
_MOST_OVERLAP = 1.35
# Attention's scores may be this many times as large as any other value of a tile.
_ROOM_FOR_SCORES = 4


@dataclass
class Stage:
    nodes: set[Node]  # The grids and the sums that it computes.
    outputs: list[Node]  # Those of them that it stores.
    counts: list[int]  # Its tiles on each axis.


class Staging:
    def __init__(self, nodes: Sequence[Node], flows: Flows) -> None:
        self.flows = flows
        self.grids = [node for node in nodes if self._is_tiled(node)]
        scores = self._scores()
        self.budget = max(
            (self._load(node) for node in nodes if flows.of[node].cuts and node not in scores),
            default=1,
        )
        # Every tile reads all the keys and the values, so its scores may be as large as those.
        keys = (a for node in scores for a in node.inputs if a not in scores and flows.cuts(a))
        largest = max(map(size_in_bytes, keys), default=0)
        self.room_for_scores = max(_ROOM_FOR_SCORES * self.budget, 2 * largest)
        numbers = self._latest(nodes, self._earliest(nodes))
        members = collections.defaultdict(list)
        for node in self.grids:
            members[numbers[node]].append(node)
        self.stages = [
            Stage(set(own), [n for n in own if self._is_output(n, numbers)], self._counts(own))
            for _, own in sorted(members.items())
        ]

    def _is_tiled(self, node: Node) -> bool:
        flow = self.flows.of[node]
        has_tiles = flow.cuts or flow.summed or flow.is_a_strip
        return bool(node.inputs and has_tiles) and not flow.is_whole

    def _load(self, node: Node) -> float:
        """The bytes of one of its tiles."""
        tiles = math.prod(self.flows.counts[axis] for axis in self.flows.of[node].cuts)
        return size_in_bytes(node) / tiles

    def _scores(self) -> set[Node]:
        """The values that pair each position with all others, and so grow faster than the grid."""
        scores = set()
        for node in self.grids:
            stored = [node.inputs[place] for place in self.flows.of[node].stored]
            pairs = len(node.inputs) > 1 and any(self.flows.cuts(operand) for operand in stored)
            sizes = [math.prod(operand.shape) for operand in node.inputs if operand in scores]
            if pairs or math.prod(node.shape) in sizes:
                scores.add(node)
        return scores

    def _zoom(self, nodes: Sequence[Node]) -> float:
        """How much longer than asked for the tiles of such nodes can be, within the budget."""
        load = max(map(self._load, nodes), default=self.budget)
        share = min(self.budget, max(load, self.flows.ample_bytes)) / load
        if share < 1:
            share = min(share * self.room_for_scores / self.budget, 1)
        axes = {axis for node in nodes for axis in self.flows.of[node].cuts}
        return share ** (1 / max(len(axes), 1))

    def _counts(self, nodes: list[Node]) -> list[int]:
        operands = [operand for node in nodes for operand in node.inputs]
        grids = [node for node in (*nodes, *operands) if self.flows.of[node].cuts]
        counts, zoom = [], self._zoom(grids)
        for axis, count in enumerate(self.flows.counts):
            own = [(node, self.flows.of[node].cuts) for node in grids]
            lengths = [Factors.of(n.shape, cuts).length(axis) for n, cuts in own if axis in cuts]
            counts.append(min(math.ceil(count / zoom), max(lengths, default=1)))
        return counts

    def _is_finished_first(self, node: Node, place: int) -> bool:
        """Whether the stage that makes an operand must end before that of its reader begins."""
        operand = node.inputs[place]
        is_stored = place in self.flows.of[node].stored or self.flows.of[operand].summed
        return bool(is_stored) and self._is_tiled(operand)

    def _earliest(self, nodes: Sequence[Node]) -> dict[Node, int]:
        """It also ends a stage where its halo has grown too wide."""
        numbers: dict[Node, int] = {}
        halos: dict[Node, dict[int, float]] = {}  # As shares of a tile.
        for node in nodes:
            for is_retry in False, True:
                waits = [self._is_finished_first(node, i) for i in range(len(node.inputs))]
                earliest = [numbers[a] + wait for a, wait in zip(node.inputs, waits)]
                numbers[node] = max(earliest, default=0)
                inherited = [halos[a] for a in node.inputs if numbers[a] == numbers[node]]
                own = self._halo(node)
                halos[node] = {
                    axis: own.get(axis, 0) + max((h.get(axis, 0) for h in inherited), default=0)
                    for axis in self.flows.of[node].cuts
                }
                overlap = math.prod(1 + share for share in halos[node].values())
                is_deep = any(own.values()) and any(any(h.values()) for h in inherited)
                if is_retry or not (
                    is_deep and overlap > _MOST_OVERLAP and self.flows.stores_freely
                ):
                    break
                self.flows.of[node].stored.add(0)
        return numbers

    def _halo(self, node: Node) -> dict[int, float]:
        if not (growth := self.flows.of[node].growth):
            return {}
        x = node.inputs[0]
        cuts, zoom = self.flows.of[x].cuts, self._zoom([x, node])
        factors, counts = Factors.of(x.shape, cuts), self.flows.counts
        return {
            axis: growth[axis] * counts[axis] / zoom / factors.length(axis)
            for axis in growth.keys() & cuts.keys()
            if counts[axis] > zoom
        }

    def _latest(self, nodes: Sequence[Node], earliest: dict[Node, int]) -> dict[Node, int]:
        """A value that is computed where it is read need not be stored. Sums cannot wait."""
        numbers: dict[Node, int] = {}
        for node in reversed(nodes):
            readers = self.flows.readers[node]
            if self.flows.of[node].summed or not readers:
                numbers[node] = earliest[node]
            else:
                numbers[node] = min(numbers[r] - self._is_finished_first(r, i) for r, i in readers)
        return numbers

    def _is_output(self, node: Node, numbers: dict[Node, int]) -> bool:
        readers = self.flows.readers[node]
        return not readers or any(numbers[reader] > numbers[node] for reader, _ in readers)
