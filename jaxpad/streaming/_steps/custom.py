"""Keeps the custom derivative of a call, whose own program only fits the length of its trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program import calls
from jaxpad._program.derivatives import derivative_program, inexact_places, varying_places
from jaxpad._program.graph import Fault, Node, Shape, Track, ancestors
from jaxpad._program.rebind import resized
from jaxpad._program.rules import link_of
from jaxpad._program.twins import DIFFERS, LENGTHS, does_the_same, grown_dims, pair_up
from jaxpad._program.walk import Walk, argument
from jaxpad.streaming._moment import Moment, Value
from jaxpad.streaming._steps.base import Spans, Step, Want

Resize = Callable[[Node, Node], Shape]  # The shape that a node has now, given its twin.


class Custom(Step):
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
        self.twin = twin

    def wants(self, spans: Spans) -> list[Want]:
        return [Want(operand, spans if operand.axes else ()) for operand in self.operands]

    def run(self, now: Moment, spans: Spans, operands: list[Value]) -> Value:
        def resize(node: Node, twin: Node) -> Shape:
            shape, dims = list(node.shape), [axis.dim for axis in self.axes]
            for dim in grown_dims(node, twin):
                place = dims.index(dim) if dim in dims and len(shape) == len(self.node.shape) else 0
                shape[dim] = shape[dim] * len(spans[place]) // self.axes[place].length(self.node)
            return tuple(shape)

        def attach(y: jax.Array, *given: jax.Array) -> jax.Array:
            return with_derivative(
                self.node, self.twin, resize if self.lines_up else None, y, given
            )

        return now.apply(attach, self.node, operands)


def with_derivative(
    node: Node, twin: Node, resize: Resize | None, y: Any, operands: Sequence[Any]
) -> Any:
    """`y`, with the derivative that the call `node` defines, if that keeps to each frame."""
    equation = node.equation
    assert equation
    if not jnp.issubdtype(node.dtype, jnp.inexact):
        return y
    outputs = inexact_places(calls.types_of(equation.outvars))
    varying = varying_places(equation)

    def derive(operands: Sequence[Any], changes: Sequence[Any]) -> list[Any]:
        try:
            if resize is None:
                raise Fault("changes the number of frames")
            return _run(node, twin, varying, resize, [*operands, *changes])
        except Fault as fault:
            raise ArgumentValueError(
                f"the stream cannot be differentiated: {node.place} has a custom derivative that "
                f"{fault.reason}; differentiate the whole call"
            ) from None

    if calls.custom_derivative(equation) == "jvp" or resize is None:
        forward = jax.custom_jvp(lambda y, *_: y)

        @forward.defjvp
        def tangent(primals: Any, tangents: Any) -> Any:
            changes = [tangents[1 + i] for i in varying] if resize else []
            return forward(*primals), derive(primals[1:], changes)[outputs.index(node.index)]

        return forward(y, *operands)

    def cotangents(operands: Any, cotangent: Any) -> Any:
        if len(outputs) > 1:
            raise ArgumentValueError(
                f"the stream cannot be differentiated: {node.place} is a custom VJP with several "
                "results; differentiate the whole call"
            )
        given = dict(zip(varying, derive(operands, [cotangent])))
        return None, *(given.get(i) for i in range(len(operands)))

    backward = jax.custom_vjp(lambda y, *_: y)
    backward.defvjp(lambda y, *operands: (y, operands), cotangents)
    return backward(y, *operands)


def _run(
    call: Node, twin: Node, varying: list[int], resize: Resize, arrays: Sequence[Any]
) -> list[Any]:
    """The derivative's program, traced at both lengths and bound again at that of the `arrays`."""
    assert call.equation and twin.equation
    programs = [
        derivative_program(equation, varying) for equation in (call.equation, twin.equation)
    ]
    arguments, others = ([argument(aval) for aval in program.in_avals] for program in programs)
    results = Walk().results(programs[0], arguments)
    twins = pair_up(results, Walk().results(programs[1], others))
    values = dict(zip(arguments, arrays))
    for node in ancestors(results):
        if node not in values:
            _check_framewise(node, twins)
            operands = [values[operand] for operand in node.inputs]
            values[node] = resized(node, operands, resize(node, twins[node]))
            if node.name == "custom" and node.equation:
                given = operands[len(node.equation.outvars) :]
                values[node] = with_derivative(node, twins[node], resize, values[node], given)
    return [values[result] for result in results]


def _check_framewise(node: Node, twins: dict[Node, Node]) -> None:
    has_twins = all(each in twins for each in (node, *node.inputs))
    if not has_twins or not does_the_same(node, twins[node], LENGTHS):
        raise Fault(DIFFERS)
    if node.name == "iota" and node.params["dimension"] in grown_dims(node, twins[node]):
        raise Fault("counts positions")
    for index, operand in enumerate(node.inputs if node.name != "custom" else ()):
        for dim in grown_dims(operand, twins[operand]):
            link = link_of(node, index, Track(dim))
            keeps_length = node.shape[link.dim] == operand.shape[dim]
            if link.window and not (link.keeps_positions and keeps_length):
                raise Fault("looks at other frames")
