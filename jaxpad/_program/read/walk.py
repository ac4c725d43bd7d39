"""Flattens a jaxpr into nodes, through its calls and its loops over layers."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read import calls
from jaxpad._program.read.calls import Loop
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Node, Params, Program, Sources

MOST_LAYERS = 1024  # That a loop may have, to be unrolled.


def argument(aval: jax.core.ShapedArray | Node) -> Node:
    return Node("input", aval.shape, aval.dtype)


def constant(value: object) -> Node:
    aval, is_known = jax.typeof(value), not isinstance(value, jax.core.Tracer)
    is_reference = hasattr(aval, "inner_aval")
    return Node(
        "constant", aval.shape, aval.dtype, value=value, is_known=is_known and not is_reference
    )


class Walk:
    """A subclass may look at each node as it is made, and chooses which loops are unrolled.

    A result of a call with a custom derivative is a node "custom". Its inputs are the body's
    results and then the call's operands, so that the derivative can be bound again.
    """

    def __init__(self) -> None:
        self._contents: dict[Node, Node] = {}  # Of each reference that the program has made.

    def add(self, node: Node) -> Node:
        node.is_known = all(operand.is_known for operand in node.inputs)
        if 0 in node.shape:
            return Node("empty", node.shape, node.dtype, is_known=True, stands_for=node)
        return node

    def steps_to_unroll(self, equation: JaxprEqn, loop: Loop, inputs: Sequence[Node]) -> int:
        """0 leaves the loop as one node."""
        return 0

    def equations(self, equations: Sequence[JaxprEqn]) -> Sequence[JaxprEqn]:
        """Those to walk, in the place of a jaxpr's own."""
        return equations

    def results(self, program: ClosedJaxpr, arguments: Sequence[Node]) -> list[Node]:
        nodes = self.call(program, arguments, ())
        return [self.add(Node("result", n.shape, n.dtype, [n], sources=n.sources)) for n in nodes]

    def program(self, program: ClosedJaxpr, sources: Sources = ()) -> Program:
        arguments = list(map(argument, calls.types_of(calls.jaxpr_of(program).invars)))
        return Program(arguments, self.call(program, arguments, sources))

    def call(self, program: ClosedJaxpr, arguments: Sequence[Node], sources: Sources) -> list[Node]:
        jaxpr, constants = calls.jaxpr_of(program), getattr(program, "consts", ())
        nodes = dict(zip(jaxpr.invars, arguments))
        nodes.update(zip(jaxpr.constvars, map(constant, constants)))

        def read(atom: Var | Literal) -> Node:
            return constant(atom.val) if isinstance(atom, Literal) else nodes[atom]

        for equation in self.equations(jaxpr.eqns):
            inputs = list(map(read, equation.invars))
            here = (*sources, equation.source_info.replace())
            nodes.update(zip(equation.outvars, self.equation(equation, inputs, here)))
        return list(map(read, jaxpr.outvars))

    def called(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        results = self.call(body, inputs, here)
        if calls.custom_derivative(equation):
            return self.nodes("custom", equation, results + inputs, {}, here)
        return results

    def equation(self, equation: JaxprEqn, inputs: list[Node], here: Sources) -> list[Node]:
        name, params = calls.name_of(equation), equation.params
        if (body := calls.inner_program(equation)) is not None:
            return self.called(equation, body, inputs, here)
        if loop := calls.loop_of(equation):
            return self._loop(equation, loop, inputs, here)
        if name in ("optimization_barrier", "pvary", "reshard"):
            return inputs
        if name == "new_ref":
            reference = Node("reference", inputs[0].shape, inputs[0].dtype, sources=here)
            reference.fault = Fault("indexes a mutable array", reference)
            self._contents[reference] = inputs[0]
            return [reference]
        if name in ("get", "swap", "freeze") and inputs[0] in self._contents:
            held = self._contents[inputs[0]]
            has_indices = len(inputs) > (2 if name == "swap" else 1)
            if calls.types_of(equation.outvars)[0].shape == held.shape and not has_indices:
                self._contents[inputs[0]] = inputs[1] if name == "swap" else held
                return [held]
        if name in ("get", "swap", "addupdate") and (name != "get" or inputs[0] in self._contents):
            place = Node(name, (), inputs[0].dtype, sources=here)
            raise Fault("changes a mutable array from outside f, or indexes one", place)
        has_known_starts = name == "dynamic_slice" and all(start.is_known for start in inputs[1:])
        if has_known_starts and not is_symbolic(*inputs[0].shape, *params["slice_sizes"]):
            return self.nodes("slice", equation, inputs[:1], _as_a_slice(inputs, params), here)
        return self.nodes(name, equation, inputs, params, here)

    def nodes(
        self, name: str, equation: JaxprEqn, inputs: list[Node], params: Params, here: Sources
    ) -> list[Node]:
        nodes = []
        for index, aval in enumerate(calls.types_of(equation.outvars)):
            # A token, which orders effects, has neither a shape nor a dtype.
            shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(bool))
            nodes.append(self.add(Node(name, shape, dtype, inputs, params, equation, index, here)))
        return nodes

    def _loop(
        self, equation: JaxprEqn, loop: Loop, inputs: list[Node], here: Sources
    ) -> list[Node]:
        references = loop.of_role("carried", inputs) if loop.by_reference else []
        inputs = [self._contents.get(node, node) for node in inputs]
        carry, stacks = loop.of_role("carried", inputs), loop.of_role("stacked", inputs)
        types = calls.types_of(equation.outvars)[len(carry) - len(references) :]
        if steps := self.steps_to_unroll(equation, loop, inputs):
            rows = []
            for step in range(steps)[:: -1 if loop.reverse else 1]:
                parts = [
                    Node("unstack", a.shape[1:], a.dtype, [a], {"axis": 0}, None, step, here)
                    for a in stacks
                ]
                carry, row = self.iteration(loop, inputs, carry, list(map(self.add, parts)), here)
                rows.append(row)
            columns = zip(*rows[:: -1 if loop.reverse else 1])
            stacked = [
                Node("stack", t.shape, t.dtype, list(c), {"axis": 0}, sources=here)
                for t, c in zip(types, columns)
            ]
            results = carry + list(map(self.add, stacked))
        else:
            params = {"loop": loop}
            likes: list[Node | jax.core.ShapedArray] = [*carry, *types]
            results = [
                self.add(Node("scan", t.shape, t.dtype, inputs, params, equation, index, here))
                for index, t in enumerate(likes)
            ]
        self._contents.update(zip(references, results))
        return results[len(references) :]

    def body(self, loop: Loop, inputs: Sequence[Node], here: Sources) -> Program:
        """It takes a row of each stack, and gives the next carry and a row of each result."""
        arguments = [
            Node("input", node.shape[1:] if role == "stacked" else node.shape, node.dtype)
            for node, role in zip(inputs, loop.roles)
        ]
        carry, rows = (loop.of_role(role, arguments) for role in ("carried", "stacked"))
        following, outputs = self.iteration(loop, arguments, carry, rows, here)
        return Program(arguments, following + outputs)

    def iteration(
        self, loop: Loop, inputs: list[Node], carry: list[Node], rows: list[Node], here: Sources
    ) -> tuple[list[Node], list[Node]]:
        """The next carry, and a row of each result."""
        if not loop.by_reference:
            results = self.call(loop.body, loop.arranged(inputs, carry, rows), here)
            return results[: len(carry)], results[len(carry) :]
        references = [Node("reference", node.shape, node.dtype) for node in carry]
        self._contents.update(zip(references, carry))
        results = self.call(loop.body, loop.arranged(inputs, references, rows), here)
        return [self._contents[reference] for reference in references], results


def _as_a_slice(inputs: Sequence[Node], params: Params) -> Params:
    sizes, room = params["slice_sizes"], np.subtract(inputs[0].shape, params["slice_sizes"])
    starts = np.clip([int(value_of(start)) for start in inputs[1:]], 0, room)
    limits = starts + sizes
    return {
        "start_indices": tuple(starts.tolist()),
        "limit_indices": tuple(limits.tolist()),
        "strides": None,
    }
