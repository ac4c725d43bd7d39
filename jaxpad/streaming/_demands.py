"""Works out which spans of which values some results need, and computes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import Spans, Step, Want
from jaxpad.streaming._steps.framewise import joined, part


@dataclass
class Demand:
    """The spans of one value that are read.

    If the step has `fresh` spans, it makes only those, and keeps what is read later. Otherwise it
    makes each span when that is read.
    """

    spans: dict[Spans, None] = field(default_factory=dict)  # A set, but in a fixed order.
    fresh: Spans | None = None

    @property
    def history(self) -> int:
        """How many frames must be kept from earlier chunks."""
        if not self.fresh or not any(self.spans):
            return 0
        return max(self.fresh[0].start - min(spans[0].start for spans in self.spans), 0)


def in_order(results: Iterable[Step]) -> list[Step]:
    """The steps that the results need, each after its operands."""
    done: dict[Step, None] = {}
    waiting = [(step, False) for step in reversed(list(results))]
    while waiting:
        step, is_ready = waiting.pop()
        if is_ready:
            done[step] = None
        elif step not in done:
            waiting += [(step, True), *((operand, False) for operand in reversed(step.operands))]
    return list(done)


def demands_of(wants: list[Want], fresh: Mapping[Step, Spans] | None = None) -> dict[Step, Demand]:
    demands = {
        step: Demand(fresh=(fresh or {}).get(step)) for step in in_order(w.step for w in wants)
    }
    for step, spans in wants:
        demands[step].spans[spans] = None
    for step, demand in reversed(demands.items()):
        for spans in [demand.fresh] if demand.fresh else demand.spans:
            for operand, wanted in step.wants(spans):
                demands[operand].spans[wanted] = None
    return demands


def evaluate(now: Moment, demands: Mapping[Step, Demand]) -> dict[Want, Frames]:
    values: dict[Want, Frames] = {}

    def make(step: Step, spans: Spans) -> Frames:
        return step.run(now, spans, [values[want] for want in step.wants(spans)])

    for step, demand in demands.items():
        if not demand.fresh:
            values.update({Want(step, spans): make(step, spans) for spans in demand.spans})
            continue
        frames = make(step, demand.fresh)
        if not step.axes:
            values[Want(step, ())] = frames
            continue
        (axis,), (fresh,), history = step.axes, demand.fresh, demand.history
        if history:
            past = now.recall((step, "past"), step.node.track)
            frames = now.apply(
                lambda a, b, axis=axis: joined(a, b, axis), step.node, [past, frames], True
            )
            now.remember((step, "past"), part(frames, axis, len(fresh), history))
        for (span,) in demand.spans:
            values[Want(step, (span,))] = part(
                frames, axis, span.start - fresh.start + history, len(span)
            )
    return values
