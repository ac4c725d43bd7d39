"""The first source of lengths: a trace in which they are symbols, and see every comparison."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from jaxpad._program.lengths.domain import Domain, Point, Test
from jaxpad._program.lengths.length import Length

T = TypeVar("T")


class Symbolic(NamedTuple, Generic[T]):
    """`traced` is None if the function needs real ints. The answers are then those so far."""

    traced: T | None
    domain: Domain

    @property
    def answers(self) -> list[Test]:
        return list(self.domain.answers.values())


def with_symbols(
    trace: Callable[[Sequence[Length]], T], ranges: Sequence[range], witness: Point
) -> Symbolic[T]:
    """`trace` takes a length for each axis. It must succeed for the sizes of the `witness`."""
    for follows_the_witness in False, True:
        domain, traced = Domain(ranges, witness, follows_the_witness), None
        with contextlib.suppress(Exception):  # A function may refuse a symbol in any way.
            traced = trace(domain.lengths)
        domain.is_open = False
        if traced is not None or all(test.at(witness) for test in domain.answers.values()):
            break
    return Symbolic(traced, domain)
