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
from jaxpad._program.read.graph import Fault, Node, Program, Shape, Sources, Track, ancestors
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

        return now.apply(attach, self.node, operands) if now.is_differentiated else operands[0]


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
                if part[0] == "results" and _computes_the_same(ours, read(custom.body, "results")):
                    return [y]
                raise Fault(f"has a custom derivative that {fault.reason}", call) from None

    parts = replace(custom, body=None, outputs=(0,), rule=lambda *part: part)  # type: ignore[arg-type]
    return with_derivative(parts, run, given, y)[0]  # type: ignore[arg-type]


def _computes_the_same(*programs: Program) -> bool:
    ours, theirs = ([n for n in ancestors(p.results) if n.name != "custom"] for p in programs)
    return len(ours) == len(theirs) and all(map(are_alike, ours, theirs))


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
