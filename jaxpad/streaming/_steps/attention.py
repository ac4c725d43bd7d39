"""Sums and maxima over the keys of attention. Only the band of its mask is ever computed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.axes import keep
from jaxpad._program.lengths.twins import LENGTHS
from jaxpad._program.read.graph import Fault, Node
from jaxpad._program.rule import Outside, masked, rule_of
from jaxpad.streaming._bounds import Bounds
from jaxpad.streaming._masks import VERY_NEGATIVE, Band, band_of, is_in_blocks
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import End, Spans, Step, TimeAxis, Want, through

_NO_BAND = "looks at all positions, as attention does without a mask that hides the future"
_WAY_OUT = "such a model needs the whole signal, so call it on that, or move the layer out of f"


class OverKeys(Step):
    """A reduction or a product that takes one time axis of two away. The other is the queries'.

    No query lies more than `longest` frames of input from the start, if that is given. If the
    `chunk` holds whole blocks of the mask, then all chunks must.
    """

    is_cheap = False

    def __init__(
        self,
        node: Node,
        axis: TimeAxis,
        operands: Sequence[Step],
        longest: Fraction | None,
        chunk: int,
    ) -> None:
        super().__init__(node, [axis], operands)
        self.looks_at, self._rule = "neighbours", rule_of(node)
        self._is_a_maximum = self._rule.combiner(node) == "maximum"
        self.keys = [
            [own for own in operand.axes if own.dim in self._rule.summed_dims(node, i)]
            for i, operand in enumerate(operands)
        ]
        if any(len(keys) != 1 or keys[0].outer > 1 for keys in self.keys) or axis.outer > 1:
            raise Fault(_NO_BAND, way_out=_WAY_OUT)
        self.ends = [End.of_operand(node, 0, self.keys[0][0]), End.of_result(node, axis)]
        if not (later := self._band(keys_are_later=True)):
            raise Fault(_NO_BAND, way_out=_WAY_OUT)
        earlier = self._band(keys_are_later=False) or (longest and Band(longest, -math.inf))
        if not earlier:
            raise Fault(
                "looks back to the start, so the stream must keep every key",
                way_out="give the stream a max_length",
            )
        self.back, self.ahead = earlier.reach, later.reach
        self.period = self._block(chunk)
        self._hidden_score = max(earlier.outside, later.outside)
        if self._is_a_maximum and min(self.back, self.ahead) < 0:
            raise Fault(
                "has a mask that hides every key from the first or the last query",
                way_out="let each position attend to itself",
            )

    def _pairs(self, keys_are_later: bool) -> Iterator[tuple[Step, int]]:
        """The operands that have both axes, and which of those is the later."""
        for operand, (keys,) in zip(self.operands, self.keys):
            if len(operand.axes) == 2:
                yield operand, operand.axes.index(keys) == keys_are_later

    def _band(self, keys_are_later: bool) -> Band | None:
        bands = (band_of(*pair, self._is_neutral) for pair in self._pairs(keys_are_later))
        return min(filter(None, bands), default=None)

    def _block(self, chunk: int) -> int:
        """The frames of input in a block whose queries all have the same last key, or else 1."""
        rates = self.axes[0].rate, self.ends[0].rate
        reach = self.ahead + 1 / rates[1]
        common = math.gcd(int(reach), chunk) if self.ahead > 0 and reach.denominator == 1 else 1
        for block in (n for n in range(common, 1, -1) if common % n == 0):
            if all((block * rate).denominator == 1 for rate in rates) and any(
                is_in_blocks(*pair, self._is_neutral, block, int(reach / block))
                for pair in self._pairs(keys_are_later=True)
            ):
                return block
        return 1

    def _is_neutral(self, bounds: Bounds) -> bool:
        if self._is_a_maximum:
            return bounds.high <= VERY_NEGATIVE
        outside = self._rule.outside(self.node, 0)
        return outside is not None and bounds.low == bounds.high == outside.value

    def _keys_for(self, queries: range) -> range:
        rate, key_rate = self.axes[0].rate, self.ends[0].rate
        first, last = queries[0] / rate - self.back, queries[-1] / rate + self.ahead
        if self.period > 1:  # It is the last key of a block.
            last -= queries[-1] / rate % self.period
        return through(math.ceil(first * key_rate), math.floor(last * key_rate))

    def wants(self, spans: Spans) -> list[Want]:
        span = self._keys_for(spans[0])
        return [
            Want(operand, tuple(span if axis in keys else spans[0] for axis in operand.axes))
            for operand, keys in zip(self.operands, self.keys)
        ]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, is_real = self.node, now.is_real(self.ends[0], self._keys_for(spans[0]))

        def fill(place: int, x: Frames, outside: Outside) -> Frames:
            dim = self.keys[place][0].dim
            return now.keep(is_real, x, node.inputs[place], dim, Frames(outside.value))

        def reduce(*arrays: jax.Array) -> jax.Array:
            return self._rule.for_piece(node, arrays, self.shape(spans))

        def weigh(*arrays: jax.Array) -> jax.Array:
            """A query with no keys gave NaN. That must not reach those from which it is hidden."""
            is_plain = [len(operand.axes) == 2 for operand in self.operands]
            numbers = (a if is_so else keep(a == a, a) for a, is_so in zip(arrays, is_plain))
            marks = (a != (0 if is_so else a) for a, is_so in zip(arrays, is_plain))
            is_lost = reduce(*(m.astype(a.dtype) for m, a in zip(marks, arrays))) != 0
            return keep(~is_lost, reduce(*numbers), np.nan)

        operands = masked(node, operands, fill)
        if len(operands) > 1:
            is_careful = now.has_masks_from_data and jnp.issubdtype(node.dtype, jnp.inexact)
            return now.apply(weigh if is_careful else reduce, node, operands)
        y = now.apply(reduce, node, operands)
        if self._is_a_maximum and math.isfinite(self._hidden_score):
            # If all its keys are hidden, the whole call gives a query those of the whole signal.
            y = now.apply(lambda y: keep(y > self._hidden_score / 2, y, np.nan), node, [y])
        # A query past an end has no keys. A softmax of 0 / 0 there would spoil the gradients.
        return now.keep(now.is_real(self.ends[1], spans[0]), y, node, self.axes[0].dim, Frames(1))

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, LENGTHS)
