"""Sums and maxima over the keys of attention. Only the band of its mask is ever computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from jaxpad._arrays.dtypes import lowest
from jaxpad._program.graph import Fault, Node
from jaxpad._program.rebind import resized
from jaxpad._program.twins import LENGTHS
from jaxpad.streaming._bands import VERY_NEGATIVE, Bands
from jaxpad.streaming._moment import Moment, Value
from jaxpad.streaming._steps.base import Axis, End, Spans, Step, Want, through
from jaxpad.streaming._steps.framewise import ZERO

_NO_BAND = "looks at all positions, as attention does without a mask that is a band"
_WAY_OUT = (
    "give it a mask that is a band, as (0 <= i - j) & (i - j < window) is, or "
    "move the layer out of f"
)


def summed_dims(node: Node, operand: int) -> Sequence[int]:
    if node.name == "dot_general":
        return node.params["dimension_numbers"][0][operand]
    return node.params["axes"] if node.name in ("reduce_sum", "reduce_max", "reduce_or") else ()


class OverKeys(Step):
    """A reduction or a product that takes one time axis of two away. The other is the queries'."""

    is_cheap = False

    def __init__(self, node: Node, axis: Axis, operands: Sequence[Step], bands: Bands) -> None:
        super().__init__(node, [axis], operands)
        self.looks_at = "neighbours"
        self.keys = [
            [own for own in operand.axes if own.dim in summed_dims(node, i)]
            for i, operand in enumerate(operands)
        ]
        if any(len(keys) != 1 or keys[0].outer > 1 for keys in self.keys) or axis.outer > 1:
            raise Fault(_NO_BAND, way_out=_WAY_OUT)
        self.ends = [End.of_operand(node, 0, self.keys[0][0]), End(node, axis.rate, axis.length)]
        self.back, self.ahead = (self._reach(bands, side) for side in (-1, 1))
        if node.name == "reduce_max" and min(self.back, self.ahead) < 0:
            raise Fault(
                "has a mask that hides every key from the first or the last query",
                way_out="let each position attend to itself",
            )

    def _reach(self, bands: Bands, side: int) -> Fraction:
        """How far from its query a key can count, in frames of the input."""
        reaches = []
        for operand, (keys,) in zip(self.operands, self.keys):
            if len(operand.axes) == 2:
                outside = bands.outside(operand, side if keys == operand.axes[1] else -side)
                if outside and self._is_neutral(outside.value):
                    reaches.append(outside.reach)
        if not reaches:
            raise Fault(_NO_BAND, way_out=_WAY_OUT)
        return min(reaches)

    def _is_neutral(self, value: float) -> bool:
        return value <= VERY_NEGATIVE if self.node.name == "reduce_max" else value == 0

    def _keys_for(self, queries: range) -> range:
        rate, key_rate = self.axes[0].rate, self.ends[0].rate
        first, last = queries[0] / rate - self.back, queries[-1] / rate + self.ahead
        return through(math.ceil(first * key_rate), math.floor(last * key_rate))

    def wants(self, spans: Spans) -> list[Want]:
        span = self._keys_for(spans[0])
        return [
            Want(operand, tuple(span if axis in keys else spans[0] for axis in operand.axes))
            for operand, keys in zip(self.operands, self.keys)
        ]

    def run(self, now: Moment, spans: Spans, operands: list[Value]) -> Value:
        node, is_real = self.node, now.is_real(self.ends[0], self._keys_for(spans[0]))
        neutral = Value(lowest(node.dtype)) if node.name == "reduce_max" else ZERO
        operands = [
            now.keep(is_real, value, source, keys.dim, neutral)
            for value, source, (keys,) in zip(operands, node.inputs, self.keys)
        ]
        y = now.apply(lambda *arrays: resized(node, arrays, self.shape(spans)), node, operands)
        if node.name == "dot_general":
            return y
        # A query past an end has no keys. A softmax of 0 / 0 there would spoil the gradients.
        return now.keep(now.is_real(self.ends[1], spans[0]), y, node, self.axes[0].dim, Value(1))

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, LENGTHS)
