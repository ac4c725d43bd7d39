"""Gives each value the least delay that its operands allow, and finds what must be kept for it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Hashable

from jaxpad.streaming._demands import Demand, demands_of
from jaxpad.streaming._moment import FAR
from jaxpad.streaming._steps.base import Kept, Spans, Step, TimeAxis, Want
from jaxpad.streaming._steps.borders import Strip
from jaxpad.streaming._steps.framewise import Framewise, Result, Signal
from jaxpad.streaming._timeline import Timeline


class Schedule:
    """Nothing here depends on the length of a chunk, so that may change from step to step.

    A pad puts frames before the signal's first, so its delay is negative. Such a value is not kept,
    but made from its operand's past whenever it is read. The same holds for positions, for values
    with two time axes, and for a border that copies frames which have not yet come.
    """

    def __init__(self, timeline: Timeline, held_back: int = 0) -> None:
        """No result is given before the signal has `held_back` frames."""
        self.timeline, self.period, self._held_back = timeline, timeline.period, held_back
        self.delays: dict[Step, list[int]] = {}  # For each time axis, in the value's own frames.
        self._waits: dict[Step, int] = {}  # The periods before a value's first frames are right.
        for step in timeline.steps:
            self._find_delays(step)
        self._make_only_what_is_needed()
        self.kept: dict[Hashable, Kept] = {}
        self.keepers: dict[Hashable, Step] = {}
        for step, demand in self.demands(self.period).items():
            own = _kept_by(step, demand)
            self.kept |= own
            self.keepers |= dict.fromkeys(own, step)

    def demands(self, frames: int) -> dict[Step, Demand]:
        """For a chunk of so many frames."""
        fresh = {step: spans for step in self.timeline.steps if (spans := self.fresh(step, frames))}
        roots = [*self.timeline.signals, *self.timeline.results]
        return demands_of([Want(step, fresh[step]) for step in roots], fresh)

    def fresh(self, step: Step, frames: int) -> Spans | None:
        """The new frames in each chunk, of a step that makes each of them once."""
        if isinstance(step, Strip):
            return (step.watched(int(frames * step.axis.rate), self._delay_of_strip(step)),)
        if len(step.axes) != 1 or self._waits[step] or self.delays[step][0] < 0:
            return None
        if not (step.is_live or step.is_recurrent or isinstance(step, Result)):
            return None
        return self._chunk(step, frames)

    def look_ahead(self) -> int:
        """The frames of input after a period that its results need."""
        timeline, period = self.timeline, self.period
        last = {result: self._frames(result.axes[0]) - 1 for result in timeline.results}
        for step in reversed(timeline.steps):
            if step in last:
                for operand, end in self._last_reads(step, last[step]):
                    last[operand] = max(last.get(operand, end), end)
        reads = (math.ceil((last[s] + 1) / s.axes[0].rate) for s in timeline.signals if s in last)
        read = max(reads, default=0)
        # An end that is cropped, or a reflected start, can hold a stream up for longer than that.
        delay = max(self.delays[result][0] / result.axes[0].rate for result in timeline.results)
        is_explained = math.ceil((read - period) / period) >= math.ceil(delay / period)
        return max(read - period, 0) if is_explained else math.ceil(delay)

    def offset(self, step: Step, axis: TimeAxis) -> int:
        """By how much a value is longer than its rate says, after a whole number of periods."""
        return axis.length(step.node) - int(self.timeline.base * axis.rate)

    def _frames(self, axis: TimeAxis) -> int:
        return int(axis.rate * self.period)

    def _chunk(self, step: Step, frames: int) -> Spans:
        return tuple(
            range(-d, int(frames * a.rate) - d) for a, d in zip(step.axes, self.delays[step])
        )

    def _last_reads(self, step: Step, last: int) -> list[tuple[Step, int]]:
        """Through the values with two axes, to those with one."""
        spans = (range(last + 1 - self._frames(step.axes[0]), last + 1),)
        waiting, seen, found = step.wants(spans), set(), []
        while waiting:
            if (want := waiting.pop()) not in seen and want.spans:
                seen.add(want)
                if len(want.spans) == 1:
                    found.append((want.step, want.spans[0][-1]))
                else:
                    waiting += want.step.wants(want.spans)
        return found

    def _delay_of_strip(self, strip: Strip) -> int:
        (delay,), wait = self.delays[strip.operands[0]], self._waits[strip.operands[0]]
        return delay if strip.is_last or not wait else max(delay, wait * self._frames(strip.axis))

    def _find_delays(self, step: Step) -> None:
        wait = max((self._waits[operand] for operand in step.operands), default=0)
        if isinstance(step, Strip):
            last = step.count - 1 + self._delay_of_strip(step)
            wait = 0 if step.is_last else max(last // self._frames(step.axis), wait)
        delays = [self._earliest(step, place) for place in range(len(step.axes))]
        # A frame must not be made before it is known whether the signal reaches that far.
        delays = [max(delay, -self.offset(step, axis)) for delay, axis in zip(delays, step.axes)]
        if isinstance(step, Signal | Result) or step.is_recurrent:
            delays = [max(delays[0], 0)]
        if isinstance(step, Result) and self._held_back:
            delays = [max(delays[0], math.ceil((self._held_back - 1) * step.axes[0].rate))]
        if wait and len(step.axes) == 1:
            ready = wait * self._frames(step.axes[0])
            if delays[0] >= ready or not step.is_cheap or isinstance(step, Result):
                delays, wait = [max(delays[0], ready)], 0
        self.delays[step], self._waits[step] = delays, wait

    def _earliest(self, step: Step, place: int) -> int:
        """The least delay on one axis at which the operands have made what the step reads."""
        if isinstance(step, Framewise):
            edges = zip(step.operands, step.places)
            return max(
                (d for o, places in edges for d, p in zip(self.delays[o], places) if p == place),
                default=-FAR,
            )

        def is_late_enough(delay: int) -> bool:
            spans = tuple(
                range(-delay, self._frames(axis) - delay) if i == place else range(-FAR, 1 - FAR)
                for i, axis in enumerate(step.axes)
            )
            return all(
                span.stop <= self._frames(axis) - own
                for operand, wanted in step.wants(spans)
                for span, axis, own in zip(wanted, operand.axes, self.delays[operand])
            )

        bound = 1
        while not is_late_enough(bound):
            bound *= 4
        least = min(-self.offset(step, step.axes[place]), bound)
        return least + bisect.bisect_left(range(least, bound + 1), True, key=is_late_enough)

    def _make_only_what_is_needed(self) -> None:
        """Raises a negative delay as far as the readers allow, since at 0 a value can be kept."""
        allowed: dict[tuple[Step, int], int] = {}
        for step in reversed(self.timeline.steps):
            delays = self.delays[step]
            for place, delay in enumerate(delays):
                delays[place] = max(delay, min(allowed.get((step, place), 0), 0))
            spans = (
                self.fresh(step, self.period)
                if isinstance(step, Strip)
                else self._chunk(step, self.period)
            )
            for operand, wanted in step.wants(spans or ()):
                for place, (span, axis) in enumerate(zip(wanted, operand.axes)):
                    latest = self._frames(axis) - span.stop
                    allowed[operand, place] = min(allowed.get((operand, place), latest), latest)


def _kept_by(step: Step, demand: Demand) -> dict[Hashable, Kept]:
    if not (demand.history and step.axes):
        return step.kept
    shape = step.shape((range(demand.history),))
    return step.kept | {(step, "past"): Kept("past", shape, step.node.dtype, step.node.track)}
