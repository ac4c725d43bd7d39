"""Lines up traces of one function, made at different lengths. Python could do anything."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxpad._plan.border import Border
from jaxpad._program.lengths.length import fields_of, is_a_plan
from jaxpad._program.read.calls import PLACEMENTS, Loop
from jaxpad._program.read.graph import Node, Program, ancestors, crops_the_end
from jaxpad._program.read.structure import Contents, Structure
from jaxpad._program.rule import rule_of

# The parameters, and the fields of jaxpad's plans, that follow from an axis's length,
LENGTHS = frozenset({"shape", "new_sizes", "limit_indices", "slice_sizes", "length", "count"})
# and those that say what happens at its far end. lax keeps the near end in the same parameter.
ENDS = LENGTHS | {"padding", "padding_config", "after", "overhang"}
_IGNORED = {*PLACEMENTS, "custom"}
DIFFERS = "does something else at another length of the axis"
FIXED = (
    "changes its ratio of outputs to inputs with the length of the axis, as a resize to a fixed "
    "size or with aligned corners does"
)


def in_step(nodes: Sequence[Node]) -> list[Node]:
    """A trace leaves out a crop or a pad that does nothing. Those that lack one are given one."""
    if any(node.name != "empty" for node in nodes):  # A remainder is empty at some lengths.
        nodes = [node.stands_for or node for node in nodes]
    if len(set(map(_kind, nodes))) == 1:
        return list(nodes)
    ways = []
    for name in dict.fromkeys(node.name for node in nodes):
        like = max((n for n in nodes if n.name == name), key=_kind)  # Later axes are padded later.
        filled = [n if _kind(n) == _kind(like) else rule_of(like).idle(like, n) for n in nodes]
        if all(filled):
            ways.append([node for node in filled if node])
    return min(ways, key=lambda way: len({n.inputs[0].name for n in way}), default=list(nodes))


def _kind(node: Node) -> tuple[str, tuple[int, ...]]:
    """A pad has a node for each axis that it changes."""
    plans = node.params.get("stencils", ())
    return node.name, tuple(plan.axis for plan in plans if isinstance(plan, Border))


def pair_up(results: Sequence[Node], others: Sequence[Node]) -> dict[Node, Node]:
    """Each node's twin, as far back from the results as the two programs have the same form."""
    twins: dict[Node, Node] = {}
    waiting = list(zip(results, others))
    while waiting:
        node, twin = waiting.pop()
        # A crop of the far end needs no node of its own, as the twins of its readers show it.
        while not crops_the_end(node) and crops_the_end(twin) and twin.shape != node.shape:
            twin = twin.inputs[0]
        if node.name != twin.name or crops_the_end(node) != crops_the_end(twin):
            twin = rule_of(node).idle(node, twin) or twin
        if node not in twins:
            twins[node] = twin
            if has_same_form(node, twin):
                waiting += zip(node.inputs, twin.inputs)
        elif twins[node].inputs != twin.inputs:  # One value here is two values there.
            twins[node] = Node("several", node.shape, node.dtype)
    return twins


def grown_dims(node: Node, twin: Node) -> list[int]:
    return [dim for dim, (ours, theirs) in enumerate(zip(node.shape, twin.shape)) if ours != theirs]


def has_same_form(node: Node, twin: Node) -> bool:
    def form(n: Node) -> tuple[object, ...]:
        return n.name, n.index, len(n.inputs), len(n.shape), n.dtype

    return form(node) == form(twin)


def are_alike(ours: object, theirs: object, left_out: Collection[str] = ()) -> bool:
    """For two nodes, or two parameters. The parameters that are `left_out` may differ."""
    if isinstance(ours, Node) and isinstance(theirs, Node):
        is_the_same = ours.value is theirs.value or Contents(ours.value) == Contents(theirs.value)
        if not (has_same_form(ours, theirs) and is_the_same):
            return False
        ours, theirs = ours.params, theirs.params
    return _outline(ours, left_out) == _outline(theirs, left_out)


def _outline(value: object, left_out: Collection[str]) -> object:
    """Something that can be compared. Programs and functions are made anew in each trace."""
    if hasattr(value, "eqns"):
        return Structure.of(value)  # type: ignore[arg-type]
    if isinstance(value, Program):
        nodes = ancestors(value.results)
        return [(n.name, _outline(n.params, LENGTHS), n.is_known and n.value) for n in nodes]
    if isinstance(value, Loop) or is_a_plan(value):
        value = fields_of(value)
    if isinstance(value, Mapping):
        names = (name for name in value if name not in left_out and name not in _IGNORED)
        return {name: _outline(value[name], left_out) for name in names}
    if isinstance(value, tuple | list):
        return [_outline(entry, left_out) for entry in value]
    if isinstance(value, np.ndarray | float):  # A gather fills with NaN.
        return Contents(value)
    return "a function" if callable(value) else value
