"""How far a program's results reach along one axis, found by following them backwards."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from jaxpad._program.follow import Follower
from jaxpad._program.graph import Fault, Interval, Node, Track
from jaxpad._program.walk import argument


@dataclass(frozen=True)
class Reach:
    """What a function needs along one axis.

    Attributes:
        before, after: The inputs that a tile needs on each side. `after` is a stream's latency.
        multiple: Tiles start on multiples of this.
        scale: The outputs for each input; of the first result, if there are several.
    """

    before: int
    after: int
    multiple: int
    scale: Fraction


class Analysis:
    """One axis of one traced program.

    Attributes:
        grids: The nodes that grow with the axis. Those in a border do not.
        strips: The slices that borders take from grids, and the end (0 or 1) that each serves.
        lead, lag: The inputs that must lie before and after a tile, for no false edge to show.
        least: The shortest input that has the whole one's borders.
    """

    def __init__(self, program: Any, dim: int) -> None:
        source, follower = argument(program.in_avals[0]), Follower()
        source.track = Track(dim)
        self.results = follower.call(program, [source], ())
        self.custom_calls = follower.custom_calls
        self.length = source.length
        for result in self.results:
            if not result.track:
                raise result.fault or Fault("is a result that does not have the axis", result)
        self.grids = set(spread((result, (0, 0)) for result in self.results))
        multiple = math.lcm(*(scale_of(node).denominator for node in self.grids))

        # Every period is alike, so the first one tells what each needs of every grid.
        needs = spread((r, (0, int(multiple * scale_of(r)) - 1)) for r in self.results)
        self.lead = max(math.ceil(-first / scale_of(node)) for node, (first, _) in needs.items())
        self.lag = (
            max(self._holding(node, last + 1) for node, (_, last) in needs.items()) - multiple
        )
        self.lead, self.lag = max(self.lead, 0), max(self.lag, 0)
        first, last = needs.get(source, (0, 0))
        before = _true_reach(-first, self.lead, multiple, 0)
        after = _true_reach(last + 1 - multiple, self.lag, multiple, self.length)
        self.reach = Reach(before, after, multiple, scale_of(self.results[0]))

        self.strips: dict[Node, int] = {}
        starts, ends = (spread(self._copied(end)) for end in (0, 1))
        self.start_needs = max(
            (self._holding(node, last + 1) for node, (_, last) in starts.items()), default=0
        )
        self.least = max(
            self.start_needs,
            *(self._holding(node, node.length - first) for node, (first, _) in ends.items()),
            *(self._holding(node, 2) for node in self.grids),  # A length of 1 hides the axis.
            *(
                self._holding(n.links[0][0], b.shape[n.links[0][1].dim] + 1)
                for n in self.grids
                for _, b in n.borders
            ),
        )

    def halo(self) -> tuple[int, int]:
        """A tile starts on a multiple, and leaves the same remainder as the whole axis."""
        multiple = self.reach.multiple
        return self.lead + -self.lead % multiple, self.lag + (self.length - self.lag) % multiple

    def tile_length(self, advance: int) -> int:
        length = max(advance + sum(self.halo()), self.least)
        return length + (self.length - length) % self.reach.multiple

    def _holding(self, node: Node, positions: int) -> int:
        """The shortest input for which `node` has so many positions."""
        return self.length + math.ceil((positions - node.length) / scale_of(node))

    def _copied(self, end: int) -> Iterable[tuple[Node, Interval]]:
        """What the borders at one end read of the grids."""
        for node in self.grids:
            for operand, link in node.links:
                if count := link.mirrors[end]:
                    yield (
                        operand,
                        (operand.length - count, operand.length - 1) if end else (0, count - 1),
                    )
            waiting = [border for side, border in node.borders if side == end]
            seen: set[Node] = set()
            while waiting:
                if (piece := waiting.pop()) in self.grids:
                    raise Fault("joins two grids end to end", node)
                for operand in set(piece.inputs) - seen:
                    if operand not in self.grids:
                        seen.add(operand)
                        waiting.append(operand)
                    elif piece.name in ("slice", "split") and piece.links:
                        self.strips[piece] = end
                        yield operand, piece.links[0][1].reads(0, piece.length - 1)
                    else:
                        raise piece.fault or Fault("makes a border from the whole axis", piece)


def scale_of(node: Node) -> Fraction:
    assert node.track
    return node.track.scale


def _true_reach(read: int, needed: int, multiple: int, remainder: int) -> int:
    """What the inputs show, unless a crop makes a tile need more than that, rounded up."""
    read = max(read, 0)
    return read if read + (remainder - read) % multiple >= needed else needed


def spread(seeds: Iterable[tuple[Node, Interval]]) -> dict[Node, Interval]:
    """What those positions read of every grid before them."""
    needs: dict[Node, Interval] = {}
    waiting: list[tuple[int, Node]] = []

    def add(node: Node, interval: Sequence[int]) -> None:
        first, last = int(min(interval)), int(max(interval))
        if node not in needs:
            heapq.heappush(waiting, (-node.order, node))
        known = needs.get(node, (first, last))
        needs[node] = min(known[0], first), max(known[1], last)

    for seed in seeds:
        add(*seed)
    while waiting:
        node = heapq.heappop(waiting)[1]
        for operand, link in node.links:
            add(operand, link.reads(*needs[node]))
    return needs
