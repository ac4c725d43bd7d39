"""What one tile of a stage needs of each value, found from the stage's outputs backwards."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._program.read.graph import Fault, Link, Node, Track
from jaxpad._program.rule import MERGED, link_of, rule_of, slides
from jaxpad._program.rules.moves import after_reshape
from jaxpad._program.rules.plans import border_of
from jaxpad.tiling._stages import tables
from jaxpad.tiling._stages.cuts import Cuts, Factors, Span, Spans, has_a_dimension_alone
from jaxpad.tiling._stages.flows import Flows
from jaxpad.tiling._stages.staging import Stage

_WIDEST_GAP = 16  # Positions that a table skips are read all the same, to read in fewer runs.


@dataclass(eq=False)
class Piece:
    """Some positions of a node. Without `operands`, it is read from a store or from a whole array.

    Attributes:
        listed: For a table's operand, the positions of each tile, which stand for those of `spans`.
        tables: For a table, its taps among those. On a tiled axis they have a row for each tile.
    """

    node: Node
    cuts: Cuts
    spans: Spans
    operands: list[Use] | None = None
    listed: dict[int, np.ndarray] = field(default_factory=dict)
    tables: tables.Tables = field(default_factory=dict)

    @property
    def factors(self) -> Factors:
        return Factors.of(self.node.shape, self.cuts)

    @property
    def lengths(self) -> dict[int, int]:
        return {axis: span.length for axis, span in self.spans.items()}


class Use(NamedTuple):
    piece: Piece
    spans: Spans  # The part of it that is used.
    windows: dict[int, Link]  # For the axes along which the user moves.


class Demands:
    """`finished` has the nodes that earlier stages stored, and the program's arguments.

    Attributes:
        outputs: For each of the stage's outputs, the part that a tile gives.
        pieces: In an order in which they can be computed.
    """

    def __init__(self, stage: Stage, flows: Flows, finished: Collection[Node]) -> None:
        self.stage, self.flows, self.finished = stage, flows, finished
        self._waiting: dict[Node, list[Piece]] = {}
        self.pieces: list[Piece] = []
        self.outputs = []
        has_sums = any(flows.of[node].summed for node in stage.outputs)
        for node in stage.outputs:
            cuts = self._tiled(flows.of[node].cuts)
            spans, factors = self._evenly(node, cuts, cuts), Factors.of(node.shape, cuts)
            if not (has_sums or resuming_format_2.value):  # Tiles may then overlap.
                spans = {
                    axis: span.slid_inward(factors.length(axis)) for axis, span in spans.items()
                }
            self.outputs.append(self._use(node, cuts, spans))
        while self._waiting:
            node = max(self._waiting, key=lambda node: node.order)
            for piece in self._waiting.pop(node):
                self._expand(piece)
                self.pieces.append(piece)
        self.pieces.sort(key=lambda piece: piece.node.order)

    def axes_without(self, output: Use) -> list[int]:
        """Along these, every tile gives the same part of an output, and only the first counts."""
        summed = (axis for cuts in self.flows.of[output.piece.node].summed for axis in cuts)
        own = {*output.spans, *summed}
        return [axis for axis in range(len(self.stage.counts)) if axis not in own]

    def _tiled(self, cuts: Cuts) -> Cuts:
        return {axis: cut for axis, cut in cuts.items() if self.stage.counts[axis] > 1}

    def _evenly(self, node: Node, cuts: Cuts, axes: Collection[int]) -> Spans:
        factors = Factors.of(node.shape, cuts)
        return {a: Span.evenly(factors.length(a), self.stage.counts[a]) for a in axes}

    def _use(
        self, node: Node, cuts: Cuts, spans: Spans, links: dict[int, Link] | None = None
    ) -> Use:
        """Uses that lie near each other share a piece."""
        pieces, held = self._waiting.setdefault(node, []), dict(spans)
        for axis, link in (links or {}).items():
            if link.mode != "constant":
                held[axis] = _with_its_sources(spans[axis], link, node.shape[cuts[axis].dim])
        for piece in (piece for piece in pieces if piece.cuts == cuts):
            hulls = {axis: span.hull(piece.spans[axis]) for axis, span in held.items()}
            if all(hulls[a].length <= piece.spans[a].length + held[a].length for a in held):
                piece.spans = hulls
                return Use(piece, dict(spans), links or {})
        pieces.append(Piece(node, cuts, held))
        return Use(pieces[-1], dict(spans), links or {})

    def _expand(self, piece: Piece) -> None:
        node = piece.node
        is_at_hand = (
            node in self.finished or node.name == "constant" or self.flows.of[node].is_whole
        )
        if node in self.stage.nodes:
            try:
                self._compute(piece)
            except Fault as fault:
                raise fault.at(node) from None
        elif piece.cuts and not is_at_hand:
            # What does not come from a grid, such as a position code, is made a tile at a time too,
            # if that can be done.
            with contextlib.suppress(Fault):
                self._compute(piece)

    def _compute(self, piece: Piece) -> None:
        node = piece.node
        if node.name == "table":
            return self._read_table(piece, node.params["tables"])
        if node.name == "jaxpad_stencil" and not tables.has_windows(node, piece.cuts):
            return self._read_table(piece, tables.of_stencils(**node.params, ndim=len(node.shape)))
        found = [dict(_links(piece, place)) for place in range(len(node.inputs))]
        _check_every_axis_has_a_source(piece, found)
        summed = list(map(self._tiled, self.flows.of[node].summed)) or [{} for _ in found]
        all_cuts = [
            {a: cut for a, (cut, _) in own.items()} | more for own, more in zip(found, summed)
        ]
        all_links = []
        for place, (operand, cuts, own) in enumerate(zip(node.inputs, all_cuts, found)):
            factors = Factors.of(operand.shape, cuts)
            links = {axis: link for axis, (_, link) in own.items()}
            for axis, link in links.items():
                if node.name == "reshape":
                    links[axis] = _scaling(piece.factors.length(axis), factors.length(axis))
                elif not slides(link, node, place, cuts[axis].dim):
                    links[axis] = Link(link.dim, link.outer)
                elif has_a_dimension_alone(axis, cuts):
                    rule_of(node).check_movable(node, link)
                else:
                    raise Fault(MERGED)
            all_links.append(links)

        for axis, span in piece.spans.items():
            units = (links[axis].ratio.numerator for links in all_links if axis in links)
            piece.spans[axis] = span.aligned(math.lcm(*units))
        piece.operands = []
        for operand, cuts, links, more in zip(node.inputs, all_cuts, all_links, summed):
            spans = {axis: _read_by(link, piece.spans[axis]) for axis, link in links.items()}
            windows = {axis: link for axis, link in links.items() if link.window is not None}
            spans |= self._evenly(operand, cuts, more)
            if operand in self.stage.nodes:  # Every tile takes the one position of a strip.
                for axis, cut in self._tiled(self.flows.of[operand].cuts).items():
                    if axis not in cuts and operand.shape[cut.dim] == 1:
                        cuts[axis], spans[axis] = (
                            cut,
                            Span(np.zeros(self.stage.counts[axis], int), 1),
                        )
            piece.operands.append(self._use(operand, cuts, spans, windows))
        return None

    def _read_table(self, piece: Piece, given: tables.Tables) -> None:
        changed = [axis for axis, cut in piece.cuts.items() if cut.dim in given]
        if not all(has_a_dimension_alone(axis, piece.cuts) for axis in changed):
            raise Fault(MERGED)
        source = Piece(piece.node.inputs[0], piece.cuts, dict(piece.spans))
        piece.tables, is_computed = dict(given), source.node in self.stage.nodes
        for axis in changed:
            dim, span = piece.cuts[axis].dim, piece.spans[axis]
            positions, weights = given[dim]
            rows = (span.starts[:, None] + np.arange(span.length)).clip(0, len(positions) - 1)
            gap = math.inf if is_computed else _WIDEST_GAP
            lists = [_filled(np.unique(own[own >= 0]), gap) for own in positions[rows]]
            longest = max(1, *map(len, lists))
            places = np.stack([np.searchsorted(a, own) for a, own in zip(lists, positions[rows])])
            places = np.where(positions[rows] < 0, tables.NO_TAP, places)
            piece.tables[dim] = tables.Taps(places, None if weights is None else weights[rows])
            padded = [
                np.pad(a, (0, longest - len(a)), constant_values=tables.NO_TAP) for a in lists
            ]
            source.listed[axis] = np.stack(padded)
            source.spans[axis] = Span(source.listed[axis][:, 0].clip(0) * is_computed, longest)
        if is_computed:  # Its lists have no gaps.
            piece.operands = [self._use(source.node, source.cuts, source.spans)]
        else:
            self.pieces.append(source)
            piece.operands = [Use(source, source.spans, {})]


def _filled(positions: np.ndarray, gap: float) -> np.ndarray:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > gap) + 1)
    return np.concatenate([positions[:0], *(np.arange(r[0], r[-1] + 1) for r in runs if len(r))])


def _with_its_sources(span: Span, link: Link, total: int) -> Span:
    """With the positions that a border copies, for the tiles that have one."""
    starts, ends = span.starts, span.starts + span.length
    depth = 0 if link.mode == "edge" else border_of(link.window).margin  # type: ignore[arg-type]
    before, after = (-starts).clip(0, depth), (ends - total).clip(0, depth)
    lows = np.where(ends > total, np.minimum(starts, np.maximum(total - 1 - after, 0)), starts)
    highs = np.where(starts < 0, np.maximum(ends, np.minimum(before + 1, total)), ends)
    return Span(lows, int((highs - lows).max()))


def _scaling(ours: int, theirs: int) -> Link:
    ratio = Fraction(ours, theirs)
    return Link(0, ratio=ratio, reads=lambda a, b: (int(a / ratio), int((b + 1) / ratio) - 1))


def _read_by(link: Link, span: Span) -> Span:
    """The tiles start whole periods apart, so they all read alike."""
    start, ratio = int(span.starts[0]), link.ratio
    first, last = link.reads(start, start + span.length - 1)
    shifts = (span.starts - start) // ratio.numerator * ratio.denominator
    return Span(first + shifts, max(last + 1 - first, 1))


def _links(piece: Piece, place: int) -> Iterator[tuple[int, tuple[Track, Link]]]:
    """For each axis that one operand has: where it has it, and how it comes to the result."""
    node, operand = piece.node, piece.node.inputs[place]
    for axis, cut in piece.cuts.items():
        if node.name == "reshape" and not node.params["dimensions"]:
            yield axis, (after_reshape(cut, node.shape, operand.shape), Link(cut.dim))
            continue
        for dim, length in enumerate(operand.shape if operand.name != "empty" else ()):
            copies = node.params["reps"][dim] if node.name == "tile" else 1
            track, link = Track(dim, outer=max(cut.outer // copies, 1)), None
            with contextlib.suppress(Fault):
                link = link_of(node, place, track)
            if not link or (link.dim, link.outer) != (cut.dim, cut.outer):
                continue
            is_broadcast = length == 1 < node.shape[cut.dim] and link.window is None
            if not is_broadcast:
                yield axis, (track, link)


def _check_every_axis_has_a_source(
    piece: Piece, found: list[dict[int, tuple[Track, Link]]]
) -> None:
    node = piece.node
    for axis, cut in piece.cuts.items():
        if node.name == "iota":
            counts_along = cut.dim == node.params["dimension"]
            has_one = not counts_along or has_a_dimension_alone(axis, piece.cuts)
        elif node.name == "broadcast_in_dim":
            has_one = True
        else:
            has_one = any(axis in own for own in found)
        if not has_one or (node.name == "reshape" and node.params["dimensions"]):
            raise Fault("cannot be made a part at a time")
