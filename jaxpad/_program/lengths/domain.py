"""The sizes for which a reading holds, and the answers to comparisons of its lengths."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jaxpad._plan.lengths import wants_certainty
from jaxpad._program.lengths.length import Atom, Length, Size, Values, at

Point = tuple[int, ...]  # A size for each axis.
_MOST_TRIALS = 2**15  # Sizes that a formula is tried on. Past that, those at both ends are.
_AROUND = np.arange(-256, 256)  # These are added about a place where a formula changes its sign.


class Test(NamedTuple):
    """It holds where `relation(length, 0)` does."""

    length: Size
    relation: Callable[[Values, int], Values]

    def at(self, sizes: Sequence[Values], found: dict[Atom, Values] | None = None) -> Values:
        return self.relation(at(self.length, sizes, found), 0)


class Domain:
    """While a function is traced, a comparison that could go either way is answered and noted.

    An inequality gets the answer of the `witness`, and the other sizes leave the domain. Lengths
    count as unequal, as JAX mostly compares them to take a short cut. But if the function needs
    some to be equal, as a U-Net does, `follows_the_witness` answers those in the first way too.

    Attributes:
        trials: For each axis, the sizes in the domain that formulas are tried on.
        conditions: What a size must satisfy. Each is a list of tests, of which one must hold.
        answers: Every comparison that was noted, as the test that was said to hold.
        is_open: Whether comparisons may still be noted. If not, they raise or are unequal.
    """

    def __init__(
        self, ranges: Sequence[range], witness: Point, follows_the_witness: bool = False
    ) -> None:
        self.ranges, self.witness, self.follows_the_witness = ranges, witness, follows_the_witness
        self.trials = [
            np.union1d(_ends(own, _MOST_TRIALS), [size]) for own, size in zip(ranges, witness)
        ]
        self.conditions: list[Sequence[Test]] = []
        self.answers: dict[Hashable, Test] = {}
        self.is_open = True
        self.lengths = [
            Length(self, {Atom(f"size{axis}", (), frozenset([axis])): 1})
            for axis in range(len(ranges))
        ]
        self._atoms: dict[Hashable, Size] = {}
        self._found: dict[frozenset[int], dict[Atom, Values]] = {}
        self._extremes: dict[Hashable, tuple[int, int]] = {}
        self._never_zero: set[Hashable] = set()

    def grid(self, axes: Collection[int]) -> list[Values]:
        """Sizes that broadcast to every combination on those axes. The others have the largest."""
        most = len(self.trials[min(axes)]) if len(axes) == 1 else _MOST_TRIALS ** (1 / len(axes))
        vectors = iter(np.ix_(*(_ends(self.trials[axis], int(most)) for axis in sorted(axes))))
        return [next(vectors) if axis in axes else own[-1] for axis, own in enumerate(self.trials)]

    def values(self, *sizes: Size) -> list[np.ndarray]:
        """On one grid."""
        axes = axes_of(*sizes) or frozenset([0])
        grid, found = self.grid(axes), self._found.setdefault(axes, {})
        return [np.asarray(at(size, grid, found)) for size in sizes]

    def extremes(self, size: Size) -> tuple[int, int]:
        if not isinstance(size, Length):
            return int(size), int(size)
        if size.key not in self._extremes:
            (values,) = self.values(size)
            self._extremes[size.key] = int(values.min()), int(values.max())
        return self._extremes[size.key]

    def are_equal(self, a: Size, b: Size) -> bool:
        return self.extremes(a - b) == (0, 0)

    def atom(self, name: str, *operands: Size) -> Size:
        """An int, if it is the same for every size."""
        key = name, *(getattr(operand, "key", operand) for operand in operands)
        if key not in self._atoms:
            length = Length(self, {Atom(name, operands, axes_of(*operands)): 1})
            least, most = self.extremes(length)
            self._atoms[key] = least if least == most else length
        return self._atoms[key]

    def divisions(self) -> list[tuple[Size, int]]:
        """Each length that has been divided by an int, and that int."""
        lengths = (size for size in self._atoms.values() if isinstance(size, Length))
        pairs = (atom.operands for length in lengths for atom in length.terms if atom.name == "//")
        return [(a, b) for a, b in pairs if not isinstance(b, Length)]

    def is_at_least_zero(self, length: Length) -> bool:
        least, most = self.extremes(length)
        if least >= 0 or most < 0:
            return least >= 0
        if wants_certainty.get() or not self.is_open:
            raise InconclusiveDimensionOperation(f"{length} >= 0 holds only for some sizes")
        answer = at(length, self.witness) >= 0
        self.require(self._noted(length, operator.ge if answer else operator.lt))
        return answer

    def is_zero(self, length: Size) -> bool:
        least, most = self.extremes(length)
        if least == most or least > 0 or most < 0:
            return least == most == 0
        assert isinstance(length, Length)
        if not self.is_open or (length.key, self.follows_the_witness) in self._never_zero:
            return False
        self._never_zero.add((length.key, self.follows_the_witness))
        may_be_needed = len(length.axes) == 1 and at(length, self.witness) == 0
        if self.follows_the_witness and may_be_needed and (self.values(length)[0] == 0).sum() > 1:
            self.require(self._noted(length, operator.eq))
            return True
        self._noted(length, operator.ne)
        return False

    def require(self, *tests: Test) -> None:
        """Leaves out the sizes for which none of the tests holds."""
        self.conditions.append(tests)
        axis, *others = axes_of(*(test.length for test in tests)) or [0]
        if not others:
            self._try(axis, self.trials[axis])

    def holds(self, sizes: Sequence[Values], found: dict[Atom, Values] | None = None) -> Values:
        found = {} if found is None else found
        each = (_any_holds(tests, sizes, found) for tests in self.conditions)
        return functools.reduce(operator.and_, each, sizes[0] > 0)

    def _noted(self, length: Length, relation: Callable[[Values, int], Values]) -> Test:
        if len(length.axes) == 1:
            self.try_its_root(length)
        return self.answers.setdefault((length.key, relation), Test(length, relation))

    def try_its_root(self, length: Length) -> None:
        """If it changes its sign among the sizes that are not tried, some of those are added."""
        (axis,), rank = length.axes, len(self.ranges)
        trials, own = self.trials[axis], self.ranges[axis]
        signs = at(length, [trials] * rank) > 0
        for place in np.flatnonzero((np.diff(trials) > len(_AROUND)) & np.diff(signs))[:1]:
            gap, first = range(trials[place], trials[place + 1]), signs[place]
            root = bisect.bisect(gap, False, key=lambda n: (at(length, [n] * rank) > 0) != first)
            self._try(axis, np.union1d(trials, (gap[0] + root + _AROUND).clip(own[0], own[-1])))

    def _try(self, axis: int, sizes: np.ndarray) -> None:
        for tests in self.conditions:
            if axes_of(*(test.length for test in tests)) <= {axis}:
                holds = _any_holds(tests, [sizes] * len(self.ranges), {})
                sizes = sizes[np.broadcast_to(holds, sizes.shape)]
        self.trials[axis], self._found, self._extremes = sizes, {}, {}


def axes_of(*sizes: Size) -> frozenset[int]:
    return frozenset().union(*(size.axes for size in sizes if isinstance(size, Length)))


def _any_holds(tests: Sequence[Test], sizes: Sequence[Values], found: dict[Atom, Values]) -> Values:
    return functools.reduce(operator.or_, (test.at(sizes, found) for test in tests))


def _ends(sizes: range | np.ndarray, most: int) -> np.ndarray:
    if len(sizes) <= most:
        return np.asarray(sizes)
    return np.concatenate([sizes[: most // 2], sizes[-(most // 2) :]])
