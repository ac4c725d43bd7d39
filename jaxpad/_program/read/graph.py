"""A program as one flat graph, and how an axis of its input runs through it."""

from __future__ import annotations

import itertools
import re
import sysconfig
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.stencil import Stencil

T = TypeVar("T")
Interval = tuple[int, int]  # Its first and its last position.
Shape = tuple[int, ...]
Params = dict[str, Any]
Sources = tuple[SourceInfo, ...]  # Those of the calls that an equation is in, and its own.
_BENEATH = "jax", "jaxpad"
_LIBRARIES = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])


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
    window: Slide | Stencil | None = None
    mode: str = "constant"  # What the window finds past an end, as in `Border`.

    @property
    def keeps_positions(self) -> bool:
        return self.ratio == 1 and self.reads(0, 0) == (0, 0)


class Fault(Exception):
    """Why a value cannot be made in pieces. It is raised only if a result needs that value."""

    def __init__(self, reason: str, node: Node | None = None, way_out: str | None = None) -> None:
        self.reason, self.node, self.way_out = reason, node, way_out

    def at(self, node: Node) -> Fault:
        """With `node` for its place, unless it has one. A constant has none."""
        return self if self.node and self.node.sources else Fault(self.reason, node, self.way_out)

    def __str__(self) -> str:
        return f"{self.node.place} {self.reason}" if self.node else self.reason


@dataclass(eq=False, repr=False)
class Node:
    """One result of one equation, an argument, or a constant."""

    name: str
    shape: Shape
    dtype: np.dtype
    inputs: list[Node] = field(default_factory=list)  # An equation's results share this list.
    params: Params = field(default_factory=dict)
    equation: JaxprEqn | None = None
    index: int = 0  # Which of the equation's results it is.
    sources: Sources = ()
    value: Any = None
    is_known: bool = False  # Whether it follows from constants that are not traced.
    order: int = field(default_factory=itertools.count().__next__)
    stands_for: Node | None = None  # For an "empty" one, the operation that gave it.

    # What a walk found out about the axis that it followed.
    track: Track | None = None
    fault: Fault | None = None

    @property
    def scope(self) -> str:
        return _scope_of(self.sources)

    @property
    def place(self) -> str:
        return place_of(self.name, self.sources)


class Program(NamedTuple):
    arguments: list[Node]
    results: list[Node]

    def run(self, arrays: Sequence[T], compute: Callable[[Node, list[T]], T]) -> list[T]:
        return evaluate(self.results, dict(zip(self.arguments, arrays)), compute)


def place_of(name: str, sources: Sources) -> str:
    """The layer, the primitive and the user's line, with the model's if that is installed."""
    tracebacks: list[Any] = [source.traceback for source in sources[::-1] if source.traceback]
    layer = f"{scope} ({name})" if (scope := _scope_of(sources)) else name
    inner: list[Any] = []
    for frame in (frame for traceback in tracebacks for frame in traceback.frames):
        if is_a_users_file(frame.file_name):
            return f"{layer} at {_line_of_a_model(inner)}{frame.file_name}:{frame.line_num}"
        inner.append(frame)
    return layer


def _line_of_a_model(frames: Sequence[Any]) -> str:
    """The innermost in the outermost package of layers. The one that calls JAX is a framework."""
    packages = [(re.search(r"-packages[/\\](\w+)", frame.file_name), frame) for frame in frames]
    installed = [(found[1], f) for found, f in packages if found and found[1] not in _BENEATH]
    for methods in ("call", "forward"), ("__call__",):
        layers = [
            (package, frame)
            for package, frame in installed
            if package != installed[0][0] and frame.function_name.rpartition(".")[2] in methods
        ]
        for package, frame in layers:
            if package == layers[-1][0]:
                return f"{frame.file_name}:{frame.line_num}, under "
    return ""


def _scope_of(sources: Sources) -> str:
    return "/".join(filter(None, (str(source.name_stack) for source in sources)))


def is_a_users_file(name: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(name).parts)
    return not (is_installed or name.startswith(_LIBRARIES))


def scalar_behind(node: Node) -> np.ndarray | None:
    """The known number that fills the node, if there is one."""
    while node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    is_a_scalar = node.name == "constant" and node.is_known and not node.shape
    return np.asarray(node.value).astype(complex) if is_a_scalar else None


def crops_the_end(node: Node) -> bool:
    if node.name != "slice" or any(node.params["start_indices"]):
        return False
    return set(node.params["strides"] or [1]) == {1}


def ancestors(nodes: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes and all that they are made from, back to the `given` ones, in computing order."""
    seen = set(nodes)
    waiting = list(seen)
    while waiting:
        if (node := waiting.pop()) not in given:
            waiting += set(node.inputs) - seen
            seen.update(node.inputs)
    return sorted(seen, key=lambda node: node.order)


def evaluate(
    results: Sequence[Node], given: Mapping[Node, T], compute: Callable[[Node, list[T]], T]
) -> list[T]:
    values = dict(given)
    for node in ancestors(results, given):
        if node not in values:
            try:
                values[node] = compute(node, [values[operand] for operand in node.inputs])
            except Fault as fault:
                raise fault.at(node) from None
    return [values[result] for result in results]
