"""Follows all the tiled axes forwards, and finds the operands that must be stored first."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxpad._program import rules
from jaxpad._program.graph import Fault, Link, Node, Track, ancestors
from jaxpad._program.rebind import check_windowed
from jaxpad.tiling._stages.cuts import Cuts, Factors, after_reshape, has_a_dimension_alone

# How the results of two tiles combine.
REDUCTIONS = {
    "reduce_sum": "add",
    "dot_general": "add",
    "jaxpad_moments": "add",
    "reduce_prod": "multiply",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "reduce_and": "bitwise_and",
    "reduce_or": "bitwise_or",
}
_NEAR = 16  # Positions. A crop or a pad of no more than this is always made within the tile.


@dataclass
class Flow:
    """How the tiled axes pass through one node.

    Attributes:
        cuts: Where its result has them.
        summed: For a reduction over some of them, where each operand has those.
        stored: The operands that it reads from a store, by their places.
        growth: For each axis, how many positions its windows add to a tile of the first operand.
    """

    cuts: Cuts = field(default_factory=dict)
    summed: list[Cuts] = field(default_factory=list)
    stored: set[int] = field(default_factory=set)
    growth: dict[int, int] = field(default_factory=dict)


def moves(link: Link, node: Node, operand: Node, dim: int) -> bool:
    """Whether the link has a window that does more than keep each position."""
    is_still = link.keeps_positions and node.shape[link.dim] == operand.shape[dim]
    return link.window is not None and not is_still


def is_far(distance: int, length: int, tiles: int) -> bool:
    return distance > max(_NEAR, length // tiles // 4)


def summed_dims(node: Node, place: int) -> Sequence[int]:
    if node.name == "dot_general":
        return node.params["dimension_numbers"][0][place]
    return node.params["axes"] if node.name in REDUCTIONS else ()


class Flows:
    """`counts` has the number of tiles on each axis."""

    def __init__(self, counts: Sequence[int], is_traced: bool) -> None:
        self.counts, self.is_traced = counts, is_traced
        self.of: dict[Node, Flow] = collections.defaultdict(Flow)
        self.readers: dict[Node, list[tuple[Node, int]]] = collections.defaultdict(list)

    def cuts(self, node: Node) -> Cuts:
        """Those that its readers follow. An axis with one position is only broadcast."""
        cuts = self.of[node].cuts
        factors = Factors.of(node.shape, cuts)
        return {axis: cut for axis, cut in cuts.items() if factors.length(axis) > 1}

    def follow(self, node: Node) -> None:
        """Its operands have been followed. It raises a `Fault` for what cannot be tiled."""
        flow = self.of[node]
        moved = [self._moved(node, place) for place in range(len(node.inputs))]
        for place in self._by_claim(node, moved):
            for axis, cut in moved[place].items():
                if axis not in flow.cuts and cut not in flow.cuts.values():
                    flow.cuts[axis] = cut
        Factors.of(node.shape, flow.cuts)  # It refuses cuts that do not nest.
        flow.summed = self._summed(node, flow.cuts)
        for place, operand in enumerate(node.inputs):
            carried = {axis for axis, cut in moved[place].items() if flow.cuts.get(axis) == cut}
            for axis, cut in flow.summed[place].items() if flow.summed else ():
                if self.of[operand].cuts.get(axis) == cut:
                    carried.add(axis)
            if set(self.of[operand].cuts) - carried or node.name in ("table", "unpool"):
                flow.stored.add(place)

    def _moved(self, node: Node, place: int) -> Cuts:
        """Where the result has the axes of one operand, unless it sums over them."""
        operand, flow = node.inputs[place], self.of[node]
        cuts, moved = self.cuts(operand), {}
        for axis, cut in cuts.items():
            if cut.dim in summed_dims(node, place):
                continue
            if node.name == "reshape" and not node.params["dimensions"]:
                moved[axis] = after_reshape(cut, operand.shape, node.shape)
                continue
            if node.name == "whole":
                continue
            if node.name in ("table", "unpool"):
                is_changed = node.name == "unpool" or cut.dim in node.params["tables"]
                link = Link(cut.dim, cut.outer)
            else:
                link = rules.link_of(node, place, cut)
                is_changed = moves(link, node, operand, cut.dim)
            if is_changed and not has_a_dimension_alone(axis, cuts):
                raise Fault("slides along an axis that a reshape has merged with another")
            moved[axis] = Track(link.dim, outer=link.outer)
            if is_changed and link.window is not None:
                check_windowed(node, link)
                first, last = link.reads(0, link.ratio.numerator - 1)
                flow.growth[axis] = max(last + 1 - first - link.ratio.denominator, 0)
                length = operand.shape[cut.dim]
                gained = abs(node.shape[link.dim] / link.ratio - length) - flow.growth[axis]
                if node.name == "concatenate" or is_far(int(gained), length, self.counts[axis]):
                    flow.stored.add(place)
        return moved

    def _by_claim(self, node: Node, moved: list[Cuts]) -> list[int]:
        """If two operands have an axis in different places, the result follows the first of these.

        In attention, that must be the queries: the keys are summed over first, by the softmax.
        """
        places = [place for place, cuts in enumerate(moved) if cuts]
        pairs = {(axis, cut) for cuts in moved for axis, cut in cuts.items()}
        if len(pairs) == len({axis for axis, _ in pairs}):
            return places
        lifetimes = {p: min(self._lifetime(node, c) for c in moved[p].values()) for p in places}
        return sorted(places, key=lambda place: -lifetimes[place])

    def _lifetime(self, node: Node, cut: Track) -> float:
        """The order of the first node that sums over the dimension, or cannot follow it."""
        waiting, cuts = [node], {node: cut}
        first = math.inf
        while waiting:
            node = min(waiting, key=lambda node: node.order)
            waiting.remove(node)
            if node.order > first:
                break
            for reader, place in self.readers[node]:
                link = None
                with contextlib.suppress(Fault):
                    link = rules.link_of(reader, place, cuts[node])
                if link is None:
                    first = min(first, reader.order)
                elif reader not in cuts:
                    cuts[reader] = Track(link.dim, outer=link.outer)
                    waiting.append(reader)
        return first

    def _summed(self, node: Node, kept: Cuts) -> list[Cuts]:
        # Only a sum's derivative is that of its parts. A maximum shares its own among all ties.
        if node.name not in REDUCTIONS or (self.is_traced and REDUCTIONS[node.name] != "add"):
            return []
        for place, operand in enumerate(node.inputs):
            dims = list(summed_dims(node, place))
            cuts = {a: c for a, c in self.cuts(operand).items() if c.dim in dims and a not in kept}
            if not cuts:
                continue
            summed = []
            for other, each in enumerate(node.inputs):
                paired = {a: summed_dims(node, other)[dims.index(c.dim)] for a, c in cuts.items()}
                own = {a: Track(dim, outer=cuts[a].outer) for a, dim in paired.items()}
                summed.append({a: c for a, c in own.items() if each.shape[c.dim] > 1})
            return summed
        return []

    def read(self, results: Sequence[Node]) -> list[Node]:
        """Follows the whole program again, now that each node's readers are known."""
        nodes = ancestors(results)
        for node in nodes:
            for place, operand in enumerate(node.inputs):
                self.readers[operand].append((node, place))
        for node in nodes:
            if node.fault:
                raise node.fault
            if node.inputs:
                self.of[node] = Flow()
                try:
                    self.follow(node)
                except Fault as fault:
                    raise Fault(fault.reason, node, fault.way_out) from None
        return nodes
