"""Checks that a function does the same at two lengths of an axis. Python could do anything."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxpad.tiling._graph import Fault, Node
from jaxpad.tiling._reach import Analysis, scale_of

_SHAPES = {
    "shape",
    "new_sizes",
    "limit_indices",
    "slice_sizes",
    "sizes",
    "sharding",
    "out_sharding",
}
_OTHER = "does something else at another length of the axis"
_FIXED = "keeps a size that does not follow the input's, as a resize to a fixed size does"
_WRAPS = "wraps around, so that each end needs the other"


def compare(one: Analysis, other: Analysis, *, with_ends: bool = True) -> None:
    """Raises the earliest difference. Without `with_ends`, the far ends may differ."""
    if len(one.results) != len(other.results):
        raise Fault(_OTHER, one.results[0])
    faults = list(_differences(one, other, with_ends))
    if faults:
        raise min(faults, key=lambda fault: fault.node.order if fault.node else 0)


def _differences(one: Analysis, other: Analysis, with_ends: bool) -> Iterator[Fault]:
    waiting = [(a, b, a) for a, b in zip(one.results, other.results)]
    seen = set()
    while waiting:
        a, b, user = waiting.pop()
        if (a, b) in seen or a.name == b.name == "empty":
            continue
        seen.add((a, b))
        if (a.name, a.index, len(a.inputs), a in one.grids) != (
            b.name,
            b.index,
            len(b.inputs),
            b in other.grids,
        ):
            yield Fault(_OTHER, a if a.sources else user)
            continue
        ends = {border for side, border in a.borders if side and not with_ends}
        waiting += [(x, y, a) for x, y in zip(a.inputs, b.inputs) if x not in ends]
        if a in one.grids:
            reason = _grids_differ(a, b, other.length - one.length, with_ends)
        elif a in one.strips:
            reason = _strips_differ(a, b, one.strips[a])
        else:
            is_same = (
                a.shape == b.shape and _describe(a) == _describe(b) and _equal(a.value, b.value)
            )
            reason = None if is_same else _OTHER
        if reason:
            yield Fault(reason, a if a.sources else user)


def _grids_differ(a: Node, b: Node, growth: int, with_ends: bool) -> str | None:
    if a.track != b.track or (with_ends and b.length - a.length != growth * scale_of(a)):
        return _FIXED
    starts = [[link.reads(0, 0) for _, link in node.links] for node in (a, b)]
    left_out = (
        _SHAPES if with_ends else _SHAPES | {"padding", "padding_config", "after", "overhang"}
    )
    is_same = starts[0] == starts[1] and _describe(a, left_out) == _describe(b, left_out)
    return None if is_same and _across(a, a.shape) == _across(b, b.shape) else _OTHER


def _strips_differ(a: Node, b: Node, end: int) -> str | None:
    """A border keeps its distance from its own end."""
    if a.shape != b.shape or not b.links:
        return _FIXED
    distances = {node.links[0][1].reads(0, 0)[0] - end * node.inputs[0].length for node in (a, b)}
    corners = {_across(node, node.params.get("start_indices", ())) for node in (a, b)}
    return _WRAPS if len(distances) > 1 else _OTHER if len(corners) > 1 else None


def _across(node: Node, entries: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for dim, n in enumerate(entries) if node.track and dim != node.track.dim)


def _describe(node: Node, left_out: set[str] | None = None) -> str:
    text = repr({k: v for k, v in node.params.items() if k not in (left_out or ())})
    fields = "|".join(["length", "count", *left_out]) if left_out else "$^"  # Those of our plans.
    return re.sub(rf"0x[0-9a-f]+|\b({fields})=-?\d+", "", text)


def _equal(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    if jax.dtypes.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
