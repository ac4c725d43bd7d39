"""Explains a number that varies between plain traces by the lengths that are already known.

Each family of formulas gives those of its members that fit the traces and differ most. While they
disagree at some size, the explanation is in doubt, and that size must be traced.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from jaxpad._plan.lengths import larger
from jaxpad._program.lengths.domain import Domain, Point
from jaxpad._program.lengths.length import Atom, Length, Monomial, Size, Values, at, factors_of
from jaxpad._program.read.graph import Fault

Formula = Callable[[Values], Values]
Family = Callable[[np.ndarray, np.ndarray], list[Formula]]
NO_FORMULA = "uses a number that follows from the length in no way that jaxpad can find"
_DIVISORS = np.arange(2, 2**13 + 1)[:, None]
_MOST_RATIOS = 256  # That are rivals at once. A ratio with a small divisor is the likelier.
_MOST_PARTS = 100  # That a number which is not whole may be counted in.
_MOST_SOURCES = 64  # Of the latest lengths, which a number may be explained by.


class Fit:
    """`points` are the sizes of the traces. A table is tried for each of the `moduli`."""

    def __init__(self, domain: Domain, points: Sequence[Point], moduli: Sequence[int]) -> None:
        self.domain, self._sizes = domain, list(np.array(points).T)
        self._families: list[Family] = [_lines, _stairs, _clamps, partial(_tables, moduli)]
        self._found: dict[Atom, Values] = {}
        self._known: dict[Hashable, Length] = {length.key: length for length in domain.lengths}
        self._doubts: dict[Hashable, tuple[Length, list[Formula]]] = {}

    def for_fewer(self, points: Sequence[Point]) -> Fit:
        """It knows the same lengths, and goes on with some of the traces."""
        fit = copy.copy(self)
        fit._sizes, fit._found = list(np.array(points).T), {}
        return fit

    def learn(self, size: Size) -> Size:
        if isinstance(size, Length):
            self._known[size.key] = self._known.pop(size.key, size)
        return size

    def integer(self, values: Sequence[int], near: Sequence[Size] = ()) -> Size:
        """It has a value for each trace. The lengths `near` it are tried first."""
        if len(set(values)) == 1:
            return int(values[0])
        for family, source in self._attempts([n for n in near if isinstance(n, Length)]):
            x = self._values(source)
            if np.ptp(x) and (rivals := family(x, np.array(values, np.int64))):
                if len(rivals) > 1:
                    self._doubts[source.key, *values] = source, rivals
                return self.learn(rivals[0](source))
        raise Fault(NO_FORMULA)

    def number(self, values: np.ndarray, tolerance: float) -> Monomial:
        """A float, such as a mean's count or the ratio of two lengths."""
        if (values == values.round()).all():
            try:
                return Monomial(1, ((self.integer(values.astype(int).tolist()), 1),))
            except Fault:
                pass
        sources = [length - less for less in (0, 1) for length in self._latest()]
        singles = (((length, power),) for length in sources for power in (-1, 1, -0.5, 0.5))
        ratios = (((a, 1), (b, -1)) for a, b in itertools.permutations(sources, 2))
        at_traces = {id(length): self._values(length).astype(float) for length in sources}
        for powers in itertools.chain(singles, ratios):
            with np.errstate(all="ignore"):
                factors = values / math.prod(at_traces[id(n)] ** power for n, power in powers)
                if np.ptp(factors) <= tolerance * abs(factors[0]) < np.inf:
                    plain = float(Fraction(factors[0]).limit_denominator(2**12))
                    is_plain = math.isclose(plain, factors[0], rel_tol=tolerance)
                    return Monomial(plain if is_plain else factors.mean(), powers)
        for parts in range(2, _MOST_PARTS + 1):  # `0.3 * n + 0.5` is a whole number of tenths.
            if np.allclose(counts := (parts * values).round(), parts * values, tolerance, 0):
                return Monomial(1 / parts, ((self.integer(counts.astype(int).tolist()), 1),))
        raise Fault(NO_FORMULA)

    def telling_sizes(self, tried: Sequence[Point]) -> dict[int, int]:
        """For some axes, a size at which a trace would settle a doubt."""
        chosen: dict[int, int] = {}
        for source, rivals in self._doubts.values():
            if source.axes.isdisjoint(chosen):
                (x,), seen = self.domain.values(source), at(source, list(np.array(tried).T))
                is_open = np.any([rival(x) != rivals[0](x) for rival in rivals[1:]], 0)
                if len(places := np.flatnonzero(is_open & ~np.isin(x, seen))):
                    last_run = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)[-1]
                    grid = np.broadcast_arrays(*self.domain.grid(source.axes))
                    middle = last_run[len(last_run) // 2]
                    chosen |= {axis: int(grid[axis].flat[middle]) for axis in source.axes}
        return chosen

    def _values(self, length: Size) -> np.ndarray:
        return at(length, self._sizes, self._found)

    def _latest(self) -> list[Length]:
        latest = itertools.islice(reversed(self._known.values()), _MOST_SOURCES)
        return [*latest, *self.domain.lengths]

    def _attempts(self, near: list[Length]) -> Iterator[tuple[Family, Length]]:
        yield from ((_lines, source) for source in near)
        pairs = (n for a, b in itertools.combinations(near, 2) for n in (a + b, a - b))
        mixed = [length for length in pairs if isinstance(length, Length)]
        yield from ((_lines, source) for source in mixed)
        # An area has few values, and a stair of it may fit one of its sides by chance.
        yield from ((_stairs, source) for source in near if len(source.axes) == 1)
        yield from ((_lines, side) for source in near for side in factors_of(source)[1])
        yield from itertools.product([_lines], self._latest())
        yield from ((_stairs, source) for source in near if len(source.axes) > 1)
        yield from ((_lines, a * b) for a, b in itertools.combinations(near, 2))
        yield from itertools.product(self._families[1:], [*near, *mixed])
        yield from itertools.product(self._families[1:], self._latest())
        yield from itertools.product([_ratios], [*near, *self._latest()])


def _lines(x: np.ndarray, y: np.ndarray) -> list[Formula]:
    """a·x + b."""
    low, high = int(x.min()), int(x.max())
    slope = int(y[x.argmax()] - y[x.argmin()]) // (high - low)
    if np.ptp(offsets := y - slope * x):
        return []

    def line(n: Values) -> Values:
        return slope * n + int(offsets[0])

    return [line] if len(set(x)) > 2 else [line, lambda n: line(n) + (n - low) * (n - high)]


def _stair(slope: int, rise: int, base: int, p: int, c: int, m: int, n: Values) -> Values:
    return slope * n + rise * ((p * n + c) // m) + base


def _stairs(x: np.ndarray, y: np.ndarray, is_a_ratio: bool = False) -> list[Formula]:
    """a·((x + c) // m) + b, with or without x itself: a stride, or a pad to a multiple."""
    found: list[partial[Values]] = []
    for slope in 0, -1, 1:
        rest = y - slope * x
        climb = int(rest[x.argmax()] - rest[x.argmin()])
        if not climb:
            continue
        rise = math.gcd(*(rest - rest[0]).tolist()) * int(np.sign(climb))
        steps = (rest - rest[0]) // rise
        p = np.round(_DIVISORS * np.ptp(steps) / np.ptp(x)).astype(int) if is_a_ratio else 1
        slack = _DIVISORS * steps - p * x
        least, most = slack.max(1), slack.min(1) + _DIVISORS[:, 0] - 1
        # An exact quotient is a line, and as sure as one.
        is_exact = (np.ptp(slack, 1) == 0) & (len(set(x)) > 2)
        if len(fitting := np.flatnonzero(is_exact if is_exact.any() else least <= most)):
            p = np.broadcast_to(p, _DIVISORS.shape)[:, 0]
            found += [
                partial(_stair, slope, rise, int(rest[0]), int(p[i]), int(c), int(_DIVISORS[i, 0]))
                for i in (fitting[:_MOST_RATIOS] if is_a_ratio else fitting[[0, -1]])
                for c in (least[i], most[i])
            ]
    found.sort(key=lambda stair: stair.args[-1])  # A small divisor is the likelier.
    return list(found)


_ratios = partial(_stairs, is_a_ratio=True)  # As in n * 160 // 441.


def _table(gains: list[int], first: int, n: Values) -> Values:
    """Each remainder adds its gain to the value at the one before."""
    return sum(gain * ((n + j) // len(gains)) for j, gain in enumerate(gains[::-1])) + first


def _tables(moduli: Sequence[int], x: np.ndarray, y: np.ndarray) -> list[Formula]:
    """a·(x // m) + table[x % m]."""
    for modulus in moduli:
        periods, remainders = np.divmod(x, modulus)
        a, b = np.nonzero((remainders == remainders[:, None]) & (x > x[:, None]))
        gain = int((y[b[0]] - y[a[0]]) // (periods[b[0]] - periods[a[0]])) if len(a) else 0
        entries = set(zip(remainders.tolist(), (y - gain * periods).tolist()))
        if len(seen := dict(entries)) == len(entries):
            table = np.array([seen.get(r, 0) for r in range(modulus)])
            rival = table + ~np.isin(range(modulus), remainders[a])  # One sample is no rule.
            tables = table.tolist(), rival.tolist()
            return [partial(_table, np.diff([*t, t[0] + gain]).tolist(), t[0]) for t in tables]
    return []


def _clamps(x: np.ndarray, y: np.ndarray) -> list[Formula]:
    """A crop to a most, or a pad to a least."""
    for sign, slope in itertools.product((1, -1), repeat=2):
        bound, offset = int((sign * y).min()), int((sign * y - slope * x).min())
        if (sign * np.maximum(slope * x + offset, bound) == y).all():
            return [lambda n: sign * larger(slope * n + offset, bound)]  # noqa: B023
    return []
