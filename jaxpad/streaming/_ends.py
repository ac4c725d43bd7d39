"""Finds where each value ends, for a signal of any length.

Strides and pads treat the last frames by the length's remainder, in Python, so only a trace at that
remainder shows it. A codec has hundreds of remainders, but each of its layers tells only a few
apart. So each end is explained by the remainder of an earlier one, and a length is traced only if
some layer has not yet been seen at the remainder that it would give there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from jaxpad._program.graph import Fault
from jaxpad._program.twins import DIFFERS
from jaxpad.streaming._samples import REFUSED, Sample, Samples
from jaxpad.streaming._steps.base import End, Step

_MOST_PERIODS = 64  # After which the ends must repeat.


class Ends:
    """A table with a row for each remainder of a signal's length.

    Attributes:
        cycle: The frames of input after which the ends repeat. It is a multiple of the period.
        offsets: For each of the `columns`, how far it lies past the last whole period.
        is_allowed: Whether the frames that have been given out were right for such a signal.
    """

    def __init__(self, samples: Samples, columns: Sequence[End]) -> None:
        self._samples, self._timeline, self._ends = samples, samples.timeline, samples.ends
        self._earlier = _earlier_ends(self._timeline.steps, self._ends)
        base, period = self._timeline.base, self._timeline.period
        self._seen = {self._timeline.length: samples.at(self._timeline.length)}
        self.cycle = period * self._periods_in_a_cycle()

        lengths = base + np.arange(self.cycle)
        self._offsets = self._find(lengths) - (lengths // period)[:, None] * samples.each
        least = samples.own - base // period * samples.each
        self.is_allowed = (self._offsets >= least).all(1)
        self._offsets[~self.is_allowed] = least + samples.each
        places = {end: place for place, end in enumerate(self._ends)}
        self.offsets = self._offsets[:, [places[end] for end in columns]]

    def at(self, length: int) -> np.ndarray:
        """The ends for a signal of a length that is allowed."""
        periods = length // self._timeline.period
        return self._offsets[length % self.cycle] + periods * self._samples.each

    def holds_for(self, samples: Samples, length: int) -> bool:
        """Whether another function, whose steps are the same, also ends as this table says."""
        length = self._timeline.base + length % self._timeline.base
        sample = samples.at(length)
        if sample.ends is None or sample.cause or not self.is_allowed[length % self.cycle]:
            return False
        return np.array_equal(sample.ends, self.at(length))

    def cause(self, remainder: int) -> str:
        """Why a signal cannot end there."""
        sample = self._samples.at(self._timeline.base + remainder)
        return sample.cause or "f crops frames that have been given out"

    def _periods_in_a_cycle(self) -> int:
        """More than 1 only if `f` pads or crops to a multiple that none of its strides need."""
        timeline = self._timeline
        for count in range(1, _MOST_PERIODS + 1):
            if timeline.base // timeline.period % count == 0:
                length = timeline.length + count * timeline.period
                ends = self._sample(length).ends
                if ends is not None and (ends == self._samples.extended(length)).all():
                    return count
        raise Fault(DIFFERS, timeline.result_nodes[0], "pad the signal to a multiple outside f")

    def _find(self, lengths: np.ndarray) -> np.ndarray:
        """The ends at each length. Those of a refused one are far below zero."""
        for index in {0, 1, len(lengths) * 5 // 13, len(lengths) * 8 // 11, len(lengths) - 1}:
            self._sample(int(lengths[index % len(lengths)]))
        while True:
            found, is_known = self._predict(lengths)
            for length in lengths[~is_known].tolist():
                if self._sample(length).ends is not None:
                    break
            if is_known.all():
                return found

    def _predict(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        traced = {length: s.ends for length, s in self._seen.items() if s.ends is not None}
        seen = np.array([[length, *ends] for length, ends in traced.items()])
        found = np.zeros((len(lengths), seen.shape[1]), np.int64)
        found[:, 0] = lengths
        is_refused = np.isin(lengths, list(set(self._seen) - set(traced)))
        is_known = np.ones(len(lengths), bool)
        for column in range(1, seen.shape[1]):
            seen = seen[seen[:, column - 1] != REFUSED]
            source, modulus, step, table = self._explain(column, seen)
            cycles, remainders = np.divmod(found[:, source], modulus)
            values = np.array([table.get(remainder, 0) for remainder in remainders.tolist()])
            is_known &= is_refused | np.isin(remainders, list(table))
            is_refused |= is_known & (values == REFUSED)
            found[:, column] = cycles * step + values
        found[is_refused] = REFUSED
        return found[:, 1:], is_known

    def _explain(self, column: int, seen: np.ndarray) -> tuple[int, int, int, dict[int, int]]:
        """The simplest rule that fits: an earlier column, a modulus of it, what this column gains
        for each, and what it holds at each remainder. Column 0 is the length of the input.
        """
        simplest_first = sorted(self._rules(column), key=lambda rule: (rule[0], -rule[1]))
        ends = seen[:, column]
        for modulus, source, step in simplest_first:
            cycles, remainders = np.divmod(seen[:, source], modulus)
            values = np.where(ends == REFUSED, REFUSED, ends - cycles * step)
            pairs = set(zip(remainders.tolist(), values.tolist()))
            if len(table := dict(pairs)) == len(pairs):
                return source, modulus, step, table
        raise Fault(DIFFERS, self._ends[column - 1].node)

    def _rules(self, column: int) -> Iterator[tuple[int, int, int]]:
        end = self._ends[column - 1]
        for source in {0, self._earlier[end]}:
            rate = self._ends[source - 1].rate if source else 1
            ratio, whole = end.rate / rate, int(self.cycle * rate)
            for modulus in _divisors(whole):
                if modulus % ratio.denominator == 0:
                    yield modulus, source, int(modulus * ratio)

    def _sample(self, length: int) -> Sample:
        """The table is explained by these alone. Other samples may lie past a limit."""
        return self._seen.setdefault(length, self._samples.at(length))


def _earlier_ends(steps: Sequence[Step], ends: Sequence[End]) -> dict[End, int]:
    """For each end, the column of the latest one that its value is made from."""
    columns = {end: column for column, end in enumerate(ends, 1)}
    latest: dict[Step, int] = {}
    earlier = {}
    for step in steps:
        latest[step] = max((latest[operand] for operand in step.operands), default=0)
        for end in step.ends:
            earlier[end], latest[step] = latest[step], columns[end]
    return earlier


def _divisors(number: int) -> set[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return {*small, *(number // n for n in small)}
