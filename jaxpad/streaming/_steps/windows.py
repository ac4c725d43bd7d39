"""Convolutions, pools, pads, crops and resizes along time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.border import Border
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._primitives.stencil import stencil
from jaxpad._program import plans, rules
from jaxpad._program.filler import fill_of
from jaxpad._program.graph import Fault, Link, Node
from jaxpad._program.rebind import (
    between,
    check_windowed,
    gives_taps,
    windowed,
    windowed_params,
    winning_taps,
)
from jaxpad.streaming._moment import Moment, Value, row
from jaxpad.streaming._steps.base import Axis, End, Spans, Step, Want, through
from jaxpad.streaming._steps.borders import Strip, copy_border

_NEVER_DRIFTS = 2**22  # The outputs over which float32 positions must be seen to repeat.


class Window(Step):
    """The first operand is read through the window, and any other with the axis frame by frame."""

    def __init__(self, node: Node, axis: Axis, operands: Sequence[Step], link: Link) -> None:
        super().__init__(node, [axis], operands)
        check_windowed(node, link)
        self.link, (self.source,) = link, operands[0].axes
        self.ends = [End.of_operand(node, 0, self.source)]
        if not link.keeps_positions or axis.length(node) != self.source.length(node.inputs[0]):
            self.looks_at = "neighbours"
        plan = link.window
        if isinstance(plan, Mean) and plan.count_pad:
            self.ends.append(End(node, self.source.rate, self._end_of_padding))
        if isinstance(plan, Resampling):
            _check_never_drifts(node, plan)
        self.mode, counts = self._copied_border()
        self.strips = [
            Strip(operands[0], self.ends[0], count, is_last)
            for count, is_last in zip(counts, (False, True))
            if count
        ]
        self.operands += self.strips

    @property
    def is_cheap(self) -> bool:  # type: ignore[override]
        return rules.RULES[self.node.name] in (rules.crop, rules.pad) or isinstance(
            self.link.window, Border
        )

    def wants(self, spans: Spans) -> list[Want]:
        inputs = through(*self.link.reads(spans[0][0], spans[0][-1]))
        others = [Want(operand, spans if operand.axes else ()) for operand in self.operands[1:]]
        return [Want(self.operands[0], (inputs,)), *others]

    def run(self, now: Moment, spans: Spans, operands: list[Value]) -> Value:
        node, plan, outputs = self.node, self.link.window, spans[0]
        inputs, dim = self.wants(spans)[0].spans[0], self.source.dim
        x, *others = operands[: len(node.inputs)]
        is_real = now.is_real(self.ends[0], inputs)
        if self.mode == "constant" and rules.RULES[node.name] is not rules.crop:
            fill = fill_of(node, operands)
            x = now.keep(
                is_real, x, node.inputs[0], dim, fill if isinstance(fill, Value) else Value(fill)
            )
        for strip, frames in zip(self.strips, operands[len(node.inputs) :]):
            x = copy_border(now, x, inputs, self.mode, strip, frames)
        if isinstance(plan, Border) and len(plans.plans_of(node)) == 1:
            return x

        def slide(*arrays: jax.Array) -> jax.Array:
            return windowed(node, self.link, dim, arrays, inputs, outputs)

        if gives_taps(node):
            params = windowed_params(node, node.params, self.link, dim, inputs, outputs)
            marks = now.spread(is_real, node.inputs[0].track, node.inputs[0].shape, dim)
            return now.apply(partial(winning_taps, node, params), node, [x, marks])
        y = now.apply(slide, node, [x, *others])
        if isinstance(plan, Mean):
            return self._divided(now, y, self._share_counted(now, outputs))
        if isinstance(plan, Resampling) and self.mode == "constant":
            weights = [replace(between(plan, inputs, outputs), axis=-1)]
            return self._divided(now, y, stencil(is_real.astype(accumulator(node.dtype)), weights))
        return y

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        if not super().agrees(twin, left_out):
            return False
        link = self.source.link(twin, 0)
        room = next((strip.count for strip in self.strips if strip.is_last), 0)
        copied = min(link.mirrors[1], 1) if self.mode == "edge" else link.mirrors[1]
        return link.reads(0, 0) == self.link.reads(0, 0) and copied <= room

    def _copied_border(self) -> tuple[str, tuple[int, int]]:
        """The border's mode, and how many frames of each end it may copy."""
        plan = self.link.window
        if isinstance(plan, Resampling):
            if plan.exclude_outside and plan.method != "nearest":
                return "constant", (0, 0)
            return "edge", (int(self.link.reads(0, plan.period[0])[0] < 0), 1)
        if not (border := plans.border_of(plan)) or border.mode == "wrap":
            return "constant", (0, 0)
        before, after = max(border.before, 0), max(border.after, 0)
        # At another length the far end may be padded more, though not by a causal convolution.
        may_grow = isinstance(plan, Border) or after > 0 or before == 0
        if border.mode == "edge":
            return "edge", (min(before, 1), int(may_grow))
        if isinstance(plan, Border):  # A pad may add up to the stride of the layer that follows.
            after += before + after
        after += (plan.period[1] - 1) * may_grow
        return border.mode, (before and before + (border.mode == "reflect"), after and after + 1)

    def _end_of_padding(self, twin: Node) -> int:
        window = self.source.link(twin, 0).window.regions
        return window.length + window.after

    def _share_counted(self, now: Moment, outputs: range) -> jax.Array:
        """The share of each window's taps that its mean counts."""
        mean = self.link.window
        window, first_taps = mean.regions, mean.regions.origins(row(outputs))

        def taps_before(bound: jax.Array) -> jax.Array:
            return jnp.clip(ceil_div(bound - first_taps, window.dilation), 0, window.size)

        start = now.start(self.source.rate) - window.before * mean.count_pad
        counted = taps_before(now.end(self.ends[-1])) - taps_before(start)
        return counted.astype(accumulator(self.node.dtype)) / window.size

    def _divided(self, now: Moment, y: Value, shares: jax.Array) -> Value:
        node = self.node
        divisors = now.spread(
            jnp.where(shares == 0, 1, shares), node.track, node.shape, self.axes[0].dim
        )
        return now.apply(
            lambda y, d: (y.astype(d.dtype) / d).astype(y.dtype), node, [y, divisors], True
        )


def _check_never_drifts(node: Node, exact: Resampling) -> None:
    (plan,) = (plan for plan in plans.plans_of(node) if plan.axis == exact.axis)
    endless = replace(plan, count=_NEVER_DRIFTS, length=int(_NEVER_DRIFTS * plan.step) + 1)
    if endless.without_rounding() is None:
        raise Fault(
            "rounds its positions in float32, as PyTorch does, so that they drift on a long signal",
            way_out="use jaxpad.resize with a scale",
        )
