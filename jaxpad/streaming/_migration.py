"""Migrates the states that earlier releases saved.

In format 1, each of jaxpad's causal layers kept its own last inputs. Such a state has an entry for
each call of a layer: its `frames`, how many it has `seen`, and with a mask which are `valid`. A
linen model's are filed under each layer's path, and then "past". Those of an NNX model are in the
order of the calls.

Format 2 numbered its arrays and its ends in the order of `in_order`, and had no fingerprint. Its
running totals were as narrow as their frames. It was the state of the program as given.
`accelerate` can change a program's delays, and frames that have been given out cannot be taken
back. Nor did it hold any back, give out blocks of attention early, or cut tiles as today. So such
a state keeps its layout, which its fingerprint marks.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Node
from jaxpad._program.read.structure import Structure
from jaxpad._program.rule import rule_of
from jaxpad.streaming._arguments import has_types
from jaxpad.streaming._machine import Machine
from jaxpad.streaming._reading import read
from jaxpad.streaming._state import FORMAT, State
from jaxpad.streaming._steps.base import Step
from jaxpad.streaming._steps.windows import Windowing

Entry = Mapping[str, Any]
Path = tuple[str, ...]
_AS_GIVEN = "_accelerated"


def is_format_1(state: object) -> bool:
    return not (isinstance(state, Mapping) and "kept" in state and "seen" in state)


def _is_format_2(state: object) -> bool:
    return isinstance(state, Mapping) and set(state) == {"seen", "ends", "spoiled", "kept"}


def _mismatch(number: int) -> ArgumentValueError:
    return ArgumentValueError(
        f"state is in format {number}, but does not fit this model and chunk; check that both are "
        "as they were when it was saved, jaxpad.accelerate included"
    )


class Migration:
    """`f` is the function of the machine's probes, with any `accelerate` still in it."""

    def __init__(self, machine: Machine, f: Callable[..., Any]) -> None:
        self._machine, self._f = machine, f

    def from_format_1(self, saved: Any, initial: State) -> State:
        machine, names = self._machine, self._machine.names
        kept, seen, filled = dict(initial["kept"]), initial["seen"], collections.Counter[str]()
        for windows, entry in _pairs(saved, machine):
            for window in windows:
                dim, (source, *_) = window.source.dim, window.operands
                frames = _replayed(source, window.node.sources[-2], entry, dim)
                frames_in_a_period = int(window.source.rate * machine.timeline.period)
                periods = jnp.asarray(entry["seen"]) // frames_in_a_period
                seen = periods.max(tuple(range(seen.ndim, periods.ndim))).reshape(seen.shape)
                # Only mode "edge" streamed. While its first frame matters, that is still kept.
                for strip in window.strips:
                    kept[names[strip]] = lax.slice_in_dim(frames, 0, 1, axis=dim)
                if name := names.get((source, "past")):
                    history = kept[name].shape[dim]
                    if (count := min(frames.shape[dim], history)) > filled[name]:
                        last = lax.slice_in_dim(frames, -count, None, axis=dim)
                        kept[name] = lax.dynamic_update_slice_in_dim(
                            kept[name], last, history - count, dim
                        )
                        filled[name] = count
        return initial | {"seen": seen, "kept": kept}

    def resume(self, state: Any) -> tuple[Machine, Any]:
        """The machine that can go on from a state of format 2 or 3, and that state in format 3."""
        if _is_format_2(state):
            return self._as_given, _from_format_2(state, self._as_given)
        marks = state.get("format", ()) if isinstance(state, Mapping) else ()
        is_as_given = isinstance(marks, Mapping) and any(k.endswith(_AS_GIVEN) for k in marks)
        return self._as_given if is_as_given else self._machine, state

    @functools.cached_property
    def _as_given(self) -> Machine:
        def as_given(*arrays: Any) -> Any:
            with resuming_format_2(True):
                return self._f(*arrays)

        timeline = self._machine.timeline
        probes = replace(timeline.probes, f=as_given, aligns_blocks=False)
        ours, theirs = (each.trace(timeline.length)[0] for each in (timeline.probes, probes))
        is_earlier = any(step.period > 1 for step in timeline.steps)
        is_the_same = Structure.of(ours) == Structure.of(theirs)
        if is_the_same and not (is_earlier or self._machine.limits.held_back):
            return self._machine
        return Machine(read(probes), self._machine.limits, 0, _AS_GIVEN)


def _from_format_2(saved: Entry, machine: Machine) -> State:
    schedule = machine.schedule
    numbers = {machine.names[key]: str(number) for number, key in enumerate(schedule.kept)}
    types: dict[str, Any] = dict(machine.state_types())
    wanted, types["kept"] = types["kept"], {}
    for key, name in machine.names.items():
        is_total = schedule.kept[key].kind == "total"
        dtype = schedule.keepers[key].node.dtype if is_total else wanted[name].dtype
        types["kept"][numbers[name]] = jax.ShapeDtypeStruct(wanted[name].shape, dtype)
    del types["format"]
    if not has_types(saved, types):
        raise _mismatch(2)
    ends = (end for step in machine.timeline.steps for end in step.ends)
    columns = {end: column for column, end in enumerate(ends)}
    return State(
        format={machine.fingerprint: jnp.full_like(saved["seen"], FORMAT)},
        seen=saved["seen"],
        ends=saved["ends"][..., np.array([columns[end] for end in machine.ends])],
        spoiled=saved["spoiled"],
        kept={name: saved["kept"][n].astype(wanted[name].dtype) for name, n in numbers.items()},
    )


def _pairs(saved: Any, machine: Machine) -> Iterator[tuple[list[Windowing], Entry]]:
    """Each call of a layer that looks back, as its windows over time, and its entry."""
    calls = collections.defaultdict(list)
    for step in sorted(machine.timeline.steps, key=lambda step: step.node.order):
        is_ours = step.node.name.startswith("jaxpad_") or "CausalPad" in step.node.scope
        if isinstance(step, Windowing) and is_ours and step.link.reads(0, 0)[0] < 0:
            calls[id(step.node.sources[-2])].append(step)

    queues = {path: list(entries) for path, entries in _entries(saved, ())}
    for windows in calls.values():
        names = re.findall(r"[^/().]+", windows[0].node.scope)
        paths = [path for path in queues if _is_subsequence(path, names)]
        path = max(paths, key=len, default=None)
        if path is None:
            raise _mismatch(1)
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


def _next_entry(queue: list[Entry], window: Windowing) -> Entry:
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
    raise _mismatch(1)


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
    return rule_of(node).for_piece(node, operands, step.shape((range(count),)))
