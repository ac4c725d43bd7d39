"""Convolutions, pools, pads, crops and resizes along time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxpad._plan.border import Border
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Link, Node, Slide
from jaxpad._program.rule import Crossing, Outside, masked, rule_of
from jaxpad._program.rules.plans import border_of
from jaxpad._program.rules.windows import Crop, LaxPad
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want, through
from jaxpad.streaming._steps.borders import Strip, copy_border
from jaxpad.streaming._steps.framewise import ZERO

_NEVER_DRIFTS = 2**22  # The outputs over which float32 positions must be seen to repeat.


class Windowing(Step):
    """The first operand is read through the window, and any other with the axis frame by frame."""

    def __init__(self, node: Node, axis: TimeAxis, operands: Sequence[Step], link: Link) -> None:
        super().__init__(node, [axis], operands)
        self.rule = rule_of(node)
        self.rule.check_movable(node, link)
        self.link, (self.source,) = link, operands[0].axes
        self.ends = [End.of_operand(node, 0, self.source)]
        if not link.keeps_positions or axis.length(node) != self.source.length(node.inputs[0]):
            self.looks_at = "neighbours"
        plan = link.window
        if isinstance(plan, Mean) and plan.count_pad:
            self.ends.append(End(node, self.source.rate, self._end_of_padding))
        self.rounds = isinstance(plan, Resampling) and _rounds_in_float32(node, plan)
        self.is_cheap = isinstance(self.rule, Crop | LaxPad) or isinstance(plan, Border)
        if link.mode == "constant" and _finds_zeros_outside(node):
            self.zeros_outside = self.ends[0]
            self.is_zero_outside = _only_pads(node)
        self.strips = [
            Strip(operands[0], self.ends[0], count, is_last)
            for count, is_last in zip(self._frames_copied(), (False, True))
            if count
        ]
        self.operands += self.strips

    def wants(self, spans: Spans) -> list[Want]:
        inputs = through(*self.link.reads(spans[0][0], spans[0][-1]))
        others = [Want(operand, spans if operand.axes else ()) for operand in self.operands[1:]]
        return [Want(self.operands[0], (inputs,)), *others]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, link, (outputs,) = self.node, self.link, spans
        inputs, dim, source = self.wants(spans)[0].spans[0], self.source.dim, node.inputs[0]
        operands, strips = operands[: len(node.inputs)], operands[len(node.inputs) :]

        def fill(place: int, x: Frames, outside: Outside) -> Frames:
            value = Frames(outside.value) if outside.operand is None else operands[outside.operand]
            return now.keep(now.is_real(self.ends[0], inputs), x, source, dim, value)

        is_ready = self.zeros_outside or link.mode != "constant"
        x, *others = operands if is_ready else masked(node, operands, fill)
        for strip, frames in zip(self.strips, strips):
            x = copy_border(now, x, inputs, link.mode, strip, frames)

        def slide(
            start: jax.Array, end: jax.Array, padded_end: jax.Array, *arrays: jax.Array
        ) -> jax.Array:
            crossing = Crossing(link, dim, inputs, outputs, start, end, padded_end)
            return self.rule.for_piece(node, arrays, self.shape(spans), [crossing])

        spread = [ZERO] * 3
        if self.rule.looks_at_the_ends:
            bounds = now.start(self.source.rate), now.end(self.ends[0]), now.end(self.ends[-1])
            spread = [now.spread(rows, source.track, source.shape, dim) for rows in bounds]
        return now.apply(slide, node, [*spread, x, *others])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if not super().agrees(twin, left_out) or (self.is_zero_outside and not _only_pads(twin)):
            return False
        link = self.source.link(twin, 0)
        room = next((strip.count for strip in self.strips if strip.is_last), 0)
        after = 0 if isinstance(link.window, Slide | None) else border_of(link.window).after
        copied = (
            0 if after <= 0 or link.mode == "constant" else 1 if link.mode == "edge" else after + 1
        )
        return link.reads(0, 0) == self.link.reads(0, 0) and copied <= room

    def _frames_copied(self) -> tuple[int, int]:
        """How many frames of each end the border may copy."""
        plan, mode = self.link.window, self.link.mode
        if isinstance(plan, Slide | None) or mode == "constant":
            return 0, 0
        if isinstance(plan, Resampling):
            return int(self.link.reads(0, plan.period[0])[0] < 0), 1
        before, after = max(border_of(plan).before, 0), max(border_of(plan).after, 0)
        # At another length the far end may be padded more, though not by a causal convolution.
        may_grow = isinstance(plan, Border) or after > 0 or before == 0
        if mode == "edge":
            return min(before, 1), int(may_grow)
        if isinstance(plan, Border):  # A pad may add up to the stride of the layer that follows.
            after += before + after
        if may_grow:
            after += plan.period[1] - 1
        skipped = int(mode == "reflect")  # It does not copy the edge itself.
        return before + skipped if before else 0, after + 1 if after else 0

    def _end_of_padding(self, twin: Node) -> int:
        (mean,) = (
            p for p in twin.params["stencils"] if p.axis % len(twin.shape) == self.source.dim
        )
        return mean.regions.length + mean.regions.after


def _finds_zeros_outside(node: Node) -> bool:
    if not (outside := rule_of(node).outside(node, 0)):
        return False
    fill = outside.among(node.inputs)
    return (fill.is_known and not value_of(fill).any()) if isinstance(fill, Node) else not fill


def _only_pads(node: Node) -> bool:
    return isinstance(rule_of(node), LaxPad) and np.min(node.params["padding_config"]) >= 0


def _rounds_in_float32(node: Node, exact: Resampling) -> bool:
    """It raises if that would make its positions drift."""
    (plan,) = (plan for plan in node.params["stencils"] if plan.axis == exact.axis)
    endless = replace(plan, count=_NEVER_DRIFTS, length=int(_NEVER_DRIFTS * plan.step) + 1)
    if endless.without_rounding() is None:
        raise Fault(
            "rounds its positions in float32, as PyTorch does, so that they drift on a long signal",
            way_out="use jaxpad.resize with a scale",
        )
    return plan.in_float32
