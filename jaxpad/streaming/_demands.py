"""Works out which spans of which values some results need, and computes them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._splice import History
from jaxpad.streaming._steps.base import End, Spans, Step, Want
from jaxpad.streaming._steps.framewise import ZERO, part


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


def evaluate(now: Moment, demands: Mapping[Step, Demand]) -> Callable[[Want], Frames]:
    """What it returns gives the frames that were asked for."""
    values: dict[Want, Frames] = {}
    histories: dict[Step, History] = {}

    @functools.cache
    def read(want: Want, end: End | None = None) -> Frames:
        step, spans = want
        if step in histories:
            is_fresh = spans == demands[step].fresh and not end
            return histories[step].fresh if is_fresh else histories[step].frames(spans[0], end)
        if end and not step.is_zero_outside:
            return now.keep(
                now.is_real(end, spans[0]), read(want), step.node, step.axes[0].dim, ZERO
            )
        if not (step.axes and (fresh := demands[step].fresh)):
            return values[want]
        start = spans[0].start - fresh[0].start
        return part(values[Want(step, fresh)], step.axes[0], start, len(spans[0]))

    def make(step: Step, spans: Spans) -> Frames:
        ends = itertools.chain([step.zeros_outside], itertools.repeat(None))
        return step.run(now, spans, list(map(read, step.wants(spans), ends)))

    for step, demand in demands.items():
        for spans in [demand.fresh] if demand.fresh else demand.spans:
            values[Want(step, spans if step.axes else ())] = frames = make(step, spans)
        if demand.history and demand.fresh:
            (fresh,), past = demand.fresh, now.recall((step, "past"), step.node.track)
            histories[step] = History(now, step, past, frames, fresh.start - demand.history)
            latest = range(fresh.stop - demand.history, fresh.stop)
            now.remember((step, "past"), histories[step].frames(latest))
    return read
