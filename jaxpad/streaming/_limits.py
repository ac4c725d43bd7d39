"""Finds the lengths for which the reading of a function holds.

Python may branch on the length, and a far slice is empty in a short trace. So the function is
traced at a few long lengths and at a short one. Where it differs, bisection finds the change.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.calls import constants_in
from jaxpad._program.twins import DIFFERS
from jaxpad.streaming._ends import Ends
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._steps.borders import Strip
from jaxpad.streaming._steps.indexing import Gathering, Scattering

_MOST_FRAMES = 2**21  # Of any value in a trace. Past that, positions in float32 begin to round.
_MOST_ELEMENTS = 2**24  # In the arrays that are computed for a trace.
_MULTIPLES = (8, 1024)  # Of the timeline's length. The first is for models that refuse the second.


class Limit(NamedTuple):
    """The last length at which the reading holds, and what is different past it."""

    length: int
    cause: str


class Limits:
    """`table` takes more traces, so it is called only to find a change, or the shortest length."""

    def __init__(self, samples: Samples, table: Callable[[], Ends]) -> None:
        self._samples, self._timeline, self._table = samples, samples.timeline, table
        self.longest = self._find_longest()

    @functools.cached_property
    def shortest(self) -> Limit | None:
        length = self._fewest_frames()
        while length < self._timeline.length:
            length = self._next_allowed(length)
            if cause := self._cause(length):
                first = self._first(length, self._timeline.length, holds=True)
                return Limit(self._next_allowed(first), cause)
            if not self._samples.at(length).has_raised:
                break
            length *= 2
        return None

    def check_end(self, length: int) -> None:
        """Raises if the function is another program for a signal of so many frames."""
        self.check_reach(length)
        if (limit := self.shortest) and 0 < length < limit.length:
            raise ArgumentValueError(
                f"a signal ended after {length} frames, but with fewer than {limit.length}, "
                f"{limit.cause}; call f on the whole signal"
            )

    def check_reach(self, length: int) -> None:
        if (limit := self.longest) and length > limit.length:
            raise ArgumentValueError(
                f"a signal has reached {length} frames, but with more than {limit.length}, "
                f"{limit.cause}; call f on the whole signal"
            )

    def _find_longest(self) -> Limit | None:
        known = self._timeline.length
        for length in self._long_lengths():
            if cause := self._cause(length):
                first = self._next_allowed(self._first(known, length, holds=False))
                return Limit(first - 1, cause)
            if self._samples.at(length).has_raised:  # As one with a table of positions does.
                break
            known = length
        return None

    def _first(self, start: int, stop: int, holds: bool) -> int:
        """The first length in between at which the reading starts to hold, or ceases to."""

        def has_changed(length: int) -> bool:
            return (self._cause(self._next_allowed(length)) is None) == holds

        return start + bisect.bisect_left(range(start, stop), True, key=has_changed)

    def _next_allowed(self, length: int) -> int:
        table = self._table()
        return length + int(np.roll(table.is_allowed, -length % table.cycle).argmax())

    def _cause(self, length: int) -> str | None:
        """What is different at a length. If the function raises, no whole call can disagree."""
        samples, sample = self._samples, self._samples.at(length)
        if sample.ends is None or sample.cause:
            return None if sample.has_raised else sample.cause
        is_aligned = (length - self._timeline.length) % self._timeline.base == 0
        expected = samples.extended(length) if is_aligned else self._table().at(length)
        # A crop at the far end has no step, so there is no line to name.
        return None if np.array_equal(sample.ends, expected) else f"f {DIFFERS}"

    def _long_lengths(self) -> list[int]:
        timeline, base = self._timeline, self._timeline.base
        if timeline.has_dense_resizes:
            return []
        fastest = max(axis.rate for step in timeline.steps for axis in step.axes)
        # An array from NumPy may grow with the square of the length, as a mask does.
        affordable = math.sqrt(_MOST_ELEMENTS / max(self._elements_that_grow(), 1))
        most = min(_MOST_FRAMES // (fastest * base), int(affordable))
        multiples = {min(multiple, most) for multiple in _MULTIPLES}
        return [timeline.length + (times - 1) * base for times in sorted(multiples) if times > 1]

    def _elements_that_grow(self) -> int:
        """Those of the constants, and of the indices that are computed to compare a trace."""
        timeline = self._timeline
        shorter, longer = (
            sum(map(np.size, constants_in(timeline.probes.trace(length)[0])))
            for length in (timeline.length, timeline.longer)
        )
        indexing = [step for step in timeline.steps if isinstance(step, Gathering | Scattering)]
        return longer - shorter + sum(math.prod(step.node.inputs[1].shape) for step in indexing)

    def _fewest_frames(self) -> int:
        """With fewer, JAX spells the same program differently, as it drops an axis of length 1."""
        timeline, period = self._timeline, self._timeline.period
        needs = [(step, 2) for step in timeline.steps]
        needs += [(s.operands[0], s.count + 1) for s in timeline.steps if isinstance(s, Strip)]
        spare = min(
            (axis.length(step.node) - need) // (axis.rate * period)
            for step, need in needs
            for axis in step.axes
        )
        return timeline.length - max(spare, 0) * period
