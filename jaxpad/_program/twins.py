"""Lines up two traces of one function, made at different lengths. Python could do anything."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpad._program.calls import Loop
from jaxpad._program.elementwise import ElementLoop
from jaxpad._program.graph import Node
from jaxpad._program.structure import Contents, Structure

# The parameters, and the fields of jaxpad's plans, that follow from an axis's length,
LENGTHS = frozenset(
    {"shape", "new_sizes", "limit_indices", "slice_sizes", "sizes", "length", "count"}
)
# and those that say what happens at its far end. lax keeps the near end in the same parameter.
ENDS = LENGTHS | {"padding", "padding_config", "after", "overhang"}
_IGNORED = {"sharding", "out_sharding"}
DIFFERS = "does something else at another length of the axis"
FIXED = (
    "changes its ratio of outputs to inputs with the length of the axis, as a resize to a fixed "
    "size or with aligned corners does"
)


def pair_up(results: Sequence[Node], others: Sequence[Node]) -> dict[Node, Node]:
    """Each node's twin, as far back from the results as the two programs have the same form."""
    twins: dict[Node, Node] = {}
    waiting = list(zip(results, others))
    while waiting:
        node, twin = waiting.pop()
        # JAX leaves out a crop that takes nothing off, so either trace may lack one.
        while not _is_a_crop(node) and _is_a_crop(twin):
            twin = twin.inputs[0]
        if _is_a_crop(node) and not _is_a_crop(twin):
            twin = Node("slice", twin.shape, twin.dtype, [twin], node.params)
        if node not in twins:
            twins[node] = twin
            if has_same_form(node, twin):
                waiting += zip(node.inputs, twin.inputs)
        elif twins[node].inputs != twin.inputs:  # One value here is two values there.
            twins[node] = Node("several", node.shape, node.dtype)
    return twins


def _is_a_crop(node: Node) -> bool:
    """Whether it takes something off the far end, and nothing off the near one."""
    if node.name != "slice" or any(node.params["start_indices"]):
        return False
    return set(node.params["strides"] or [1]) == {1}


def grown_dims(node: Node, twin: Node) -> list[int]:
    return [dim for dim, (ours, theirs) in enumerate(zip(node.shape, twin.shape)) if ours != theirs]


def has_same_form(node: Node, twin: Node) -> bool:
    def form(n: Node) -> tuple[Any, ...]:
        return n.name, n.index, len(n.inputs), len(n.shape), n.dtype

    return form(node) == form(twin)


def does_the_same(node: Node, twin: Node, left_out: Collection[str] = ()) -> bool:
    """Whether the two agree in all but the parameters that are `left_out`."""
    if not has_same_form(node, twin) or not _has_the_same_value(node, twin):
        return False
    return _outline(node.params, left_out) == _outline(twin.params, left_out)


def _outline(value: Any, left_out: Collection[str]) -> Any:
    """Something that can be compared. Programs and functions are made anew in each trace."""
    if hasattr(value, "eqns"):
        return Structure.of(value)
    if isinstance(value, ElementLoop):
        return [(n.name, _outline(n.params, LENGTHS), n.is_known and n.value) for n in value.nodes]
    if isinstance(value, Loop) or type(value).__module__.startswith("jaxpad._plan"):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        names = (name for name in value if name not in left_out and name not in _IGNORED)
        return {name: _outline(value[name], left_out) for name in names}
    if isinstance(value, tuple | list):
        return [_outline(entry, left_out) for entry in value]
    if isinstance(value, np.ndarray):
        return Contents(value)
    return "a function" if callable(value) else value


def _has_the_same_value(node: Node, twin: Node) -> bool:
    return node.value is twin.value or Contents(node.value) == Contents(twin.value)
