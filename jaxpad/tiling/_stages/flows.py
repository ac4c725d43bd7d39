"""Follows all the tiled axes forwards, and finds the operands that must be stored first."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxpad._program.read.graph import Fault, Link, Node, Track, ancestors
from jaxpad._program.rule import MERGED, link_of, rule_of, slides
from jaxpad._program.rules import windows
from jaxpad._program.rules.moves import after_reshape
from jaxpad.tiling._stages.cuts import Cuts, Factors, has_a_dimension_alone

SMALL = 2**26  # Bytes. A grid that has shrunk to no more may be computed whole.
_NEAR = 16  # Positions. A crop or a pad of no more than this is always made within the tile.


@dataclass
class Flow:
    """How the tiled axes pass through one node.

    Attributes:
        cuts: Where its result has them.
        summed: For a reduction over some of them, where each operand has those.
        stored: The operands that it reads from a store, by their places.
        is_a_strip: Whether it is made from single positions of an axis, which every tile computes.
        is_whole: Whether it is computed on whole grids, between two stages.
        growth: For each axis, how many positions its windows add to a tile of the first operand.
    """

    cuts: Cuts = field(default_factory=dict)
    summed: list[Cuts] = field(default_factory=list)
    stored: set[int] = field(default_factory=set)
    is_a_strip: bool = False
    is_whole: bool = False
    growth: dict[int, int] = field(default_factory=dict)


def size_in_bytes(node: Node) -> int:
    return math.prod(node.shape) * node.dtype.itemsize


def is_far(distance: int, length: int, tiles: int) -> bool:
    return distance > max(_NEAR, length // tiles // 4)


@dataclass(eq=False)
class Flows:
    """`counts` has the number of tiles on each axis.

    Attributes:
        stores_freely: Whether a grid is stored wherever that saves work, or only where it must be.
        ample_bytes: Where a stage's values are small, its tiles grow, but to no more than this.
    """

    counts: Sequence[int]
    is_differentiated: bool
    stores_freely: bool
    ample_bytes: float = math.inf

    def __post_init__(self) -> None:
        self.positions = 0  # Of the largest input, on its tiled axes.
        self.of: dict[Node, Flow] = collections.defaultdict(Flow)
        self._whole: set[Node] = set()
        self.readers: dict[Node, list[tuple[Node, int]]] = collections.defaultdict(list)

    def cuts(self, node: Node) -> Cuts:
        """Those that its readers follow. An axis with one position is only broadcast."""
        cuts = self.of[node].cuts
        factors = Factors.of(node.shape, cuts)
        return {axis: cut for axis, cut in cuts.items() if factors.length(axis) > 1}

    def start(self, argument: Node, cuts: Cuts) -> None:
        self.of[argument].cuts = cuts
        self.positions = max(self.positions, self._positions(argument))

    def _positions(self, node: Node) -> int:
        cuts = self.of[node].cuts
        return math.prod(map(Factors.of(node.shape, cuts).length, cuts))

    def has_shrunk(self, node: Node) -> bool:
        return 2 * self._positions(node) <= self.positions

    def is_small(self, node: Node) -> bool:
        return not self.of[node].cuts or (self.has_shrunk(node) and size_in_bytes(node) <= SMALL)

    def follow(self, node: Node) -> None:
        """Its operands have been followed. It raises a `Fault` for what cannot be tiled."""
        if node.name == "call":
            return self.take_whole(node, node.params["cuts"].get(node.shape, {}))
        if node in self._whole:
            return self.take_whole(node)
        self.of[node] = Flow(is_whole=node.name == "unpool")
        try:
            if node.fault:
                raise node.fault
            return self._follow(node)
        except Fault:
            if not all(map(self.is_small, node.inputs)):
                raise
            return self.take_whole(node)

    def take_whole(self, node: Node, cuts: Cuts | None = None) -> None:
        """Later stages cut its result again."""
        self._whole.add(node)
        cuts = self._cuts_after(node) if cuts is None else cuts
        self.of[node] = Flow(cuts, stored={*range(len(node.inputs))}, is_whole=True)

    def _cuts_after(self, node: Node) -> Cuts:
        """Any would be right. These are in the dimensions that are most like the operand's."""
        x, cuts = max(node.inputs, key=lambda operand: len(self.cuts(operand))), {}
        free = [dim for dim, length in enumerate(node.shape) if length > 1]
        for axis, cut in sorted(self.cuts(x).items(), key=lambda pair: pair[1].outer):
            alike = [dim for dim in free if node.shape[dim] == x.shape[cut.dim]]
            dims = [cut.dim] if len(node.shape) == len(x.shape) and cut.dim in free else alike
            if dims and cut.outer == 1:
                cuts[axis] = Track(dims[0])
                free.remove(dims[0])
        return cuts

    def _follow(self, node: Node) -> None:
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
            lost, source = set(self.of[operand].cuts) - carried, self.of[operand]
            is_thin = lost.isdisjoint(self.cuts(operand)) and not (
                self.stores_freely or source.summed
            )
            if (lost and not is_thin) or self._reads_far(node):
                flow.stored.add(place)
            elif is_thin and (lost or source.is_a_strip):
                flow.is_a_strip = not flow.cuts

    def _reads_far(self, node: Node) -> bool:
        """Whether a tile of a table reads more of its operand than about a tile."""
        if node.name != "table" or self.stores_freely:
            return node.name in ("table", "unpool")
        for axis, cut in self.cuts(node.inputs[0]).items():
            if taps := node.params["tables"].get(cut.dim):
                share = node.inputs[0].shape[cut.dim] / self.counts[axis]
                parts = (own[own >= 0] for own in np.array_split(taps.positions, self.counts[axis]))
                if any(np.ptp(own) > 1.5 * share + 4 * _NEAR for own in parts if own.size):
                    return True
        return False

    def _moved(self, node: Node, place: int) -> Cuts:
        """Where the result has the axes of one operand, unless it sums over them."""
        operand, flow, rule = node.inputs[place], self.of[node], rule_of(node)
        cuts, moved = self.cuts(operand), {}
        for axis, cut in cuts.items():
            if cut.dim in rule.summed_dims(node, place):
                continue
            if node.name == "reshape":
                moved[axis] = after_reshape(cut, operand.shape, node.shape)
                continue
            if node.name in ("table", "unpool"):
                is_changed = node.name == "unpool" or cut.dim in node.params["tables"]
                link = Link(cut.dim, cut.outer)
            else:
                link = link_of(node, place, cut)
                is_changed = slides(link, node, place, cut.dim)
            if is_changed and not has_a_dimension_alone(axis, cuts):
                raise Fault(MERGED)
            moved[axis] = Track(link.dim, outer=link.outer)
            if is_changed and link.window is not None:
                rule.check_movable(node, link)
                first, last = link.reads(0, link.ratio.numerator - 1)
                flow.growth[axis] = max(last + 1 - first - link.ratio.denominator, 0)
                length = operand.shape[cut.dim]
                gained = abs(node.shape[link.dim] / link.ratio - length) - flow.growth[axis]
                is_long = is_far(int(gained), length, self.counts[axis])
                if self.stores_freely and (is_long or isinstance(rule, windows.Join)):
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
                    link = link_of(reader, place, cuts[node])
                if link is None:
                    first = min(first, reader.order)
                elif reader not in cuts:
                    cuts[reader] = Track(link.dim, outer=link.outer)
                    waiting.append(reader)
        return first

    def _summed(self, node: Node, kept: Cuts) -> list[Cuts]:
        # Only a sum's derivative is that of its parts. A maximum shares its own among all ties.
        rule = rule_of(node)
        if self.is_differentiated and rule.combiner(node) != "add":
            return []
        for place, operand in enumerate(node.inputs):
            dims = list(rule.summed_dims(node, place))
            cuts = {a: c for a, c in self.cuts(operand).items() if c.dim in dims and a not in kept}
            if not cuts:
                continue
            summed = []
            for other, each in enumerate(node.inputs):
                paired = {
                    a: rule.summed_dims(node, other)[dims.index(c.dim)] for a, c in cuts.items()
                }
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
            if node.fault and not node.inputs:
                raise node.fault
            if node.inputs:
                try:
                    self.follow(node)
                except Fault as fault:
                    raise fault.at(node) from None
        return nodes
