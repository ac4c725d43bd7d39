"""What all steps have in common.

Positions count from the start of the current chunk, in the frames of their own value. A value with
n frames to a chunk and a delay of d makes the positions from -d up to n - d.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.twins import are_alike
from jaxpad._program.read.graph import Link, Node, Shape, Track
from jaxpad._program.rule import link_of

if TYPE_CHECKING:
    from jaxpad.streaming._moment import Frames, Moment

Spans = tuple[range, ...]  # The positions on each of a value's time axes.


class OutOfStep(Exception):
    """The lengths that were traced are not multiples of all the strides."""

    def __init__(self, stride: int, node: Node) -> None:
        self.stride, self.node = stride, node


class TimeAxis(NamedTuple):
    """Where a value has time. Attention's scores have it twice."""

    dim: int
    outer: int  # As in `Track`.
    rate: Fraction  # Its frames for each frame of the input.

    def length(self, node: Node) -> int:
        return node.shape[self.dim] // self.outer

    def link(self, node: Node, operand: int) -> Link:
        return link_of(node, operand, Track(self.dim, outer=self.outer))


class Want(NamedTuple):
    step: Step
    spans: Spans


@dataclass(eq=False)
class End:
    """The end of a value, which a step must know in order to treat what lies past it."""

    node: Node
    rate: Fraction
    measure: Callable[[Node], int]  # Its position, given the node as some trace has it.
    of: tuple[Node, int] | None = None  # The value and the dimension that it is the length of.

    @classmethod
    def of_operand(cls, node: Node, operand: int, axis: TimeAxis) -> End:
        of = node.inputs[operand], axis.dim
        return cls(node, axis.rate, lambda twin: axis.length(twin.inputs[operand]), of)

    @classmethod
    def of_result(cls, node: Node, axis: TimeAxis) -> End:
        return cls(node, axis.rate, axis.length, (node, axis.dim))


class Kept(NamedTuple):
    """An array in the state. If it has no `track` for the items, it gets an axis for them."""

    kind: str  # Saved states are keyed by it.
    shape: Shape
    dtype: np.dtype
    track: Track | None


class Step:
    """How one value is made.

    Attributes:
        places: If its operands are as long as it is: which of its axes each of theirs is.
        known_ends: For each axis, the ends in the state that are those of this value too.
        zeros_outside: An end past which, and before the start, its first operand is zero.
    """

    is_cheap = True  # Whether making a frame again costs no more than keeping it.
    period = 1  # The frames of input after which it does the same again, apart from its rates.
    is_recurrent: ClassVar[bool] = False  # Whether it must make each frame once, and in order.

    def __init__(self, node: Node, axes: Sequence[TimeAxis], operands: Sequence[Step]) -> None:
        self.node, self.axes, self.operands = node, tuple(axes), list(operands)
        self.ends: list[End] = []
        self.places: Sequence[Sequence[int]] = []
        self.zeros_outside: End | None = None
        self.is_zero_outside = False  # Whether its own frames need no such mask.
        self.known_ends: list[list[End]] = []
        self.kept: dict[Hashable, Kept] = {}
        self.is_live: bool = any(operand.is_live for operand in operands)  # Made from the input.
        self.looks_at: str | None = None  # "neighbours" or "positions", if frames are not alone.

    def wants(self, spans: Spans) -> list[Want]:
        """What those frames are made from."""
        raise NotImplementedError

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        raise NotImplementedError

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        """Whether another trace does the same here, in all but the parameters `left_out`."""
        if not are_alike(self.node, twin, left_out):
            return False
        ones = [(axis.dim, 1) for axis in self.axes]
        return with_lengths(self.node.shape, ones) == with_lengths(twin.shape, ones)

    def shape(self, spans: Spans) -> Shape:
        lengths = ((axis.dim, axis.outer * len(span)) for axis, span in zip(self.axes, spans))
        return with_lengths(self.node.shape, lengths)


def through(first: int, last: int) -> range:
    """Both included. A window between two inputs reads none, but is given one all the same."""
    return range(first, max(first, last) + 1)
