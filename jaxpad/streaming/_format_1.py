"""Migrates a state of format 1, in which each of jaxpad's causal layers kept its own last inputs.

Such a state has an entry for each call of a layer: its `frames`, how many it has `seen`, and with a
mask which are `valid`. A linen model's are filed under each layer's path, and then "past". Those of
an NNX model are in the order of the calls.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.evaluate import value_of
from jaxpad._program.graph import Node
from jaxpad._program.rebind import resized
from jaxpad.streaming._machine import Machine, State
from jaxpad.streaming._steps.base import Step
from jaxpad.streaming._steps.windows import Window

Entry = Mapping[str, Any]
Path = tuple[str, ...]
_MISMATCH = (
    "state is in format 1, but does not fit this model and chunk; check that both are the same"
)


def is_format_1(state: Any) -> bool:
    return not (isinstance(state, Mapping) and "kept" in state and "seen" in state)


def migrate(saved: Any, machine: Machine, state: State) -> State:
    """`state` is the initial one."""
    numbers = {key: str(number) for number, key in enumerate(machine.schedule.kept)}
    kept, seen, filled = dict(state["kept"]), state["seen"], collections.Counter[str]()
    for windows, entry in _pairs(saved, machine):
        for window in windows:
            dim, (source, *_) = window.source.dim, window.operands
            frames = _replayed(source, window.node.sources[-2], entry, dim)
            frames_in_a_period = int(window.source.rate * machine.timeline.period)
            periods = jnp.asarray(entry["seen"]) // frames_in_a_period
            seen = periods.max(tuple(range(seen.ndim, periods.ndim))).reshape(seen.shape)
            for strip in window.strips:  # Only mode "edge" streamed. While it matters, it is first.
                kept[numbers[strip]] = lax.slice_in_dim(frames, 0, 1, axis=dim)
            if (number := numbers.get((source, "past"))) is not None:
                history = kept[number].shape[dim]
                if (count := min(frames.shape[dim], history)) > filled[number]:
                    last = lax.slice_in_dim(frames, -count, None, axis=dim)
                    kept[number] = lax.dynamic_update_slice_in_dim(
                        kept[number], last, history - count, dim
                    )
                    filled[number] = count
    return State(seen=seen, ends=state["ends"], spoiled=state["spoiled"], kept=kept)


def _pairs(saved: Any, machine: Machine) -> Iterator[tuple[list[Window], Entry]]:
    """Each call of a layer that looks back, as its windows over time, and its entry."""
    calls = collections.defaultdict(list)
    for step in sorted(machine.timeline.steps, key=lambda step: step.node.order):
        is_ours = step.node.name.startswith("jaxpad_") or "CausalPad" in step.node.scope
        if isinstance(step, Window) and is_ours and step.link.reads(0, 0)[0] < 0:
            calls[id(step.node.sources[-2])].append(step)

    queues = {path: list(entries) for path, entries in _entries(saved, ())}
    for windows in calls.values():
        names = re.findall(r"[^/().]+", windows[0].node.scope)
        paths = [path for path in queues if _is_subsequence(path, names)]
        path = max(paths, key=len, default=None)
        if path is None:
            raise ArgumentValueError(_MISMATCH)
        yield windows, _next_entry(queues[path], windows[0])


def _entries(saved: Any, path: Path) -> Iterator[tuple[Path, Sequence[Entry]]]:
    if isinstance(saved, Mapping) and all(str(key).isdigit() for key in saved):
        saved = [saved[key] for key in sorted(saved, key=int)]  # As Flax serializes a tuple.
    if isinstance(saved, Mapping):
        for name, inner in saved.items():
            yield from _entries(inner, path if name == "past" else (*path, name))
    elif isinstance(saved, Sequence) and all(map(_is_an_entry, saved)):
        yield path, saved
    else:
        raise ArgumentValueError(
            f"state holds {'/'.join(path) or type(saved).__name__}, which is no layer's past; a "
            "model cannot keep variables of its own in a stream, so write it for whole signals"
        )


def _is_an_entry(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "frames" in saved


def _next_entry(queue: list[Entry], window: Window) -> Entry:
    shape, dim = window.node.inputs[0].shape, window.source.dim
    while queue:
        frames = queue[0]["frames"]
        if np.ndim(frames) > len(shape):  # Under `nn.scan`, each array has a row for each layer.
            queue[:] = [
                jax.tree.map(lambda a, i=i: a[i], e) for i in range(len(frames)) for e in queue
            ]
        elif np.ndim(frames) < len(shape) or np.shape(frames)[:dim] != shape[:dim]:
            break
        elif (entry := queue.pop(0))["frames"].shape[dim]:
            return entry
    raise ArgumentValueError(_MISMATCH)


def _is_subsequence(path: Path, names: Sequence[str]) -> bool:
    remaining = iter(names)
    return all(name in remaining for name in path)


def _replayed(step: Step, call: Any, entry: Entry, dim: int) -> jax.Array:
    """What the layer makes of its saved inputs for its window. A minimum negates them, say."""
    node: Node = step.node
    if not step.axes:
        return jnp.asarray(value_of(node))
    count = entry["frames"].shape[dim]
    if step.is_live and not any(source is call for source in node.sources):
        return jnp.asarray(entry["valid" if node.dtype == bool and "valid" in entry else "frames"])
    operands = [
        _replayed(operand, call, entry, dim) for operand in step.operands[: len(node.inputs)]
    ]
    return resized(node, operands, step.shape((range(count),)))
