"""Forward loops over time, and running sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import all_of, arange
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.layout import with_lengths
from jaxpad._program.derivatives import Arrays
from jaxpad._program.read.calls import Loop
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Node, Track, ancestors
from jaxpad._program.read.walk import Walk
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.reductions import neutral_value
from jaxpad.streaming._moment import Frames, Moment, row
from jaxpad.streaming._steps.base import Kept, Spans, Step, TimeAxis, Want
from jaxpad.streaming._steps.framewise import joined, part

BACKWARDS = "runs backwards from the end, as half of a bidirectional RNN does"
FORWARDS_ONLY = "use a layer that runs forwards only, or move it out of f"
_Stepped = tuple[list[jax.Array], list[jax.Array]]  # The next carry, and a row of each result.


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
        if any(jnp.issubdtype(carry.node.dtype, jax.dtypes.prng_key) for carry in carries):
            raise Fault(
                "carries a random key, which a state cannot hold",
                way_out="carry its jax.random.key_data",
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
        real = None
        if now.is_differentiated and self._has_poles():
            real = all_of(now.may_be_real(step, 0, span) for step in self.operands if step.axes).T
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

            def step(carry: Arrays, each: tuple[Arrays, Arrays, jax.Array | None]) -> _Stepped:
                begun, rows, is_real = each
                carry = list(map(jnp.where, begun, carry, initial))
                if is_real is not None:
                    return self._step_on_real_frames(is_real, given, carry, rows)
                return loop.step(given, carry, rows)

            carry, results = lax.scan(step, carry, (begun, loop.of_role("stacked", given), real))
            return [*carry, *results]

        results = now.apply_to_all(scan, self.tracks, [*carries, *masks, *operands])
        for key, carry in zip(self.kept, results):
            now.remember(key, carry)
        return results

    def _has_poles(self) -> bool:
        """Whether a step on filler could give NaN, which the usual cells cannot."""
        for node in ancestors(Walk().body(self.loop, self.node.inputs, ()).results):
            rule = rule_of(node)
            fills = (rule.outside(node, i) for i, x in enumerate(node.inputs) if not x.is_known)
            if rule.has_programs or any(fill and fill.is_for_gradients for fill in fills):
                return True
        return False

    def _step_on_real_frames(
        self, is_real: jax.Array, given: Arrays, carry: Arrays, rows: Arrays
    ) -> _Stepped:
        """An item with no frame of its own repeats another's step, or else all wait."""
        loop, tracks = self.loop, [step.node.track for step in self.operands]
        lenders = jnp.where(is_real, arange(len(is_real)), is_real.argmax().astype("int32"))

        def borrowed(x: jax.Array, track: Track | None, shift: int = 0) -> jax.Array:
            if not track or len(lenders) == 1:
                return x
            dim = track.dim - shift
            apart = x.reshape(*x.shape[:dim], track.outer, len(lenders), -1)
            return apart[..., lenders, :].reshape(x.shape)

        def step() -> _Stepped:
            return loop.step(
                list(map(borrowed, given, tracks)),
                list(map(borrowed, carry, self.tracks)),
                [borrowed(*each, 1) for each in zip(rows, loop.of_role("stacked", tracks))],
            )

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step))
        return lax.cond(is_real.any(), step, lambda: zeros)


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
