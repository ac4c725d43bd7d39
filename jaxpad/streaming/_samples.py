"""Compares the traces of a function at other lengths with its reading."""

from __future__ import annotations

import collections
import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from jaxpad._program.errors import described
from jaxpad._program.lengths.probes import Probes
from jaxpad._program.lengths.twins import DIFFERS, ENDS, has_same_form
from jaxpad._program.read import scans
from jaxpad._program.read.graph import Fault, Node, ancestors
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import gathers, moves, windows
from jaxpad.streaming._steps.base import Step
from jaxpad.streaming._steps.borders import Strip
from jaxpad.streaming._steps.windows import Windowing
from jaxpad.streaming._timeline import Timeline

SHORT = 31  # The frames of the first trace. As a prime, it shows any pad to a multiple too.
_MOST_SAMPLES = 1024
# JAX spells these in other ways, or leaves them out, where an axis is very short.
_SPELLED_BY_LENGTH = (gathers.Indexing, windows.Join, moves.Flip)


class Sample(NamedTuple):
    """One trace. If the stream cannot end there, `cause` says why, and the ends stop at that."""

    ends: Sequence[int]
    cause: str | None
    has_raised: bool = False


class Samples:
    """`probes` trace the function of the timeline, or one that is to be taken for it.

    Attributes:
        own: Where each of the `ends` lies in the timeline's trace.
        each: How far each of them moves with a period.
    """

    def __init__(self, timeline: Timeline, probes: Probes) -> None:
        self.timeline, self.probes = timeline, probes
        self.ends = [end for step in timeline.steps for end in step.ends]
        self.own = np.array([end.measure(end.node) for end in self.ends])
        self.each = np.array([int(end.rate * timeline.period) for end in self.ends])
        self._taken = {timeline.length: Sample(self.own.tolist(), None)}

    def at(self, length: int) -> Sample:
        if length not in self._taken:
            if len(self._taken) >= _MOST_SAMPLES:  # A server's signals end at ever more lengths.
                self._taken.popitem()
            self._taken[length] = self._take(length)
            self.probes.forget(length)
        return self._taken[length]

    def extended(self, length: int) -> np.ndarray:
        """The ends, if they move with the signal's. `length` is whole periods from the trace's."""
        return self.own + (length - self.timeline.length) // self.timeline.period * self.each

    @functools.cached_property
    def fewest_frames(self) -> int:
        """With fewer, JAX spells the same program differently, as it drops an axis of length 1."""
        timeline, period = self.timeline, self.timeline.period
        needs = [(step, 2) for step in timeline.steps]
        needs += [(s.operands[0], s.count + 1) for s in timeline.steps if isinstance(s, Strip)]
        spare = min(
            (axis.length(step.node) - need) // (axis.rate * period)
            for step, need in needs
            for axis in step.axes
        )
        return timeline.length - max(spare, 0) * period

    @property
    def short_length(self) -> int:
        """One at which the program can be compared in full. An earlier trace is preferred."""
        is_usable = self.timeline.period == 1 and self.fewest_frames <= SHORT < self.timeline.length
        return SHORT if is_usable else self.fewest_frames

    def _take(self, length: int) -> Sample:
        try:
            program = self.probes.trace(length)[0]
        except Exception as error:  # A function may refuse a shape in any way.
            return Sample([], described(error), has_raised=True)
        arguments, results = self.timeline.read(program)
        if length < self.fewest_frames:
            return Sample([], self._other_arithmetic(length, results))
        steps, twins = self.timeline.steps, self.timeline.twins_in(arguments, results)
        # Where the two programs part, the nodes before that have no twins. The last is the cause.
        lost = [s for s in steps if s.node in twins and not has_same_form(s.node, twins[s.node])]
        if lost or not twins:
            return Sample([], self._cause((lost or self.timeline.results)[-1], twins))
        ends: list[int] = []
        for step in steps:
            twin = twins.get(step.node, step.node)
            if _agrees(step, twin):
                ends += [end.measure(twin) for end in step.ends]
            elif isinstance(step, Windowing):
                cause = f"{step.node.place} then aligns its windows otherwise"
                return Sample([*ends, step.ends[0].measure(twin)], cause)
            else:
                return Sample(ends, self._cause(step, twins))
        return Sample(ends, None)

    def _cause(self, step: Step, twins: dict[Node, Node]) -> str:
        """An input or a constant has no line of its own, so its twin or a reader gives one."""
        readers = [other.node for other in self.timeline.steps if step in other.operands]
        nodes = [step.node, twins.get(step.node, step.node), *readers]
        place = next((node.place for node in nodes if node.sources), "f")
        return f"{place} {DIFFERS}"

    def _other_arithmetic(self, length: int, results: list[Node]) -> str | None:
        """For a very short trace. It may lack a pad, and whatever has no frames at that length."""
        timeline = self.timeline
        shortfall = timeline.length - length
        may_be_empty = {
            step.node
            for step in timeline.steps
            if any(axis.length(step.node) - shortfall * axis.rate < 1 for axis in step.axes)
        }
        ours, theirs = _arithmetic(timeline.result_nodes), _arithmetic(results)
        needed = _arithmetic(timeline.result_nodes, may_be_empty)
        more = (nodes[-1] for kind, nodes in theirs.items() if len(nodes) > len(ours[kind]))
        fewer = (
            nodes[-1]
            for kind, nodes in needed.items()
            if len(nodes) > len(theirs[kind]) and not _may_be_left_out(nodes[0])
        )
        return next((f"{node.place} {DIFFERS}" for node in (*more, *fewer)), None)


def _may_be_left_out(node: Node) -> bool:
    if node.name == "scan":
        return scans.stands_for_a_tree(node.params["loop"])
    return rule_of(node).idle(node, node) is not None


def _arithmetic(
    results: list[Node], left_out: Container[Node] = ()
) -> dict[tuple[object, ...], list[Node]]:
    """The operations on the signal, by their names and their literal numbers."""
    found: dict[tuple[object, ...], list[Node]] = collections.defaultdict(list)
    live: set[Node] = set()
    for node in ancestors(results, left_out):
        if node not in left_out and (node.name == "input" or not live.isdisjoint(node.inputs)):
            live.add(node)
            rule = rule_of(node)
            if node.inputs and not (rule.only_moves or isinstance(rule, _SPELLED_BY_LENGTH)):
                literals = (n for n in node.inputs if n.name == "constant" and n.is_known)
                numbers = (np.asarray(n.value).tobytes() for n in literals if not n.shape)
                found[node.name, *numbers].append(node)
    return found


def _agrees(step: Step, twin: Node) -> bool:
    try:
        return step.agrees(twin, ENDS)
    except Fault:
        return False
