"""Chooses the plain traces from which a function is read, if it needs real ints."""

from __future__ import annotations

import operator

import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.domain import Domain, Point, Test
from jaxpad._program.lengths.fit import NO_FORMULA, Fit
from jaxpad._program.lengths.length import at
from jaxpad._program.lengths.merge import lined_up, merged, require_fitting_shapes
from jaxpad._program.read.graph import Fault, Program
from jaxpad.ragged._traces import Traces

_FIRST_TRACES, _MOST_TRACES = 10, 48
_MODULI, _DRAWS = range(2, 9), 256


def from_plain_traces(samples: Samples) -> tuple[Program, Domain]:
    largest = samples.largest
    domain = Domain([range(1, n + 1) for n in largest], largest)
    for axis, length in enumerate(domain.lengths):
        domain.require(Test(length - largest[axis], operator.le))
        domain.require(Test((length - largest[axis]) % samples.step(axis), operator.eq))
    domain.is_open = False
    rng = np.random.default_rng(0)
    for _ in range(_MOST_TRACES):
        if len(samples.programs) < _FIRST_TRACES:
            # Short sizes are often spelled differently, so they are left to the check.
            samples.take(tuple(int(rng.choice(own[len(own) // 4 :])) for own in domain.trials))
    while len(samples.tried) < _MOST_TRACES:
        fit = Fit(domain, list(samples.programs), _MODULI)
        program = merged(list(samples.programs.values()), fit)
        sizes = fit.telling_sizes(samples.tried) or _untying_sizes(domain, samples, rng)
        if not sizes:
            require_fitting_shapes(program, domain)
            return program, domain
        samples.take(with_lengths(largest, sizes.items()))
    raise samples.fault or Fault(NO_FORMULA)


def _untying_sizes(domain: Domain, samples: Samples, rng: np.random.Generator) -> dict[int, int]:
    """A remainder that has not varied, or two that have varied together, could be mistaken."""
    drawn = zip(*(rng.choice(own[len(own) // 8 :], _DRAWS).tolist() for own in domain.trials))
    points = [*samples.programs, *(size for size in drawn if size not in samples.tried)]
    sizes, count = list(np.array(points).T), len(samples.programs)
    remainders = [(at(a, sizes) % m, m) for a, m in domain.divisions() if m in _MODULI]
    marks = np.array([sizes[0] > 0, *(own == n for own, m in remainders for n in range(m))])
    marks ^= marks[:, :1]  # Opposites are tied too.
    _, firsts, groups = np.unique(marks[:, :count], axis=0, return_index=True, return_inverse=True)
    untied = (marks != marks[firsts[groups.ravel()]]).sum(0)
    return dict(enumerate(points[untied.argmax()])) if untied.any() else {}


class Samples:
    def __init__(self, traces: Traces, largest: Point) -> None:
        self._traces, self.largest = traces, largest
        self.programs: dict[Point, Program] = {}
        self.tried: list[Point] = []
        self.fault: Fault | None = None  # Why the first trace that did not line up did not.
        self.take(largest)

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

    def step(self, axis: int) -> int:
        """The distance between the sizes that have one form, such as the multiples of 16."""
        top = self.largest[axis]
        powers = [2**power for power in range(top.bit_length())]
        for step in [*powers, *(n for n in range(3, min(top, 64)) if top % n == 0)]:
            sizes = [with_lengths(self.largest, [(axis, top - k * step)]) for k in (1, 2)]
            if top > step and all(self.take(size) for size in sizes if size[axis] > 0):
                return step
        if self.fault and top > 2:
            raise self.fault
        return top
