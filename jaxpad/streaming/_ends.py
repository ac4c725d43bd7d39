"""Finds where each value ends, for a signal of any length.

Strides and pads treat the last frames by the length's remainder, in Python, so only a trace at that
remainder shows it. A codec has hundreds of remainders, but each of its layers tells only a few
apart. So each end is explained as a `Length` of an earlier one, and a length is traced only if it
would settle a doubt.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpad._program.lengths.domain import Domain, Test
from jaxpad._program.lengths.fit import Fit
from jaxpad._program.lengths.length import Size, at
from jaxpad._program.lengths.twins import DIFFERS
from jaxpad._program.read.graph import Fault
from jaxpad.streaming._samples import SHORT, Samples
from jaxpad.streaming._steps.base import End
from jaxpad.streaming._steps.windows import Windowing

_LARGEST_TABLE = 64  # Remainders, of which each takes a trace.
_SMALL_STRIDE = 16  # Up to this, a layer is seen at every remainder, even if a formula fits.


class Ends:
    """A table with a row for each remainder of a signal's length.

    `answers` are those that the function got for its comparisons of the length.

    Attributes:
        cycle: The frames of input after which the ends repeat. It is a multiple of the period.
        is_allowed: Whether the frames that have been given out were right for such a signal.
    """

    def __init__(self, samples: Samples, answers: Sequence[Test]) -> None:
        self._samples, self._timeline = samples, samples.timeline
        base, period = self._timeline.base, self._timeline.period
        self.cycle = period * self._periods_in_a_cycle()
        lengths = base + np.arange(self.cycle)
        places = [0, 1 % self.cycle, self.cycle * 5 // 13, self.cycle * 8 // 11, -1]
        self._tried = {self._timeline.length, *lengths[places].tolist()}
        for answer in answers:
            if np.all(answer.at([np.array(sorted(self._tried))])):
                self._tried.update(lengths[~answer.at([lengths])][:1].tolist())
        while not (found := self._explained()):
            pass
        domain, ends = found
        columns = (np.broadcast_to(at(end, [lengths]), lengths.shape) for end in ends)
        self._offsets = np.stack(list(columns), 1) - (lengths // period)[:, None] * samples.each
        least = samples.own - base // period * samples.each
        self.is_allowed = domain.holds([lengths]) & (self._offsets >= least).all(1)
        self._offsets[~self.is_allowed] = least + samples.each

    def offsets(self, columns: Sequence[End]) -> np.ndarray:
        """How far each of those ends lies past the last whole period."""
        places = {end: place for place, end in enumerate(self._samples.ends)}
        return self._offsets[:, [places[end] for end in columns]]

    def at(self, length: int) -> np.ndarray:
        """The ends for a signal of a length that is allowed."""
        periods = length // self._timeline.period
        return self._offsets[length % self.cycle] + periods * self._samples.each

    def holds_for(self, samples: Samples, length: int) -> bool:
        """Whether another function, whose steps are the same, also ends as this table says."""
        length = self._timeline.base + length % self._timeline.base
        sample = samples.at(length)
        is_allowed = not sample.cause and self.is_allowed[length % self.cycle]
        return is_allowed and np.array_equal(sample.ends, self.at(length))

    def cause(self, remainder: int) -> str:
        """Why a signal cannot end there."""
        sample = self._samples.at(self._timeline.base + remainder)
        return sample.cause or "f crops frames that have been given out"

    def _periods_in_a_cycle(self) -> int:
        """More than 1 only if `f` pads or crops to a multiple that none of its strides need."""
        timeline = self._timeline

        def repeats_after(count: int, length: int = 0) -> bool:
            sample = self._samples.at(length := length or timeline.length + count * timeline.period)
            return not sample.cause and np.array_equal(sample.ends, self._samples.extended(length))

        if repeats_after(1, SHORT if self._samples.short_length == SHORT else 0):
            return 1
        count = math.gcd(timeline.base, timeline.longer - timeline.length) // timeline.period
        for factor in _divisors(count)[1:]:
            is_prime = len(_divisors(factor)) == 2
            while is_prime and count % factor == 0 and repeats_after(count // factor):
                count //= factor
        return count

    def _explained(self) -> tuple[Domain, list[Size]] | None:
        """The lengths at which a signal may end, and the ends. None if it has tried another."""
        timeline = self._timeline
        domain = Domain([range(timeline.base, timeline.base + self.cycle)], (timeline.length,))
        samples = {length: self._samples.at(length) for length in sorted(self._tried)}
        moduli = [m for m in _divisors(self.cycle) if 1 < m <= _LARGEST_TABLE]
        fit = Fit(domain, [(length,) for length in samples], moduli)
        steps = [step for step in timeline.steps for _ in step.ends]
        ends: list[Size] = []
        for column, step in enumerate([*steps, None]):
            goes_on = [len(s.ends) > column or not s.cause for s in samples.values()]
            if not all(goes_on):
                _allow_only(fit, list(samples), goes_on, ends[-1:])
                if self._tries(fit.telling_sizes([(length,) for length in samples]).values()):
                    return None
                samples = {n: sample for n, sample in samples.items() if domain.holds([n])}
                fit = fit.for_fewer([(length,) for length in samples])
                if len(samples) < 3 and self._tries(set(domain.trials[0].tolist()) - self._tried):
                    return None
            if step is None:
                break
            try:
                ends.append(fit.integer([s.ends[column] for s in samples.values()], ends[-1:]))
            except Fault:
                raise Fault(DIFFERS, step.node, "pad the signal to a multiple outside f") from None
        if self._tries(fit.telling_sizes([(length,) for length in self._tried]).values()):
            return None
        for step, end in zip(steps, ends):
            if isinstance(step, Windowing) and step.link.ratio.denominator <= _SMALL_STRIDE:
                remainders = end % step.link.ratio.denominator
                seen = at(remainders, [np.array(list(samples))])
                is_new = ~np.isin(at(remainders, domain.trials), seen)
                if is_new.any() and self._tries(domain.trials[0][is_new][-1:].tolist()):
                    return None
        return domain, ends

    def _tries(self, lengths: Iterable[int]) -> bool:
        """Whether there was a new one. Only one is tried, as it may settle the others."""
        new = max(set(lengths) - self._tried, default=None)
        self._tried.update([new] if new else [])
        return new is not None


def _allow_only(fit: Fit, lengths: list[int], is_allowed: list[bool], near: list[Size]) -> None:
    """If those follow no formula, only the lengths that are like the reading's own are left."""
    domain = fit.domain
    try:
        domain.require(Test(fit.integer(list(map(int, is_allowed)), near), operator.ne))
    except Fault:
        distances = np.subtract(lengths, domain.witness)
        step = math.gcd(*distances[is_allowed].tolist(), len(domain.ranges[0]))
        is_right = ((distances % step == 0) == is_allowed).all()
        distance = domain.lengths[0] - domain.witness[0]
        domain.require(Test(distance % step if is_right else distance, operator.eq))


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
