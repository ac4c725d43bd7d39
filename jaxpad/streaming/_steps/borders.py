"""The frames at the ends of a signal, and the borders that are made from them."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._plan.border import Border
from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.length import Values
from jaxpad._program.lengths.twins import LENGTHS
from jaxpad._program.read.compute import compute, value_of
from jaxpad._program.read.graph import Fault, Node
from jaxpad._program.rules.gathers import window_dims
from jaxpad.streaming._moment import FAR, Frames, Moment, row
from jaxpad.streaming._steps.base import End, Kept, Spans, Step, Want


class Strip(Step):
    """The first or the last `count` frames of its operand, kept as they go by."""

    def __init__(self, operand: Step, end: End, count: int, is_last: bool) -> None:
        (self.axis,) = operand.axes
        source = operand.node
        shape = with_lengths(source.shape, [(self.axis.dim, count)])
        node = Node("strip", shape, source.dtype, sources=end.node.sources, track=source.track)
        super().__init__(node, [], [operand])
        self.end, self.count, self.is_last = end, count, is_last
        kind = "last_frames" if is_last else "first_frames"
        self.kept = {self: Kept(kind, shape, node.dtype, node.track)}

    def watched(self, frames: int, delay: int) -> range:
        """The operand's new frames. An end may become known only when its frames have passed."""
        return range(min(-delay, 0) - self.count * self.is_last, frames - delay)

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.operands[0], spans)]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        first = now.end(self.end) - self.count if self.is_last else now.start(self.axis.rate)
        places = first + row(range(self.count)) - spans[0].start
        frames = now.take(operands[0], places, self.node, self.axis.dim)
        is_here = (places >= 0) & (places < len(spans[0]))
        strip = now.keep(
            is_here, frames, self.node, self.axis.dim, now.recall(self, self.node.track)
        )
        now.remember(self, strip)
        return strip

    def require_all(self, now: Moment) -> None:
        """For a shorter signal, the whole call would be another program."""
        end, start = now.end(self.end), now.start(self.axis.rate)
        now.faults.append(((end > start) & (end < start + self.count))[:, 0])

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return True


class Excerpt(Step):
    """A slice that keeps its size and its distance from one end, as `jnp.pad` takes one."""

    def __init__(self, node: Node, operand: Step, twin: Node) -> None:
        (self.axis,) = operand.axes
        dim, end = self.axis.dim, End.of_operand(node, 0, self.axis)
        if self.axis.outer > 1:
            raise Fault("takes a part of the axis that does not follow its length")
        start, stop = node.params["start_indices"][dim], node.params["limit_indices"][dim]
        is_last = start != twin.params["start_indices"][dim]
        count = self.axis.length(node.inputs[0]) - start if is_last else stop
        self.strip = Strip(operand, end, count, is_last)
        super().__init__(node, [], [self.strip])
        self.ends, self.looks_at = [end], "positions"

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(self.strip, ())]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        self.strip.require_all(now)
        params = self._within_strip(self.node)
        return now.apply(lambda strip: compute(self.node, [strip], params), self.node, operands)

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return twin.name == "slice" and self._within_strip(twin) == self._within_strip(self.node)

    def _within_strip(self, node: Node) -> dict[str, object]:
        dim, params = self.axis.dim, dict(node.params)
        shift = (self.axis.length(node.inputs[0]) - self.strip.count) * self.strip.is_last
        for name in "start_indices", "limit_indices":
            params[name] = with_lengths(params[name], [(dim, params[name][dim] - shift)])
        return params


def strips_in(step: Step) -> list[Strip]:
    """Those that a value without the axis is made from."""
    if isinstance(step, Strip):
        return [step]
    if step.axes or not step.is_live:
        return []
    return [strip for operand in step.operands for strip in strips_in(operand)]


