"""A program as one flat graph, and how an axis of its input runs through it."""

import itertools
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

Interval = tuple[int, int]  # Its first and its last position.
_LIBRARIES = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class Track:
    """Where a value has the axis."""

    dim: int
    scale: Fraction = Fraction(1)  # Its positions for each of the input's.
    outer: int = 1  # A reshape has merged this many copies of the axis into the dimension.


@dataclass(frozen=True)
class Link:
    """What an operation does with the axis of one operand."""

    dim: int
    outer: int = 1
    ratio: Fraction = Fraction(1)  # The result's positions for each of the operand's.
    # What the results from one position to another read, were the operand endless.
    reads: Callable[[int, int], Interval] = lambda first, last: (first, last)
    mirrors: tuple[int, int] = (0, 0)  # How many positions at each end its own border copies.


class Fault(Exception):
    """Why a value cannot be made in tiles. It is raised only if a result needs that value."""

    def __init__(self, reason: str, node: "Node | None" = None) -> None:
        self.reason, self.node = reason, node


@dataclass(eq=False)
class Node:
    """One result of one equation, or a constant."""

    name: str
    shape: tuple[int, ...]
    inputs: list["Node"] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    index: int = 0  # Which of the equation's results it is.
    sources: tuple[Any, ...] = ()  # The source info of the calls that it is in, and its own.
    value: Any = None
    order: int = field(default_factory=itertools.count().__next__)

    track: Track | None = None
    fault: Fault | None = None
    links: list[tuple["Node", Link]] = field(default_factory=list)
    # What a concatenation puts before (0) and after (1) its main operand.
    borders: list[tuple[int, "Node"]] = field(default_factory=list)

    @property
    def length(self) -> int:
        assert self.track
        return self.shape[self.track.dim] // self.track.outer

    @property
    def scope(self) -> str:
        return "/".join(filter(None, (str(source.name_stack) for source in self.sources)))

    @property
    def place(self) -> str:
        """The layer, the primitive and the user's line."""
        frames = (f for s in self.sources[::-1] if s.traceback for f in s.traceback.frames)
        line = next((f for f in frames if not f.file_name.startswith(_LIBRARIES)), None)
        layer = f"{self.scope} ({self.name})" if self.scope else self.name
        return f"{layer} at {line.file_name}:{line.line_num}" if line else layer
