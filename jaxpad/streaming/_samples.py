"""Compares the traces of a function at other lengths with its reading."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxpad._program.graph import Fault, Node
from jaxpad._program.probes import Probes
from jaxpad._program.twins import DIFFERS, ENDS, has_same_form
from jaxpad.streaming._steps.base import Step
from jaxpad.streaming._steps.windows import Window
from jaxpad.streaming._timeline import Timeline

REFUSED = -(2**40)  # In place of an end, from the first step on that a trace does otherwise.


class Sample(NamedTuple):
    """The ends in one trace. If the stream cannot end there, `cause` says why."""

    ends: np.ndarray | None  # None if the function raised, or if it is another program.
    cause: str | None
    has_raised: bool = False


class Samples:
    """`probes` trace the function of the timeline, or one that is to be taken for it.

    Attributes:
        own: Where each of the `ends` lies in the timeline's trace.
        each: How far each of them moves with a period.
    """

    def __init__(self, timeline: Timeline, probes: Probes) -> None:
        self.timeline, self._probes = timeline, probes
        self.ends = [end for step in timeline.steps for end in step.ends]
        self.own = np.array([end.measure(end.node) for end in self.ends])
        self.each = np.array([int(end.rate * timeline.period) for end in self.ends])
        self._taken = {timeline.length: Sample(self.own, None)}

    def at(self, length: int) -> Sample:
        if length not in self._taken:
            self._taken[length] = self._take(length)
            self._probes.forget(length)
        return self._taken[length]

    def extended(self, length: int) -> np.ndarray:
        """The ends, if they move with the signal's. `length` is whole periods from the trace's."""
        return self.own + (length - self.timeline.length) // self.timeline.period * self.each

    def _take(self, length: int) -> Sample:
        try:
            program = self._probes.trace(length)[0]
        except Exception as error:  # A function may refuse a shape in any way.
            return Sample(None, f"f raises {type(error).__name__}: {error}", has_raised=True)
        steps, twins = self.timeline.steps, self.timeline.twins_in(program)
        # Where the two programs part, the nodes before that have no twins. The last is the cause.
        lost = [s for s in steps if s.node in twins and not has_same_form(s.node, twins[s.node])]
        if lost or not twins:
            return Sample(None, self._cause((lost or self.timeline.results)[-1], twins))
        ends, count = np.full(len(self.ends), REFUSED), 0
        for step in steps:
            twin = twins.get(step.node, step.node)
            if not _agrees(step, twin):
                ends[min(count, len(ends) - 1)] = REFUSED
                if isinstance(step, Window):
                    return Sample(ends, f"{step.node.place} then aligns its windows otherwise")
                return Sample(ends, self._cause(step, twins))
            for end in step.ends:
                ends[count], count = end.measure(twin), count + 1
        return Sample(ends, None)

    def _cause(self, step: Step, twins: dict[Node, Node]) -> str:
        """An input or a constant has no line of its own, so its twin or a reader gives one."""
        readers = [other.node for other in self.timeline.steps if step in other.operands]
        nodes = [step.node, twins.get(step.node, step.node), *readers]
        place = next((node.place for node in nodes if node.sources), "f")
        return f"{place} {DIFFERS}"


def _agrees(step: Step, twin: Node) -> bool:
    try:
        return step.agrees(twin, ENDS)
    except Fault:
        return False
