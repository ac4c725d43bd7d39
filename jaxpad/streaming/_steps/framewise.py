"""The steps that never look from one frame to another."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import lax

from jaxpad._program.lengths.twins import LENGTHS
from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Link, Node
from jaxpad._program.rule import Outside, masked, rule_of
from jaxpad._program.rules import pointwise, windows
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want

ZERO = Frames(0)


class Signal(Step):
    """An input. Whatever follows an item's end is replaced, so that it can reach nothing."""

    def __init__(self, node: Node, axis: TimeAxis) -> None:
        super().__init__(node, [axis], [])
        self.is_live, self.ends = True, [End.of_result(node, axis)]

    def wants(self, spans: Spans) -> list[Want]:
        return []

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        is_real = now.is_real(self.ends[0], spans[0])
        return now.keep(is_real, Frames(now.given[self.node]), self.node, self.axes[0].dim, ZERO)

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return twin.name == "input"


class Result(Step):
    def __init__(self, node: Node, operand: Step) -> None:
        super().__init__(node, operand.axes, [operand])
        if len(self.axes) != 1:
            raise Fault(
                f"is a result that has the axis {len(self.axes)} times",
                way_out="return it from another function",
            )
        if self.axes[0].outer > 1:
            raise Fault(
                "is a result that has the axis merged with another", way_out="reshape it outside f"
            )
        self.ends = [End.of_operand(node, 0, self.axes[0])]

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.operands[0], spans)]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        is_real = now.is_real(self.ends[0], spans[0])
        return now.keep(is_real, operands[0], self.node, self.axes[0].dim, ZERO)


class Timeless(Step):
    """A value without the axis: a weight, or something that is made from weights."""

    def __init__(self, node: Node, operands: Sequence[Step]) -> None:
        super().__init__(node, [], operands)

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(operand, ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node = self.node
        if node in now.given:
            return Frames(now.given[node])
        if node.name == "custom" and (call := node.equation):
            return now.apply(lambda *arrays: calls.bind(call, arrays)[node.index], node, operands)
        return now.apply(lambda *arrays: compute(node, arrays), node, operands)

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, frozenset())


class Framewise(Step):
    """`places` says, for each operand's time axes, which of the result's they become."""

    def __init__(
        self,
        node: Node,
        axes: Sequence[TimeAxis],
        operands: Sequence[Step],
        places: Sequence[Sequence[int]],
    ) -> None:
        super().__init__(node, axes, operands)
        self.places, self.is_cheap = places, rule_of(node).is_cheap

    def wants(self, spans: Spans) -> list[Want]:
        return [
            Want(step, tuple(spans[i] for i in places))
            for step, places in zip(self.operands, self.places)
        ]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, rule, wants = self.node, rule_of(self.node), self.wants(spans)

        def fill(place: int, x: Frames, outside: Outside) -> Frames:
            return now.harmless(*wants[place], x, outside.value) if outside.is_for_gradients else x

        def for_piece(*arrays: jax.Array) -> jax.Array:
            return rule.for_piece(node, arrays, self.shape(spans))

        is_aligned = isinstance(rule, pointwise.Pointwise | windows.Join)
        return now.apply(
            for_piece, node, masked(node, operands, fill, now.is_differentiated), is_aligned
        )

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, LENGTHS)


class Regrouping(Step):
    """A reshape that splits frames into several, or joins several into one."""

    def __init__(self, node: Node, axis: TimeAxis, operand: Step, link: Link) -> None:
        super().__init__(node, [axis], [operand])
        self.ratio, self.looks_at = link.ratio, "positions"

    def wants(self, spans: Spans) -> list[Want]:
        whole = self._whole_groups(spans[0])
        return [
            Want(
                self.operands[0],
                (range(int(whole.start / self.ratio), int(whole.stop / self.ratio)),),
            )
        ]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        whole = self._whole_groups(spans[0])
        shape = self.shape((whole,))
        y = now.apply(
            lambda x: rule_of(self.node).for_piece(self.node, [x], shape), self.node, operands
        )
        return part(y, self.axes[0], spans[0].start - whole.start, len(spans[0]))

    def _whole_groups(self, span: range) -> range:
        group = self.ratio.numerator
        return range(span.start - span.start % group, span.stop + -span.stop % group)


def part(value: Frames, axis: TimeAxis, start: int, count: int) -> Frames:
    """`count` frames from `start` on."""
    x, dim = value.array, axis.dim + value.is_separate
    if axis.outer == 1:
        return Frames(lax.slice_in_dim(x, start, start + count, axis=dim), value.is_separate)
    copies = x.reshape(*x.shape[:dim], axis.outer, -1, *x.shape[dim + 1 :])
    taken = lax.slice_in_dim(copies, start, start + count, axis=dim + 1)
    return Frames(lax.collapse(taken, dim, dim + 2), value.is_separate)


def joined(earlier: jax.Array, later: jax.Array, axis: TimeAxis) -> jax.Array:
    dim = axis.dim
    if axis.outer == 1:
        return lax.concatenate([earlier, later], dim)
    copies = [
        x.reshape(*x.shape[:dim], axis.outer, -1, *x.shape[dim + 1 :]) for x in (earlier, later)
    ]
    return lax.collapse(lax.concatenate(copies, dim + 1), dim, dim + 2)
