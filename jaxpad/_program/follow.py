"""Follows one axis of a program's input forwards through the rules, as the program is walked."""

from collections.abc import Sequence
from fractions import Fraction

from jaxpad._program.read.calls import Loop
from jaxpad._program.read.graph import Fault, Node, Track
from jaxpad._program.rule import link_of
from jaxpad._program.spelling import Speller

_LOOKS_AROUND = "looks from one item to another"


class Follower(Speller):
    """It gives each node a `track`, or a `fault` if the positions of the axis are not alone."""

    def __init__(self) -> None:
        super().__init__()
        self._in_loops: dict[int, list[Node]] = {}

    def add(self, node: Node) -> Node:
        node = super().add(node)
        try:
            node.track = self._track(node)
        except Fault as fault:
            node.fault = fault.at(node)
        return node

    def tracks_in_loop(self, node: Node) -> list[Track | None]:
        """Those of the body's carry and results, for a loop that stayed one node."""
        if id(node.params) in self._in_loops:
            return [result.track for result in self._in_loops[id(node.params)]]
        loop: Loop = node.params["loop"]
        return [None] * (len(loop.body.out_avals) + loop.by_reference * loop.roles.count("carried"))

    def _track(self, node: Node) -> Track | None:
        if node.name == "custom":
            _raise_faults([node.inputs[node.index]])
            return node.inputs[node.index].track
        _raise_faults(node.inputs)
        if node.name == "scan" and any(operand.track for operand in node.inputs):
            return self._through_loop(node, node.params["loop"])
        tracks = {_moved(node, i, a.track) for i, a in enumerate(node.inputs) if a.track}
        if len(tracks) > 1:
            raise Fault("pairs each item with every other")
        return tracks.pop() if tracks else None

    def _through_loop(self, node: Node, loop: Loop) -> Track | None:
        if any(a.track and a.track.dim == 0 for a in loop.of_role("stacked", node.inputs)):
            raise Fault("steps from one item to the next")
        if node.index == 0 or id(node.params) not in self._in_loops:
            self._in_loops[id(node.params)] = self._follow_body(node, loop)
        track = self._in_loops[id(node.params)][node.index].track
        is_stacked = node.index >= loop.roles.count("carried")
        return track and Track(track.dim + is_stacked, track.scale, track.outer)

    def _follow_body(self, node: Node, loop: Loop) -> list[Node]:
        """The body's carry and results, once the carry's tracks have stopped changing."""
        stacks = loop.of_role("stacked", node.inputs)
        rows = [self.add(Node("unstack", a.shape[1:], a.dtype, [a], {"axis": 0})) for a in stacks]
        carry = loop.of_role("carried", node.inputs)
        for _ in range(len(carry) + 1):
            given = [Node("input", c.shape, c.dtype, track=c.track) for c in carry]
            carry, results = self.iteration(loop, node.inputs, given, rows, node.sources)
            _raise_faults(carry + results)
            if [c.track for c in carry] == [c.track for c in given]:
                return carry + results
        raise Fault("is a loop whose steps mix the items")


def _moved(node: Node, place: int, track: Track) -> Track:
    link, length = link_of(node, place, track), node.inputs[place].shape[track.dim] // track.outer
    scale: Fraction = track.scale * link.ratio
    keeps_length = node.shape[link.dim] // link.outer == length * link.ratio
    if scale.denominator > 1 or not keeps_length:
        raise Fault(_LOOKS_AROUND)
    if link.reads(0, int(scale) - 1) != (0, track.scale - 1):
        raise Fault(_LOOKS_AROUND)
    return Track(link.dim, scale, link.outer)


def _raise_faults(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.fault:
            raise node.fault.at(node).with_traceback(None)
