"""Finds the lengths for which the reading of a function holds.

Python may branch on the length, and a far slice is empty in a short trace. So the function is
traced with a symbol, which shows where its comparisons change. Plain traces are then compared with
the reading there, and at a few long and short lengths. Bisection finds where a change is.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.lengths.domain import Domain, Test
from jaxpad._program.lengths.length import Length
from jaxpad._program.lengths.probes import MOST_FRAMES, ladder, spare_traces
from jaxpad._program.lengths.twins import DIFFERS
from jaxpad._program.read.graph import Fault
from jaxpad.streaming._ends import Ends
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._steps.indexing import Gathering, Scattering
from jaxpad.streaming._steps.windows import Windowing

_MOST_IN_FLOAT32 = 2**21  # Past that, the positions of some resizes begin to round.
_PAST_THE_MOST = "it has passed the stream's max_length"
_COST_OF_INDICES = 1024  # In steps. Each trace compiles the computation of its own.
_TOP_RUNG = 2**20
_MOST_INDICES = 2**24  # That are computed to compare a trace.


class Limit(NamedTuple):
    """The last length at which the reading holds, and what is different past it."""

    length: int
    cause: str


class Limits:
    """`table` has the ends of another function with the same steps, if they are known.

    Attributes:
        change: Where the function begins to do something else, for long signals.
        longest: That, or else the greatest length that the stream was made for.
    """

    def __init__(self, samples: Samples, table: Ends | None = None) -> None:
        self._samples, self.timeline, self._table = samples, samples.timeline, table
        symbolic = samples.probes.symbolic(self.timeline.length)
        (self._lengths,), self._answers = symbolic.domain.ranges, symbolic.answers
        self._changes = sorted({n for answer in self._answers for n in self._changes_of(answer)})
        self._affordable = samples.probes.affordable(self.timeline.length, self.timeline.longer)
        self._indexing = [s for s in self.timeline.steps if isinstance(s, Gathering | Scattering)]
        cost = len(self.timeline.steps) + _COST_OF_INDICES * len(self._indexing)
        self._spare_traces = spare_traces(cost) if symbolic.traced is None else 0
        self._unit = math.gcd(self.timeline.base, self.timeline.longer - self.timeline.length)
        self._check_neighbours()
        self.change = self._find_change()
        most = self.timeline.max_length
        self.longest = self.change or (Limit(most, _PAST_THE_MOST) if most else None)

    @property
    def table(self) -> Ends:
        """It takes more traces, so it is made only for an end, or to find a change."""
        self._table = self._table or Ends(self._samples, self._answers)
        return self._table

    @functools.cached_property
    def held_back(self) -> int:
        """The frames that a signal must have before any is given out, as a shorter one differs."""
        fewest = self._samples.fewest_frames
        changes = [n for n in self._suspects if fewest <= n < self.timeline.length]
        samples = map(self._samples.at, [self._samples.short_length, *changes])
        if all(not sample.cause or sample.has_raised for sample in samples) or not self.shortest:
            return 0
        return self.shortest.length if self.shortest.length > fewest else 0

    @functools.cached_property
    def shortest(self) -> Limit | None:
        known, short = self.timeline.length, self._samples.short_length
        for start in sorted({1, short, *(n for n in self._suspects if n < known)}, reverse=True):
            length = self._next_allowed(start)
            while length < known and self._samples.at(length).has_raised:
                length = self._next_allowed(2 * length)
            if length < known and (cause := self._cause(length)):
                return Limit(self._next_allowed(self._last_like(length, known) + 1), cause)
            known = min(known, length)
        return None

    def check_end(self, length: int) -> None:
        """Raises if the function is another program for a signal of so many frames."""
        self.check_reach(length)
        if (limit := self.shortest) and 0 < length < limit.length:
            raise ArgumentValueError(
                f"a signal ended after {length} frames, but with fewer than {limit.length}, "
                f"{limit.cause}; call f on the whole signal"
            )

    def check_trace(self, length: int) -> None:
        """Python that needs a real int may single out any length, so a known one is traced."""
        if length <= self._long_length and (cause := self._cause(length)):
            raise ArgumentValueError(
                f"a signal ended after {length} frames, and at that length {cause}; call f on the "
                "whole signal"
            )

    def check_reach(self, length: int) -> None:
        if (limit := self.longest) and length > limit.length:
            way_out = "call f on the whole signal" if self.change else "give a larger one"
            raise ArgumentValueError(
                f"a signal has reached {length} frames, but with more than {limit.length}, "
                f"{limit.cause}; {way_out}"
            )

    @functools.cached_property
    def _suspects(self) -> list[int]:
        """Where a comparison changes. One of real ints is not seen, so a ladder is tried too."""
        if not self._spare_traces:
            return self._changes
        timeline, count = self.timeline, self._spare_traces
        rungs = ladder(self._samples.fewest_frames, min(self._long_length, _TOP_RUNG), count)
        return [*self._changes, *(n + (timeline.length - n) % timeline.period for n in rungs)]

    def _check_neighbours(self) -> None:
        """A remainder of a real int may choose the program, and then no length is safe."""
        timeline = self.timeline
        for count in range(1, self._spare_traces // 6):
            length = timeline.length + count * self.table.cycle
            if length < timeline.longer and (cause := self._cause(length)):
                raise Fault(f"with {length} frames, {cause}", way_out="take that test out of f")

    def _changes_of(self, answer: Test) -> Iterator[int]:
        """The nearest lengths on each side for which it is false. `Ends` sees to remainders."""
        length, period = self.timeline.length, self.timeline.period
        domain = Domain([self._lengths], (length,))
        assert isinstance(answer.length, Length)
        domain.try_its_root(answer.length)
        (trials,) = domain.trials
        is_true = answer.at([trials])
        if (is_true != answer.at([trials + period])).any():
            yield from trials[~is_true & (trials < length)][-1:].tolist()
            yield from trials[~is_true & (trials > length)][:1].tolist()

    def _find_change(self) -> Limit | None:
        known = self.timeline.length
        changes = (n for n in self._suspects if known < n <= self._affordable)
        for length in sorted({*changes, self._long_length}):
            length = length if self._is_aligned(length) else self._next_allowed(length)
            if cause := self._cause(length):
                return Limit(self._next_allowed(self._last_like(length, known)) - 1, cause)
            known = known if self._samples.at(length).has_raised else length
        return None

    def _last_like(self, wrong: int, right: int) -> int:
        """On the way from a length that differs to one that does not, the last that differs."""

        def is_right(length: int) -> bool:
            return self._cause(self._next_allowed(length)) is None

        step = 1 if wrong < right else -1
        way = range(wrong + step, right, step)
        if not way or is_right(way[0]):  # A comparison has shown the very place.
            return wrong
        return wrong + step * bisect.bisect(way, False, key=is_right)

    def _is_aligned(self, length: int) -> bool:
        return (length - self.timeline.length) % self._unit == 0

    def _next_allowed(self, length: int) -> int:
        return length + int(np.roll(self.table.is_allowed, -length % self.table.cycle).argmax())

    def _cause(self, length: int) -> str | None:
        """What is different at a length. If the function raises, no whole call can disagree."""
        samples, sample = self._samples, self._samples.at(length)
        if sample.cause or length < samples.fewest_frames:
            return None if sample.has_raised else sample.cause
        expected = samples.extended(length) if self._is_aligned(length) else self.table.at(length)
        # A crop at the far end has no step, so there is no line to name.
        return None if np.array_equal(sample.ends, expected) else f"f {DIFFERS}"

    @functools.cached_property
    def _long_length(self) -> int:
        timeline, base = self.timeline, self.timeline.base
        fastest = max(axis.rate for step in timeline.steps for axis in step.axes)
        most = min(MOST_FRAMES // fastest, self._affordable, timeline.max_length or MOST_FRAMES)
        if count := sum(math.prod(step.node.inputs[1].shape) for step in self._indexing):
            most = min(most, int(base * math.sqrt(_MOST_INDICES / count)))
        if self._indexing or any(isinstance(s, Windowing) and s.rounds for s in timeline.steps):
            most = min(most, _MOST_IN_FLOAT32 // fastest)
        times = max((most - timeline.length) // self._unit, 0)
        while times > 1 and self._samples.at(timeline.length + times * self._unit).has_raised:
            times = math.isqrt(times)  # As a model with a table of positions does.
        return timeline.length + times * self._unit
