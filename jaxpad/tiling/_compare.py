"""Checks that a function does the same at two lengths of an axis. Python could do anything."""

from collections.abc import Iterator

from jaxpad._program.graph import Fault, Node
from jaxpad._program.twins import DIFFERS, ENDS, FIXED, LENGTHS, does_the_same
from jaxpad.tiling._reach import Analysis, scale_of

_WRAPS = "wraps around, so that each end needs the other"


def compare(one: Analysis, other: Analysis, *, with_ends: bool = True) -> None:
    """Raises the earliest difference. Without `with_ends`, the far ends may differ."""
    if len(one.results) != len(other.results):
        raise Fault(DIFFERS, one.results[0])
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
        is_alike = (a.name, a.index, len(a.inputs)) == (b.name, b.index, len(b.inputs))
        if not is_alike or (a in one.grids) != (b in other.grids):
            yield Fault(DIFFERS, a if a.sources else user)
            continue
        ends = {border for side, border in a.borders if side and not with_ends}
        waiting += [(x, y, a) for x, y in zip(a.inputs, b.inputs) if x not in ends]
        if a in one.grids:
            reason = _grids_differ(a, b, other.length - one.length, with_ends)
        elif a in one.strips:
            reason = _strips_differ(a, b, one.strips[a])
        else:
            is_same = a.shape == b.shape and does_the_same(a, b)
            reason = None if is_same else DIFFERS
        if reason:
            yield Fault(reason, a if a.sources else user)


def _grids_differ(a: Node, b: Node, growth: int, with_ends: bool) -> str | None:
    if a.track != b.track or (with_ends and b.length - a.length != growth * scale_of(a)):
        return FIXED
    starts = [[link.reads(0, 0) for _, link in node.links] for node in (a, b)]
    is_same = starts[0] == starts[1] and does_the_same(a, b, LENGTHS if with_ends else ENDS)
    return None if is_same and _across(a, a.shape) == _across(b, b.shape) else DIFFERS


def _strips_differ(a: Node, b: Node, end: int) -> str | None:
    """A border keeps its distance from its own end."""
    if a.shape != b.shape or not b.links:
        return FIXED
    distances = {node.links[0][1].reads(0, 0)[0] - end * node.inputs[0].length for node in (a, b)}
    corners = {_across(node, node.params.get("start_indices", ())) for node in (a, b)}
    return _WRAPS if len(distances) > 1 else DIFFERS if len(corners) > 1 else None


def _across(node: Node, entries: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for dim, n in enumerate(entries) if node.track and dim != node.track.dim)
