"""A stream's state, in format 3: what its arrays are called, and which program they belong to.

Saved states depend on all of this. It follows from the program alone, and not from its weights,
from the length of a chunk, or from the order in which jaxpad visits the steps.
"""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypedDict

import jax

from jaxpad._arrays.axes import keep
from jaxpad._plan.regions import Mean
from jaxpad._program.read.graph import Node, ancestors
from jaxpad._program.read.walk import Walk
from jaxpad.streaming._moment import FAR
from jaxpad.streaming._schedule import Schedule
from jaxpad.streaming._steps.attention import OverKeys
from jaxpad.streaming._steps.base import End, Step
from jaxpad.streaming._steps.recurrences import Recurrence
from jaxpad.streaming._steps.windows import Windowing

FORMAT = 3
# The fingerprint leaves other operations on a frame out, as JAX's releases spell those differently.
_ARITHMETIC = """
    abs add conv_general_dilated cos div dot_general erf erfc exp expm1 fft jaxpad_conv log log1p
    logistic max min mul pow rsqrt sin sqrt sub tanh""".split()  # noqa: SIM905


class State(TypedDict):
    """All but `kept` have the batch in front. What is kept matters only where `seen` says so."""

    # Its one key is the fingerprint. As part of the tree's structure, that is known under `jit`.
    format: dict[str, jax.Array]
    seen: jax.Array  # The periods since each item's start.
    ends: jax.Array  # How far from here each value ends. Before the item's end, they are all FAR.
    spoiled: jax.Array
    kept: dict[str, jax.Array]


def restarted(state: State, items: jax.Array) -> State:
    return state | {
        "seen": keep(~items, state["seen"]),
        "ends": keep(~items[..., None], state["ends"], FAR),
        "spoiled": state["spoiled"] & ~items,
    }


def ends_of(steps: Iterable[Step]) -> list[End]:
    """The columns of `ends`. They are in the order of the program, so the signals come first."""
    return [end for step in sorted(steps, key=lambda step: step.node.order) for end in step.ends]


def names_of(schedule: Schedule) -> dict[Hashable, str]:
    """Each kept array is named by its kind, and numbered in the order of the program."""
    names, counts = {}, collections.Counter[str]()
    for key in sorted(schedule.kept, key=lambda key: schedule.keepers[key].node.order):
        kind = schedule.kept[key].kind
        names[key] = f"{kind}_{counts[kind]}"
        counts[kind] += 1
    return names


class _Origin(NamedTuple):
    """How a value is made: from which of the layers that look along time, and by what since."""

    layers: frozenset[str]
    arithmetic: frozenset[str]

    def listed(self) -> list[list[str]]:
        return [sorted(self.layers), sorted(self.arithmetic)]


def fingerprint_of(schedule: Schedule) -> str:
    timeline, origins = schedule.timeline, dict[Step, _Origin]()
    for step in timeline.steps:
        operands = [origins[operand] for operand in step.operands]
        layers = frozenset().union(*(origin.layers for origin in operands))
        arithmetic = frozenset().union(*(origin.arithmetic for origin in operands))
        if step in timeline.signals:
            origins[step] = _Origin(
                frozenset([f"signal {timeline.signals.index(step)}"]), arithmetic
            )
        elif step.looks_at == "neighbours":
            layer = _digest([_geometry(step), _Origin(layers, arithmetic).listed()])
            origins[step] = _Origin(frozenset([layer]), frozenset())
        else:
            own = _arithmetic([step.node] if step.is_live else [])
            origins[step] = _Origin(layers, arithmetic | own)

    def described(step: Step) -> list[object]:
        return [origins[step].listed(), schedule.delays[step]]

    kept = {name: described(schedule.keepers[key]) for key, name in names_of(schedule).items()}
    return _digest([timeline.period, kept, list(map(described, timeline.results))])


def _arithmetic(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(node.name for node in nodes if node.name in _ARITHMETIC)


def _geometry(step: Step) -> list[object]:
    node = step.node
    rates = [axis.rate.as_integer_ratio() for axis in step.axes]
    if isinstance(step, Windowing):
        return [node.name, rates, step.link.reads(0, 0), step.link.mode, _taps(step)]
    if isinstance(step, OverKeys):
        return [node.name, rates, step.back.as_integer_ratio(), step.ahead.as_integer_ratio()]
    if isinstance(step, Recurrence):
        body = Walk().body(step.loop, node.inputs, ())
        return [node.name, rates, sorted(_arithmetic(ancestors(body.results)))]
    return [node.name, rates]


def _taps(step: Windowing) -> list[object]:
    """What tells two windows of the same reach apart."""
    params, plan = step.node.params, step.link.window
    window = plan.regions if isinstance(plan, Mean) else plan
    dilations: Sequence[int] = params.get("rhs_dilation") or params.get("window_dilation") or []
    return [
        list(map(int, dilations)),
        int(getattr(window, "dilation", 1)),
        getattr(plan, "method", None),
        getattr(plan, "count_pad", None),
    ]


def _digest(description: list[object]) -> str:
    text = json.dumps(description, sort_keys=True, default=int)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
