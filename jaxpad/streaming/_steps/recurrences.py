"""Forward loops over time, and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.layout import with_lengths
from jaxpad._program.derivatives import Arrays
from jaxpad._program.read.calls import Loop
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Node, Track
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.reductions import neutral_value
from jaxpad.streaming._moment import Frames, Moment, row
from jaxpad.streaming._steps.base import Kept, Spans, Step, TimeAxis, Want
from jaxpad.streaming._steps.framewise import joined, part

BACKWARDS = "runs backwards from the end, as half of a bidirectional RNN does"
FORWARDS_ONLY = "use a layer that runs forwards only, or move it out of f"


class Recurrence(Step):
    """One result of a `scan` over time. `tracks` are those of the batch in the body's results."""

    is_cheap, is_recurrent = False, True

    def __init__(
        self, node: Node, operands: Sequence[Step], tracks: Sequence[Track | None]
    ) -> None:
        self.loop: Loop = node.params["loop"]
        carries, stacks = (self.loop.of_role(role, operands) for role in ("carried", "stacked"))
        if self.loop.reverse and carries:
            raise Fault(BACKWARDS, way_out=FORWARDS_ONLY)
        if node.index < len(carries):
            raise Fault(
                "is the last carry of a loop over time, which the end decides",
                way_out="use the loop's outputs",
            )
        shapes = {tuple((axis.dim, axis.outer) for axis in stack.axes) for stack in stacks}
        if shapes != {((0, 1),)} or sum(bool(operand.axes) for operand in operands) > len(stacks):
            raise Fault(
                "is a loop over time that holds a whole signal",
                way_out="give lax.scan the signals as its xs, with time first",
            )
        super().__init__(node, stacks[0].axes, operands)
        self.looks_at = "neighbours" if carries else None
        self.places = [range(len(operand.axes)) for operand in operands]
        self.tracks = [
            replace(track, dim=track.dim + 1) if track and i >= len(carries) else track
            for i, track in enumerate(tracks)
        ]
        self.kept = {
            (id(self.loop), i): Kept("carry", carry.node.shape, carry.node.dtype, track)
            for i, (carry, track) in enumerate(zip(carries, tracks))
        }

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(operand, spans if operand.axes else ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        if id(self.loop) not in now.shared:
            now.shared[id(self.loop)] = self._run_all(now, spans[0], operands)
        return now.shared[id(self.loop)][self.node.index]

    def _run_all(self, now: Moment, span: range, operands: list[Frames]) -> list[Frames]:
        loop, count = self.loop, len(self.kept)
        if now.is_differentiated:  # The body may have no slope at the zeros outside the signal.
            operands = [
                now.harmless(step, [span], x, 0.5)
                if jnp.issubdtype(step.node.dtype, jnp.inexact)
                else x
                for step, x in zip(self.operands, operands)
            ]
        has_begun = row(span) > now.start(self.axes[0].rate)
        carries = [now.recall(key, kept.track) for key, kept in self.kept.items()]
        masks = [
            now.spread(
                has_begun,
                kept.track and replace(kept.track, dim=kept.track.dim + 1),
                (1, *kept.shape),
                0,
            )
            for kept in self.kept.values()
        ]

        def scan(*arrays: jax.Array) -> list[jax.Array]:
            carry = list(arrays[:count])
            begun = arrays[count : 2 * count]
            given = arrays[2 * count :]
            initial = loop.of_role("carried", given)

            def step(
                carry: list[jax.Array], rows: tuple[Arrays, Arrays]
            ) -> tuple[list[jax.Array], list[jax.Array]]:
                return loop.step(given, list(map(jnp.where, rows[0], carry, initial)), rows[1])

            carry, results = lax.scan(step, carry, (begun, loop.of_role("stacked", given)))
            return [*carry, *results]

        results = now.apply_to_all(scan, self.tracks, [*carries, *masks, *operands])
        for key, carry in zip(self.kept, results):
            now.remember(key, carry)
        return results


class RunningTotal(Step):
    is_cheap, is_recurrent = False, True

    def __init__(self, node: Node, axis: TimeAxis, operand: Step) -> None:
        if node.params["reverse"]:
            raise Fault(BACKWARDS, way_out=FORWARDS_ONLY)
        super().__init__(node, [axis], [operand])
        self.looks_at, self.places = "neighbours", [[0]]
        shape = with_lengths(node.shape, [(axis.dim, 1)])
        self.kept = {self: Kept("total", shape, accumulator(node.dtype), node.track)}

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.operands[0], spans)]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, (axis,), (span,) = self.node, self.axes, spans

        def after_the_total(total: jax.Array, x: jax.Array) -> jax.Array:
            return joined(total, x.astype(total.dtype), axis)

        x = now.apply(after_the_total, node, [now.recall(self, node.track), operands[0]], True)
        has_begun = row(range(span.start - 1, span.stop)) >= now.start(axis.rate)
        neutral = neutral_value(node, rule_of(node).combiner(node)).astype(self.kept[self].dtype)
        x = now.keep(has_begun, x, node, axis.dim, Frames(neutral))
        totals = now.apply(lambda x: compute(node, [x]), node, [x])
        now.remember(self, part(totals, axis, len(span), 1))
        return now.apply(lambda y: y.astype(node.dtype), node, [part(totals, axis, 1, len(span))])
