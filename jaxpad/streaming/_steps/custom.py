"""Keeps the custom derivative of a call, whose own program only fits the length of its trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._program.derivatives import (
    Arrays,
    Custom,
    custom_of,
    differentiated_as,
    with_derivative,
)
from jaxpad._program.errors import explained
from jaxpad._program.lengths.twins import DIFFERS, LENGTHS, are_alike, grown_dims, pair_up
from jaxpad._program.read.graph import Fault, Node, Program, Shape, Sources, Track
from jaxpad._program.read.walk import argument
from jaxpad._program.rule import link_of, rule_of, slides
from jaxpad._program.spelling import Speller
from jaxpad.streaming._moment import Frames, Moment
from jaxpad.streaming._steps.base import Spans, Step, Want

Resize = Callable[[Node, Node], Shape]  # The shape that a node has now, given its twin.
_explained = partial(
    explained, "the stream cannot be differentiated", "differentiate the whole call"
)


class CustomsOpened(Speller):
    """A result of such a call is a node "custom", of the body's results and the call's operands."""

    def custom_call(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        params = {"custom": custom_of(equation, body, lambda jaxpr: jaxpr)}
        return self.nodes("custom", equation, self.call(body, inputs, here) + inputs, params, here)


class WithDerivative(Step):
    """The first operand is the call's result. The others are its own, if they line up with that."""

    def __init__(self, node: Node, twin: Node, result: Step, operands: Sequence[Step]) -> None:
        rates = [axis.rate for axis in result.axes]
        lengths = [axis.length(node) for axis in result.axes]
        self.lines_up = all(
            [(axis.rate, axis.length(operand.node)) for axis in operand.axes]
            in ([], list(zip(rates, lengths)))
            for operand in operands
        )
        super().__init__(node, result.axes, [result, *operands] if self.lines_up else [result])
        self.twin, self.places = twin, [range(len(step.axes)) for step in self.operands]

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(operand, spans if operand.axes else ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Frames]) -> Frames:
        def resize(node: Node, twin: Node) -> Shape:
            shape, dims = list(node.shape), [axis.dim for axis in self.axes]
            for dim in grown_dims(node, twin):
                place = dims.index(dim) if dim in dims and len(shape) == len(self.node.shape) else 0
                shape[dim] = shape[dim] * len(spans[place]) // self.axes[place].length(self.node)
            return tuple(shape)

        def refuse(_: jax.Array) -> jax.Array:
            with _explained():
                raise Fault("has a custom derivative that changes the number of frames", self.node)

        def attach(y: jax.Array, *given: jax.Array) -> jax.Array:
            if not self.lines_up:
                return differentiated_as(refuse, lambda y: y, y)
            return _with_its_rule(self.node, self.twin, resize, y, given)

        if not now.is_differentiated:
            return operands[0]
        # A custom VJP need not give zero for a cotangent of zero, as the filler has.
        given = (now.harmless(s, spans, x, 1) for s, x in zip(self.operands[1:], operands[1:]))
        return now.apply(attach, self.node, [operands[0], *given])


def _with_its_rule(
    call: Node, twin: Node, resize: Resize, y: jax.Array, given: Arrays
) -> jax.Array:
    """`y`, with the derivative that the call defines, if that keeps to each frame."""
    custom: Custom[ClosedJaxpr] = call.params["custom"]
    if call.index not in custom.outputs:
        return y

    def read(jaxpr: ClosedJaxpr, part: str) -> Program:
        arguments, results = CustomsOpened().program(jaxpr)
        index = call.index if part == "results" else custom.outputs.index(call.index)
        return Program(
            arguments, [results[index]] if custom.is_forward or part == "results" else results
        )

    def run(part: tuple[str, tuple[int, ...]] | None, arrays: Arrays, y: jax.Array) -> Arrays:
        if part is None:
            return [y]
        with _explained():
            if len(custom.outputs) > 1 and not custom.is_forward:
                raise Fault("is a custom VJP with several results", call)
            ours, theirs = (read(n.params["custom"].rule(*part), part[0]) for n in (call, twin))
            try:
                return _framewise(ours, theirs, resize, arrays)
            except Fault as fault:
                if part[0] == "results" and _gives_its_bodys_results(call, part[1]):
                    return [y]
                raise Fault(f"has a custom derivative that {fault.reason}", call) from None

    parts = replace(custom, body=None, outputs=(0,), rule=lambda *part: part)  # type: ignore[arg-type]
    return with_derivative(parts, run, given, y)[0]  # type: ignore[arg-type]


def _gives_its_bodys_results(call: Node, varying: tuple[int, ...]) -> bool:
    custom: Custom[ClosedJaxpr] = call.params["custom"]
    operands = call.inputs[len(custom.body.out_avals) :]
    # The body takes what it closes over as operands, and the rule has a copy of its own.
    arguments = [node if node.name == "constant" else argument(node) for node in operands]
    ours, theirs = (
        Speller().call(jaxpr, arguments, ())[call.index]
        for jaxpr in (custom.body, custom.rule("results", varying))
    )
    pairs = pair_up([ours], [theirs]).items()
    return all(a is b or (a.name != "input" and are_alike(a, b)) for a, b in pairs)


def _framewise(program: Program, longer: Program, resize: Resize, arrays: Arrays) -> Arrays:
    """A program that has been traced at both lengths, at that of the `arrays`."""
    twins = pair_up(program.results, longer.results)

    def for_piece(node: Node, operands: list[jax.Array]) -> jax.Array:
        _check_framewise(node, twins)
        if node.name != "custom":
            return rule_of(node).for_piece(node, operands, resize(node, twins[node]))
        given = operands[len(node.params["custom"].body.out_avals) :]
        return _with_its_rule(node, twins[node], resize, operands[node.index], given)

    return program.run(arrays, for_piece)


def _check_framewise(node: Node, twins: dict[Node, Node]) -> None:
    has_twins = all(each in twins for each in (node, *node.inputs))
    if not has_twins or not are_alike(node, twins[node], LENGTHS):
        raise Fault(DIFFERS)
    if node.name == "iota" and node.params["dimension"] in grown_dims(node, twins[node]):
        raise Fault("counts positions")
    for place, operand in enumerate(node.inputs if node.name != "custom" else ()):
        for dim in grown_dims(operand, twins[operand]):
            if slides(link_of(node, place, Track(dim)), node, place, dim):
                raise Fault("looks at other frames")
