"""A program as one flat graph, and how an axis of its input runs through it."""

from __future__ import annotations

import itertools
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxpad._plan.lengths import ceil_div

Interval = tuple[int, int]  # Its first and its last position.
Shape = tuple[int, ...]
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


class Slide(NamedTuple):
    """lax's windows, over an operand that has `spacing - 1` zeros between its entries."""

    extent: int = 1
    stride: int = 1
    before: int = 0
    spacing: int = 1

    def reach(self, first: int, last: int) -> Interval:
        start, end = first * self.stride, last * self.stride + self.extent - 1
        return ceil_div(start - self.before, self.spacing), (end - self.before) // self.spacing


@dataclass(frozen=True)
class Link:
    """What an operation does with the axis of one operand."""

    dim: int
    outer: int = 1
    ratio: Fraction = Fraction(1)  # The result's positions for each of the operand's.
    # What the results from one position to another read, were the operand endless.
    reads: Callable[[int, int], Interval] = Slide().reach
    mirrors: tuple[int, int] = (0, 0)  # How many positions at each end its own border copies.
    window: Any = None  # A `Slide`, or one of jaxpad's plans.

    @property
    def keeps_positions(self) -> bool:
        return self.ratio == 1 and self.reads(0, 0) == (0, 0)


class Fault(Exception):
    """Why a value cannot be made in pieces. It is raised only if a result needs that value."""

    def __init__(self, reason: str, node: Node | None = None, way_out: str | None = None) -> None:
        self.reason, self.node, self.way_out = reason, node, way_out

    def __str__(self) -> str:
        return f"{self.node.place} {self.reason}" if self.node else self.reason


@dataclass(eq=False, repr=False)
class Node:
    """One result of one equation, an argument, or a constant."""

    name: str
    shape: Shape
    dtype: np.dtype
    inputs: list[Node] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    equation: JaxprEqn | None = None
    index: int = 0  # Which of the equation's results it is.
    # Those of the calls that it is in, and its own, each a new copy.
    sources: tuple[SourceInfo, ...] = ()
    value: Any = None
    is_known: bool = False  # Whether it follows from constants that are not traced.
    order: int = field(default_factory=itertools.count().__next__)

    # What the walk found out about the axis that it followed.
    track: Track | None = None
    fault: Fault | None = None
    links: list[tuple[Node, Link]] = field(default_factory=list)
    # What a concatenation puts before (0) and after (1) its main operand.
    borders: list[tuple[int, Node]] = field(default_factory=list)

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
        frames = (frame for source in self.sources[::-1] for frame in frames_of(source))
        line = next((f for f in frames if is_a_users_file(f.file_name)), None)
        layer = f"{self.scope} ({self.name})" if self.scope else self.name
        return f"{layer} at {line.file_name}:{line.line_num}" if line else layer


def is_a_users_file(name: str) -> bool:
    return not name.startswith(_LIBRARIES)


def frames_of(source: SourceInfo) -> list[Any]:
    """The Python calls that an equation was traced in, the innermost first."""
    traceback: Any = source.traceback
    return traceback.frames if traceback else []


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and all that they are made from, in an order in which they can be computed."""
    seen = set(nodes)
    waiting = list(seen)
    while waiting:
        new = set(waiting.pop().inputs) - seen
        seen |= new
        waiting += new
    return sorted(seen, key=lambda node: node.order)
