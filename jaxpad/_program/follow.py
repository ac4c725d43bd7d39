"""Follows one axis of a program's input forwards through the rules, as the program is walked."""

import contextlib
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jaxpad._program.calls import Loop
from jaxpad._program.graph import Fault, Link, Node, Track, ancestors
from jaxpad._program.rules import RULES, link_of
from jaxpad._program.twins import FIXED
from jaxpad._program.walk import MOST_LAYERS, Sources, Walk

_POSITION = "differs from position to position whatever the input is, as a position code does"


class Follower(Walk):
    """It gives each node a `track` and `links`, or a `fault`.

    With `checks_constants`, whatever meets the axis without coming from the input must be uniform.
    """

    def __init__(self, checks_constants: bool = True) -> None:
        super().__init__()
        self.checks_constants = checks_constants
        self.custom_calls: list[Node] = []
        self._loop_tracks: dict[int, list[Node]] = {}

    def add(self, node: Node) -> Node:
        node = super().add(node)
        try:
            self._link_loop(node) if node.name == "scan" else self._link(node)
        except Fault as fault:
            node.track, node.fault, fault.node = None, fault, fault.node or node
        return node

    def steps_to_unroll(self, equation: JaxprEqn, loop: Loop, inputs: Sequence[Node]) -> int:
        """Without a carry, one step stands for all."""
        stacks = loop.of_role("stacked", inputs)
        is_along_the_axis = any(stack.track and stack.track.dim == 0 for stack in stacks)
        if is_along_the_axis or not any(node.track for node in inputs):
            return 0
        steps = loop.length if "carried" in loop.roles else min(loop.length, 1)
        return steps if steps <= MOST_LAYERS else 0

    def custom_call(
        self, equation: JaxprEqn, inputs: list[Node], results: list[Node], here: Sources
    ) -> list[Node]:
        if any(node.track for node in inputs):
            nodes = results + inputs
            self.custom_calls.append(
                Node("custom", (), nodes[0].dtype, nodes, {}, equation, 0, here)
            )
        return results

    def tracks_in_loop(self, node: Node) -> list[Track | None]:
        """Those of the body's carry and results, for a loop that stayed one node."""
        if id(node.params) in self._loop_tracks:
            return [result.track for result in self._loop_tracks[id(node.params)]]
        loop: Loop = node.params["loop"]
        return [None] * (len(loop.body.out_avals) + loop.by_reference * loop.roles.count("carried"))

    def _link_loop(self, node: Node) -> None:
        """A loop that stays one node may treat each position of the axis alone, as a batch."""
        loop: Loop = node.params["loop"]
        if any(a.track and a.track.dim == 0 for a in loop.of_role("stacked", node.inputs)):
            raise Fault("steps along the axis, as a recurrence does")
        _raise_faults(node.inputs)
        if not any(operand.track for operand in node.inputs):
            return
        if node.index == 0 or id(node.params) not in self._loop_tracks:
            self._loop_tracks[id(node.params)] = self._follow_body(node, loop)
        if track := self._loop_tracks[id(node.params)][node.index].track:
            is_stacked = node.index >= loop.roles.count("carried")
            node.track = Track(track.dim + is_stacked, track.scale, track.outer)
            if self.checks_constants:
                raise Fault(f"is a loop of more than {MOST_LAYERS} steps")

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
                break
        inside = (n for n in ancestors(carry + results) if n.order > node.order)
        if [c.track for c in carry] != [c.track for c in given] or not all(map(is_alone, inside)):
            raise Fault("is a loop whose steps mix the positions of the axis")
        return carry + results

    def _link(self, node: Node) -> None:
        operands = _main_operands(node)
        _raise_faults([operand for _, operand in operands])
        for i, operand in operands:
            if operand.track:
                link = link_of(node, i, operand.track)
                track = Track(link.dim, operand.track.scale * link.ratio, link.outer)
                if node.track not in (None, track):
                    raise _mismatch(node, track)
                if _is_broadcast(node, operand, operand.track.dim, link):
                    raise Fault("spreads one position over the whole axis")
                node.track = track
                node.links.append((operand, link))
        if node.track and self.checks_constants:
            for i, operand in operands:
                if not any(operand is linked for linked, _ in node.links):
                    _adopt(node, i)


def _main_operands(node: Node) -> list[tuple[int, Node]]:
    """All, unless the node joins them along the axis. Then all but the longest are its borders."""
    operands = list(enumerate(node.inputs))
    if node.name == "custom":
        return [operands[node.index]]
    live = [(i, a) for i, a in operands if a.track or a.fault]
    if node.name != "concatenate" or not live:
        return operands
    dim = node.params["dimension"]
    place, main = max(live, key=lambda pair: (pair[1].shape[dim], -pair[1].order))
    if not main.track or main.track.dim != dim:
        return operands
    if main.track.outer > 1:
        raise Fault("lengthens an axis that a reshape has merged with another")
    node.borders = [(int(i > place), a) for i, a in operands if i != place]
    return [(place, main)]


def is_alone(node: Node) -> bool:
    """Whether each position of the input's axis reads only itself in this node."""
    for operand, link in node.links:
        assert node.track and operand.track
        ours, theirs = node.track.scale, operand.track.scale
        if ours.denominator > 1 or link.reads(0, int(ours) - 1) != (0, theirs - 1):
            return False
        if node.length != operand.length * link.ratio:
            return False
    return True


def _raise_faults(operands: Sequence[Node]) -> None:
    for operand in operands:
        if operand.fault:
            raise Fault(operand.fault.reason, operand.fault.node, operand.fault.way_out)


def _mismatch(node: Node, other: Track) -> Fault:
    assert node.track
    if node.track.dim != other.dim:
        return Fault("pairs each position with every other, as attention does")
    # Two branches of one length came to it by different ratios. The stranger one is at fault.
    ratios = {n: link.ratio for n in ancestors([node]) for _, link in n.links}
    return Fault(FIXED, max(ratios, key=lambda n: ratios[n].numerator + ratios[n].denominator))


def _is_broadcast(node: Node, operand: Node, dim: int, link: Link) -> bool:
    stretches = node.name == "broadcast_in_dim" or RULES[node.name] is RULES["add"]
    return stretches and operand.shape[dim] == 1 < node.shape[link.dim]


def _adopt(node: Node, index: int) -> None:
    """Follows the axis backwards into an operand that the input has no part in.

    It must come from something uniform, as the counts of a mean come from a pool over ones.
    """
    operand, track = node.inputs[index], node.track
    assert track
    for dim in range(len(operand.shape) if operand.name != "empty" else 0):
        outer, link = 1 if node.name == "reshape" else track.outer, None
        with contextlib.suppress(Fault):
            link = link_of(node, index, Track(dim, outer=outer))
        if not link or operand.shape[dim] == 1:
            continue
        if (link.dim, link.outer) != (track.dim, track.outer):
            continue
        wanted = Track(dim, track.scale / link.ratio, outer)
        if operand.track is None:
            operand.track = wanted
            try:
                _check_uniform(operand, node)
            except Fault:
                operand.track, operand.links = None, []
                raise
        if operand.track != wanted:
            raise Fault(_POSITION, node)
        node.links.append((operand, link))


def _check_uniform(node: Node, user: Node) -> None:
    assert node.track
    for index in range(len(node.inputs)):
        _adopt(node, index)
    is_level = node.name == "broadcast_in_dim" or (
        node.name == "iota" and node.params["dimension"] != node.track.dim
    )
    if not (node.links or is_level):
        raise Fault(_POSITION, node if node.sources else user)
