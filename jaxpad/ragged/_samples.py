"""Chooses the plain traces from which a function is read, if it needs real ints."""

from __future__ import annotations

import bisect
import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.domain import Domain, Point, Test
from jaxpad._program.lengths.fit import NO_FORMULA, Fit
from jaxpad._program.lengths.length import at
from jaxpad._program.lengths.merge import lined_up, merged, require_fitting_shapes
from jaxpad._program.read.graph import Fault, Program
from jaxpad.ragged._traces import Traces

_FIRST_TRACES, _MOST_TRACES = 10, 48
_MISSES_BEFORE_A_SURVEY, _MISSES_AFTER = 4, 12
_MODULI, _DRAWS = range(2, 9), 256


class _Runs(NamedTuple):
    """The sizes of one axis that have one form: from the largest down, `width` in every `step`.

    Those below `least` are not drawn. They may only be spelled differently, as the check will tell.
    """

    step: int
    width: int = 1
    least: int = 1

    def sizes(self, largest: int) -> np.ndarray:
        sizes = np.arange(self.least, largest + 1)
        return sizes[(largest - sizes) % self.step < self.width]


def from_plain_traces(samples: Samples) -> tuple[Program, Domain]:
    if not (found := _from_draws(samples, _MISSES_BEFORE_A_SURVEY)):
        samples.survey()
        found = _from_draws(samples, _MISSES_AFTER)
    if not found:
        raise samples.fault or Fault(NO_FORMULA)
    return found


def _from_draws(samples: Samples, misses_left: int) -> tuple[Program, Domain] | None:
    domain, rng = samples.domain(), np.random.default_rng(0)
    for turn in range(2 * _MOST_TRACES):
        programs = samples.within(domain)
        if len(programs.keys() - samples.surveyed) < _FIRST_TRACES and turn < _MOST_TRACES:
            size = tuple(int(rng.choice(own)) for own in samples.choices(domain, 4))
        else:
            fit = Fit(domain, list(programs), _MODULI)
            program = merged(list(programs.values()), fit)
            sizes = fit.telling_sizes(samples.tried) or _untying_sizes(domain, samples, rng)
            if not sizes:
                require_fitting_shapes(program, domain)
                return program, domain
            size = with_lengths(samples.largest, sizes.items())
        misses_left -= size not in samples.tried and not samples.take(size)
        if not misses_left or len(samples.tried) - len(samples.surveyed) >= _MOST_TRACES:
            break
    return None


def _untying_sizes(domain: Domain, samples: Samples, rng: np.random.Generator) -> dict[int, int]:
    """A remainder that has not varied, or two that have varied together, could be mistaken."""
    drawn = zip(*(rng.choice(own, _DRAWS).tolist() for own in samples.choices(domain, 8)))
    taken = samples.within(domain)
    points = [*taken, *(size for size in drawn if size not in samples.tried)]
    sizes = list(np.array(points).T)
    remainders = [(at(a, sizes) % m, m) for a, m in domain.divisions() if m in _MODULI]
    marks = np.array([sizes[0] > 0, *(own == n for own, m in remainders for n in range(m))])
    marks ^= marks[:, :1]  # Opposites are tied too.
    seen = marks[:, : len(taken)]
    _, firsts, groups = np.unique(seen, axis=0, return_index=True, return_inverse=True)
    untied = (marks != marks[firsts[groups.ravel()]]).sum(0)
    return dict(enumerate(points[untied.argmax()])) if untied.any() else {}


class Samples:
    def __init__(self, traces: Traces, largest: Point) -> None:
        self._traces, self.largest = traces, largest
        self.programs: dict[Point, Program] = {}
        self.tried: list[Point] = []
        self.surveyed: set[Point] = set()  # These vary one axis alone, so they tell a fit little.
        self.fault: Fault | None = None  # Why the first trace that did not line up did not.
        self.take(largest)
        self._runs: list[_Runs] = []
        for axis, top in enumerate(largest):
            if not (runs := self._runs_of(axis, [])) and self.fault and top > 2:
                raise self.fault
            self._runs.append(runs or _Runs(top))

    def take(self, size: Point) -> bool:
        """Whether its trace has the form of the others."""
        if size not in self.tried:
            self.tried.append(size)
            if isinstance(program := self._traces.plain(size), Program):
                try:
                    lined_up([self.programs.get(self.largest, program), program])
                    self.programs[size] = program
                except Fault as fault:
                    self.fault = self.fault or fault
        return size in self.programs

    def domain(self) -> Domain:
        domain = Domain([range(1, n + 1) for n in self.largest], self.largest)
        for length, top, runs in zip(domain.lengths, self.largest, self._runs):
            domain.require(Test(length - top, operator.le))
            domain.require(Test((top - length) % runs.step - runs.width, operator.lt))
        domain.is_open = False
        return domain

    def within(self, domain: Domain) -> dict[Point, Program]:
        return {size: program for size, program in self.programs.items() if domain.holds(size)}

    def choices(self, domain: Domain, parts: int) -> list[np.ndarray]:
        """On each axis. Short sizes are often spelled differently, so the first part is left."""
        longer = (own[len(own) // parts :] for own in domain.trials)
        return [own[own >= runs.least] for own, runs in zip(longer, self._runs)]

    def survey(self) -> None:
        """Finds for each axis whether the draws failed by being short, or by lying between runs."""
        misses, before = [size for size in self.tried if size not in self.programs], len(self.tried)
        for axis, top in enumerate(self.largest):
            sparser = self._runs_of(axis, [size[axis] for size in misses if 2 * size[axis] > top])
            rivals = [self._with_least(axis, runs) for runs in (self._runs[axis], sparser) if runs]
            self._runs[axis] = max(rivals, key=partial(self._count, axis))
        self.surveyed.update(self.tried[before:])

    def _with_least(self, axis: int, runs: _Runs) -> _Runs:
        sizes = runs.sizes(self.largest[axis])
        first = bisect.bisect(sizes, False, key=partial(self._takes_on, axis))
        return runs._replace(least=int(sizes[first]))

    def _count(self, axis: int, runs: _Runs) -> int:
        """That of its sizes, or 0 if one of them has failed."""
        sizes = runs.sizes(self.largest[axis])
        lines = (size for size in self.tried if size == self._on(axis, size[axis]))
        has_failed = any(size[axis] in sizes and size not in self.programs for size in lines)
        return 0 if has_failed else len(sizes)

    def _on(self, axis: int, length: int) -> Point:
        return with_lengths(self.largest, [(axis, int(length))])

    def _takes_on(self, axis: int, length: int) -> bool:
        return self.take(self._on(axis, length))

    def _runs_of(self, axis: int, suspects: list[int]) -> _Runs | None:
        """Such as the multiples of 16, or the sizes that a stride rounds up to those."""
        top, takes = self.largest[axis], partial(self._takes_on, axis)
        powers = [2**power for power in range(top.bit_length())]
        for step in [*powers, *(n for n in range(3, min(top, 64)) if top % n == 0)]:
            sizes = [top - step, top - 2 * step, *(n + (top - n) % step for n in suspects)]
            if top > step and all(takes(n) for n in sizes if n > 0):
                width = 1
                while 2 * width < step and takes(top + 1 - 2 * width):
                    width *= 2
                return _Runs(step, width)
        return None
