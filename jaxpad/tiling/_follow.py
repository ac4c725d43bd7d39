"""Flattens a jaxpr into nodes, and follows one axis of its input forwards through the rules."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxpad.tiling._graph import Fault, Link, Node, Track
from jaxpad.tiling._rules import RULES

_CALLS = (
    "jit",
    "closed_call",
    "core_call",
    "checkpoint",
    "remat",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
)
_MOST_LAYERS = 1024  # That a `scan` may have.
_POSITION = "differs from position to position whatever the input is, as a position code does"


@dataclass(frozen=True)
class Follower:
    checks_constants: bool = True

    def follow(self, program: Any, dim: int) -> tuple[Node, list[Node]]:
        """The nodes of the first argument, which has the axis at `dim`, and of the results."""
        source = Node("input", program.in_avals[0].shape, track=Track(dim))
        return source, self._call(program, [source], ())

    def _call(
        self, program: Any, arguments: Sequence[Node], sources: tuple[Any, ...]
    ) -> list[Node]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        nodes = dict(zip(jaxpr.invars, arguments)) | dict(
            zip(jaxpr.constvars, map(_constant, constants))
        )

        def read(atom: Any) -> Node:
            return _constant(atom.val) if isinstance(atom, Literal) else nodes[atom]

        for equation in jaxpr.eqns:
            name, params, inputs = (
                equation.primitive.name,
                equation.params,
                list(map(read, equation.invars)),
            )
            here, shapes = (
                (*sources, equation.source_info),
                [getattr(v.aval, "shape", ()) for v in equation.outvars],
            )
            if name in _CALLS:
                results = self._call(params.get("jaxpr") or params["call_jaxpr"], inputs, here)
            elif name == "scan" and any(a.track or a.fault for a in inputs):
                results = self._scan(params, inputs, shapes, here)
            elif name == "optimization_barrier":
                results = inputs
            else:
                results = [
                    self._add(Node(name, s, inputs, params, i, here)) for i, s in enumerate(shapes)
                ]
            nodes.update(zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _scan(
        self, params: Any, inputs: list[Node], shapes: Sequence[Any], here: Any
    ) -> list[Node]:
        """Unrolls a loop over layers. Without a carry, one step stands for all."""
        fixed, carried = _scan_counts(params)
        constants, carry, stacked = (
            inputs[:fixed],
            inputs[fixed : fixed + carried],
            inputs[fixed + carried :],
        )
        rows = [self._add(Node("unstack", a.shape[1:], [a], {"axis": 0}, 0, here)) for a in stacked]
        steps, fault = (
            params["length"] if carried else 1,
            next((a.fault for a in rows if a.fault), None),
        )
        if fault or not 0 < steps <= _MOST_LAYERS:
            loop = Node("scan", (), sources=here)
            fault = fault or Fault(f"is a loop that does not have 1 to {_MOST_LAYERS} steps", loop)
            return [Node("scan", shape, inputs, sources=here, fault=fault) for shape in shapes]
        outputs = []
        for _ in range(steps):
            results = self._call(params["jaxpr"], constants + carry + rows, here)
            carry = results[:carried]
            outputs.append(results[carried:])
        columns = zip(shapes[carried:], zip(*outputs))
        return carry + [
            self._add(Node("stack", s, list(c), {"axis": 0}, 0, here)) for s, c in columns
        ]

    def _add(self, node: Node) -> Node:
        if 0 in node.shape:
            return Node("empty", node.shape)
        try:
            self._link(node)
        except Fault as fault:
            node.track, node.fault, fault.node = None, fault, fault.node or node
        return node

    def _link(self, node: Node) -> None:
        operands = _main_operands(node)
        for _, operand in operands:
            if operand.fault:
                raise Fault(operand.fault.reason, operand.fault.node)
        for i, operand in operands:
            if operand.track:
                link = _rule(node, i, operand.track)
                track = Track(link.dim, operand.track.scale * link.ratio, link.outer)
                if node.track not in (None, track):
                    raise Fault("pairs each position with every other, as attention does")
                if _is_broadcast(node, operand, operand.track.dim, link):
                    raise Fault("spreads one position over the whole axis")
                node.track = track
                node.links.append((operand, link))
        if node.track and self.checks_constants:
            for i, operand in operands:
                if not any(operand is linked for linked, _ in node.links):
                    _adopt(node, i)


def _main_operands(node: Node) -> list[tuple[int, Node]]:
    """All, unless the node joins them along the axis. Then all but the longest are its borders."""
    operands = list(enumerate(node.inputs))
    live = [(i, a) for i, a in operands if a.track or a.fault]
    if node.name != "concatenate" or not live:
        return operands
    dim = node.params["dimension"]
    place, main = max(live, key=lambda pair: (pair[1].shape[dim], -pair[1].order))
    if not main.track or main.track.dim != dim:
        return operands
    node.borders = [(int(i > place), a) for i, a in operands if i != place]
    return [(place, main)]


def _rule(node: Node, operand: int, track: Track) -> Link:
    if node.name not in RULES:
        raise Fault("is a primitive that tiling has no rule for")
    return RULES[node.name](node, operand, track)


def _is_broadcast(node: Node, operand: Node, dim: int, link: Link) -> bool:
    stretches = node.name == "broadcast_in_dim" or RULES[node.name] is RULES["add"]
    return stretches and operand.shape[dim] == 1 < node.shape[link.dim]


def _adopt(node: Node, index: int) -> None:
    """Follows the axis backwards into an operand that the input has no part in.

    It must come from something uniform, as the counts of a mean come from a pool over ones.
    """
    operand, track = node.inputs[index], node.track
    assert track
    for dim in range(len(operand.shape) if operand.name != "empty" else 0):
        outer, link = 1 if node.name == "reshape" else track.outer, None
        with contextlib.suppress(Fault):
            link = _rule(node, index, Track(dim, outer=outer))
        if (
            not link
            or (link.dim, link.outer) != (track.dim, track.outer)
            or operand.shape[dim] == 1
        ):
            continue
        wanted = Track(dim, track.scale / link.ratio, outer)
        if operand.track is None:
            operand.track = wanted
            try:
                _check_uniform(operand, node)
            except Fault:
                operand.track, operand.links = None, []
                raise
        if operand.track != wanted:
            raise Fault(_POSITION, node)
        node.links.append((operand, link))


def _check_uniform(node: Node, user: Node) -> None:
    assert node.track
    for index in range(len(node.inputs)):
        _adopt(node, index)
    is_level = node.name == "broadcast_in_dim" or (
        node.name == "iota" and node.params["dimension"] != node.track.dim
    )
    if not (node.links or is_level):
        raise Fault(_POSITION, node if node.sources else user)


def _constant(value: Any) -> Node:
    return Node("constant", np.shape(value), value=value)


def _scan_counts(params: Any) -> tuple[int, int]:
    """How many operands are fixed, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()  # Later releases of JAX.
    return len(fixed), len(carried)