class Joining(Step):
    """A concatenation along time, of one signal and of pieces that have a fixed length."""

    def __init__(self, node: Node, operands: Sequence[Step]) -> None:
        signals = [i for i, operand in enumerate(operands) if operand.axes]
        if len(signals) > 1:
            raise Fault("joins two signals end to end")
        self.main = signals[0]
        super().__init__(node, operands[self.main].axes, operands)
        self.ends, self.looks_at = [End.of_operand(node, self.main, self.axes[0])], "neighbours"
        self.before = sum(piece.shape[self.axes[0].dim] for piece in node.inputs[: self.main])
        for i, piece in enumerate(operands):
            for strip in strips_in(piece):
                follows_its_source = i >= self.main and strip.operands[0] is operands[self.main]
                if strip.is_last and not follows_its_source:
                    raise Fault("wraps around, so that the start needs the end")

    def wants(self, spans: Spans) -> list[Want]:
        shifted = range(spans[0].start - self.before, spans[0].stop - self.before)
        return [Want(operand, (shifted,) if operand.axes else ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        (axis,), y = self.axes, operands[self.main]
        positions = row(spans[0])
        start, end = now.start(axis.rate), now.end(self.ends[0]) + self.before
        sides = [
            (operands[: self.main], positions - start, positions >= start + self.before),
            (operands[self.main + 1 :], positions - end, positions < end),
        ]
        for pieces, places, is_signal in sides:
            if pieces := [piece for piece in pieces if piece.array.size]:
                border = now.apply(
                    lambda *arrays: lax.concatenate(arrays, axis.dim), self.node, pieces, True
                )
                y = now.keep(
                    is_signal, y, self.node, axis.dim, now.take(border, places, self.node, axis.dim)
                )
        return y

    def agrees(self, twin: Node, left_out: frozenset[str]) -> bool:
        return super().agrees(twin, LENGTHS)


class Patching(Step):
    """Writes or adds to some of the first frames, as `x.at[:, 0].add(phase)` does."""

    def __init__(self, node: Node, operands: Sequence[Step]) -> None:
        target, *others = operands
        end = End.of_operand(node, 0, target.axes[0])
        self.dim = target.axes[0].dim
        self.strip = Strip(target, end, self._frames_written(node), is_last=False)
        super().__init__(node, target.axes, [target, self.strip, *others])
        self.ends, self.looks_at, self.places = [end], "positions", [[0]]

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(operand, spans if operand.axes else ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        node, places = self.node, row(spans[0]) - now.start(self.axes[0].rate)
        self.strip.require_all(now)
        head = now.apply(lambda *arrays: compute(node, arrays), node, operands[1:])
        head = now.take(head, places, node, self.dim)
        return now.keep(places >= self.strip.count, operands[0], node, self.dim, head)

    def _frames_written(self, node: Node) -> int:
        if node.name == "dynamic_update_slice":
            indices, column, width = node.inputs[2 + self.dim], ..., node.inputs[1].shape[self.dim]
        else:
            numbers, updates = node.params["dimension_numbers"], node.inputs[2].shape
            indices, column = node.inputs[1], numbers.scatter_dims_to_operand_dims.index(self.dim)
            widths = zip(window_dims(node), numbers.update_window_dims)
            width = next((updates[theirs] for ours, theirs in widths if ours == self.dim), 1)
        if not indices.is_known:
            raise Fault("writes at positions that are not known")
        return max(int(value_of(indices).T[column].max()), 0) + width


def copy_border(
    now: Moment, x: Frames, span: range, mode: str, strip: Strip, frames: Frames
) -> Frames:
    """`x` with what `mode` puts past the end that `strip` is from. `frames` are the strip's."""
    node, (axis,) = strip.operands[0].node, strip.operands[0].axes
    start, end = now.start(axis.rate), now.end(strip.end)
    # A signal that is longer than the strip has the same border as one that is a frame longer.
    length: Values = jnp.clip(jnp.minimum(end, FAR // 2) - start, 1, strip.count + 1)
    border = Border(0, length, 0, 0, mode)
    if strip.is_last:
        places: jax.Array = (
            border.sources(length + jnp.maximum(row(span) - end, 0)) - length + strip.count
        )
        is_signal = row(span) < end
    else:
        places, is_signal = border.sources(jnp.minimum(row(span) - start, 0)), row(span) >= start
    return now.keep(is_signal, x, node, axis.dim, now.take(frames, places, node, axis.dim))
