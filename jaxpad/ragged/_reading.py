"""Reads a function as one program for items of many sizes, and finds which sizes those are."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxpad._plan.layout import with_lengths
from jaxpad._program.derivatives import Arrays, Custom, nodes_in
from jaxpad._program.errors import described
from jaxpad._program.items import Item
from jaxpad._program.lengths.check import first_difference
from jaxpad._program.lengths.domain import Domain, Point, Test, axes_of
from jaxpad._program.lengths.length import lengths_in
from jaxpad._program.lengths.probes import ladder, spare_traces
from jaxpad._program.lengths.symbols import Symbolic, with_symbols
from jaxpad._program.lengths.twins import DIFFERS
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Fault, Node, Program, ancestors
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.plans import Planned
from jaxpad.ragged._samples import Samples, from_plain_traces
from jaxpad.ragged._traces import Traces, read

_MOST_READINGS = 4
_ROUNDINGS = "ceil", "floor", "rem", "round", "sign"
_FEW_NODES = 64  # A program of no more is cheap to check at every power of two too.


def read_for_items(traces: Traces, known: Sequence[Point]) -> Reading:
    """`known` has the items' sizes, if they are not traced."""
    witness = _largest_size(traces)
    symbolic = with_symbols(traces.jaxpr, [range(1, n + 1) for n in traces.storage], witness)
    readings = []
    if symbolic.traced is not None and not _needs_doubles(program := read(symbolic.traced)):
        reading = Reading(traces, program, symbolic.domain, symbolic.answers)
        if not reading.difference(reading.usual_size):  # A library may take a symbol for 1.
            reading.narrow(known)
            leaves_out_some = any(map(traces.takes, reading.left_out(known)))
            if not leaves_out_some and _has_its_derivatives(reading.program):
                return reading
            readings.append(reading)
    try:
        for reading in _plain_readings(traces, witness, symbolic, known):
            if readings:  # One that covers more sizes may have given a length to an FFT, say.
                reading.try_out()
            readings.append(reading)
    except Fault:
        if not readings:
            raise
    return max(reversed(readings), key=lambda reading: reading.coverage(known))


def _plain_readings(
    traces: Traces, witness: Point, symbolic: Symbolic[ClosedJaxpr], known: Sequence[Point]
) -> Iterator[Reading]:
    """Each later one is also read from the sizes at which the earlier ones differed."""
    samples = Samples(traces, witness)
    for _ in range(_MOST_READINGS):
        reading = Reading(traces, *from_plain_traces(samples), symbolic.answers)
        reading.narrow(known)
        unlike = (size for size in samples.tried if size not in samples.programs)
        sizes = [reading.usual_size, *filter(traces.takes, unlike)]
        if symbolic.traced is None and not known:
            sizes += filter(traces.takes, reading.spread_sizes())
        fault = next(
            filter(None, map(reading.difference, filter(reading.domain.holds, sizes))), None
        )
        if not fault:
            yield reading
        misses = [
            size for size, cause in reading.checked.items() if cause and size not in samples.tried
        ]
        if not sum(map(samples.take, misses)):
            break
    if fault:
        raise fault


def _needs_doubles(program: Program) -> bool:
    """Whether it breaks ties by a number such as `0.3 * n`, which a symbol gives as a float32."""
    inexact, live = set[Node](), set[Node]()
    for node in nodes_in(program):
        is_inexact = node.params.get("for_a_double") or not inexact.isdisjoint(node.inputs)
        has_jumps = node.name in _ROUNDINGS or not jnp.issubdtype(node.dtype, jnp.inexact)
        if is_inexact and node.inputs and has_jumps:
            return True
        if node.name == "input" or not live.isdisjoint(node.inputs):
            live.add(node)
        elif is_inexact:
            inexact.add(node)
    return False


