"""The walk of a stream. What it opens up depends on what grows with the signal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._program.follow import Follower
from jaxpad._program.read import calls, nearest, scans
from jaxpad._program.read.graph import Node
from jaxpad._program.read.walk import MOST_LAYERS
from jaxpad.streaming._steps.custom import CustomsOpened


class Choices(NamedTuple):
    """Those that two traces of different lengths lead to.

    Attributes:
        opened: For each loop and each `cond`, whether its programs take its place.
        fixed_scans: The lengths of the associative scans along other axes than time.
    """

    opened: list[bool]
    fixed_scans: set[int]

    @classmethod
    def of(cls, program: ClosedJaxpr, longer: ClosedJaxpr) -> Choices:
        opened = list(map(_holds_signals, calls.controls_in(program), calls.controls_in(longer)))
        lengths = zip(scans.lengths_of_scans(program), scans.lengths_of_scans(longer))
        return cls(opened, {ours for ours, theirs in lengths if ours == theirs})


def _holds_signals(equation: JaxprEqn, twin: JaxprEqn) -> bool:
    """Whether it keeps its number of steps, while what it works on grows."""
    both = equation, twin
    lengths = {loop.length if loop else 1 for loop in map(calls.loop_of, both)}
    shapes = [[t.shape for t in calls.types_of([*e.invars, *e.outvars])] for e in both]
    return len(lengths) == 1 and max(lengths) <= MOST_LAYERS and shapes[0] != shapes[1]


class Reader(Follower, CustomsOpened):
    """It follows the batch too."""

    def __init__(self, program: ClosedJaxpr, choices: Choices) -> None:
        super().__init__()
        each = zip(calls.controls_in(program), choices.opened)
        self._opened = {id(equation) for equation, is_opened in each if is_opened}
        self._fixed_scans = choices.fixed_scans

    def equations(self, equations: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        return scans.with_loops(equations, self._fixed_scans)

    def steps_to_unroll(self, equation: JaxprEqn, loop: calls.Loop, inputs: Sequence[Node]) -> int:
        return loop.length if id(equation) in self._opened else 0

    def opens_branches(self, equation: JaxprEqn, inputs: Sequence[Node]) -> bool:
        return id(equation) in self._opened

    def keeps_resize(self, equation: JaxprEqn) -> bool:
        """One that takes the nearest frame is a gather, which streams as it is."""
        return bool(nearest.divisions_in(equation))