def _has_its_derivatives(program: Program) -> bool:
    """A custom one may need real ints where its body does not, as the VJP of a stride does."""
    customs: dict[object, Custom[Program]] = {}
    for node in ancestors(program.results):
        if node.name == "custom_call" and node.equation:
            custom, source = node.params["custom"], calls.source_of_call(node.equation)
            customs[source if custom.is_forward else custom] = custom  # One `relu` stands for all.
    try:
        for custom in customs.values():
            custom.rule("changes", custom.varying)
    except Exception:  # A rule may refuse a symbol in any way.
        return False
    return True


def _largest_size(traces: Traces) -> Point:
    """That of the storage, or else a multiple of a power of two, as a U-Net needs."""
    for unit in (2**power for power in range(max(traces.storage).bit_length())):
        if traces.takes(size := tuple(n - n % unit or n for n in traces.storage)):
            return size
    error = traces.plain(traces.storage)
    assert isinstance(error, Exception)
    raise Fault(described(error), way_out="call f on one item to see why") from error


class Reading:
    """A program of lengths. `answers` are those that the function got for its comparisons.

    Attributes:
        usual_size: The largest of those for which most of the answers are true.
    """

    def __init__(
        self, traces: Traces, program: Program, domain: Domain, answers: list[Test]
    ) -> None:
        self.program, self.domain, self._traces, self._answers = program, domain, traces, answers
        self.checked: dict[Point, Fault | None] = {}
        for node in ancestors(program.results):
            rule, margins = rule_of(node), list(node.shape)
            if isinstance(rule, Planned):
                margins += [plan.count - 1 for plan in rule.plans(node.params)]
            for margin in lengths_in(margins):
                if domain.extremes(margin)[0] < 0:
                    domain.require(Test(margin, operator.ge))
        self.usual_size = self._size_that_fails([])

    def narrow(self, known: Sequence[Point]) -> None:
        """Takes the sizes at which a plain trace differs out of the domain."""
        self._try_other_answers()
        self._try_short_sizes()
        domain, sizes = self.domain, [self.domain.witness, *known]
        if len(ancestors(self.program.results)) <= _FEW_NODES:
            powers = (2**power for power in range(max(domain.witness).bit_length()))
            sizes += [tuple(min(n, power) for n in domain.witness) for power in powers]
        for size in filter(self._is_wrong, sizes):
            domain.require(*(Test(a - b, operator.ne) for a, b in zip(domain.lengths, size)))

    def try_out(self) -> None:
        """Raises if some operation of the program cannot be run for an item."""

        def run(size: jax.Array, arrays: Arrays) -> Arrays:
            return Item(self.domain, list(size)).run(self.program, arrays)

        stored = Item(self.domain, ()).stored
        types = [jax.ShapeDtypeStruct(stored(x.shape), x.dtype) for x in self.program.arguments]
        jax.eval_shape(run, np.array(self.usual_size, np.int32), types)

    def spread_sizes(self) -> list[Point]:
        """For a function whose comparisons no symbol has seen. A small one is tried at more."""
        count, trials = spare_traces(len(ancestors(self.program.results))), self.domain.trials
        most = max(map(len, trials))
        places = [*ladder(1, most, count // 2 + 2), *np.linspace(1, most, count // 2, dtype=int)]
        return [tuple(int(own[min(place, len(own)) - 1]) for own in trials) for place in places]

    def left_out(self, known: Sequence[Point]) -> Iterator[Point]:
        """The sizes that a user would miss most: the known ones, and a large one on each axis."""
        yield from (size for size in known if not self.domain.holds(size))
        for axis, (trials, top) in enumerate(zip(self.domain.trials, self.domain.witness)):
            large = np.setdiff1d(np.arange(max(top // 2, top - 1024), top) + 1, trials)
            yield from (with_lengths(self.usual_size, [(axis, int(n))]) for n in large[-1:])

    def coverage(self, known: Sequence[Point]) -> tuple[int, int]:
        return sum(map(self.domain.holds, known)), math.prod(map(len, self.domain.trials))

    def objection(self, size: Point) -> str:
        """For a size that is not in the domain."""
        is_stored = all(n <= trials[-1] for n, trials in zip(size, self.domain.trials))
        can_tell = is_stored or not self._traces.takes(size)
        cause = (can_tell and self.difference(size)) or "it compares a length, and goes another way"
        each = enumerate(zip(self.domain.trials, size))
        hints = [f"; on spatial axis {axis} it takes {_hint(*own)}" for axis, own in each]
        return f"{cause}{''.join(hints)}"

    def difference(self, size: Point) -> Fault | None:
        if size not in self.checked:
            self.checked[size] = self._difference(size)
        return self.checked[size]

    def _difference(self, size: Point) -> Fault | None:
        plain = self._traces.plain(size)
        if isinstance(plain, Exception):
            return Fault(described(plain))
        node = first_difference(self.program, self.domain, size, plain)
        return Fault(DIFFERS, node) if node else None

    def _is_wrong(self, size: Point) -> bool:
        return bool(self.domain.holds(size) and self.difference(size))

    def _try_other_answers(self) -> None:
        """Mostly JAX asked, and only spells the program differently. One size can try many."""
        waiting = [answer for answer in self._answers if answer.at(self.usual_size)]
        while waiting:
            size = self._size_that_fails(waiting)
            failed = [answer for answer in waiting if not answer.at(size)]
            if failed and self._is_wrong(size):
                for answer in failed:
                    alone = self._size_that_fails([answer])
                    if not answer.at(alone) and self._is_wrong(alone):
                        self.domain.require(answer)
                if self.domain.holds(size):
                    self.domain.require(*failed)
            waiting = [answer for answer in waiting if answer.at(size)] if failed else waiting[1:]

    def _size_that_fails(self, wanted: list[Test]) -> Point:
        """As many of those answers as it can, and as few of the others."""
        size: dict[int, int] = {}
        first = axes_of(*(test.length for test in wanted[:1]))
        rest = (frozenset([axis]) for axis in range(len(self.domain.trials)) if axis not in first)
        for axes in filter(None, [first, *rest]):
            grid = self.domain.grid(axes)
            failures = [
                sum(~test.at(grid) for test in tests if axes_of(test.length) <= axes)
                for tests in (wanted, self._answers)
            ]
            *grid, score = np.broadcast_arrays(*grid, failures[0] * 2**16 - failures[1])
            best = np.flatnonzero(score == score.max())[-1]
            size |= {axis: int(grid[axis].flat[best]) for axis in axes}
        return tuple(size[axis] for axis in sorted(size))

    def _try_short_sizes(self) -> None:
        domain = self.domain
        if not self._is_wrong(tuple(int(trials[0]) for trials in domain.trials)):
            return
        for axis, trials in enumerate(domain.trials):

            def is_right(size: int, axis: int = axis) -> bool:
                return not self.difference(with_lengths(self.usual_size, [(axis, int(size))]))

            shorter, enough = trials[trials < self.usual_size[axis]], 1
            while enough <= len(shorter) and not is_right(shorter[enough - 1]):
                enough *= 2  # Most functions need only a few positions.
            stop = min(enough - 1, len(shorter))
            least = trials[bisect.bisect(shorter, False, enough // 2, stop, key=is_right)]
            domain.require(Test(domain.lengths[axis] - least, operator.ge))


def _hint(trials: np.ndarray, size: int) -> str:
    steps = set(np.diff(trials[:1024]).tolist())
    if steps == {1} and size <= trials[-1]:
        return f"at least {trials[0]}"
    if len(steps) == 1 and trials[0] % min(steps) == 0 and min(steps) > 1:
        return f"multiples of {min(steps)} from {trials[0]} on"
    return f"sizes such as {trials[abs(trials - size).argmin()]}"
