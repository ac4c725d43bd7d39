"""The walk that every client starts from. It gives one spelling to what JAX spells in many ways."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from jaxpad._accelerate.calls import resizing
from jaxpad._accelerate.swap import Left
from jaxpad._plan.errors import ArgumentError
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.stencil import result_shape
from jaxpad._program.read import calls, nearest, overlaps
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Node, Sources
from jaxpad._program.read.pads import borders_between, is_a_pad
from jaxpad._program.read.walk import Walk
from jaxpad._program.rules.gathers import with_batch_axes
from jaxpad._program.rules.loops import ElementLoop
from jaxpad._program.rules.matrices import solver_of

_EFFECTS = ("check", "debug_callback", "debug_print", "io_callback")
_COLLECTIVES = (
    "all_gather",
    "all_to_all",
    "axis_index",
    "pmax",
    "pmin",
    "ppermute",
    "psum_invariant",
)


class Speller(Walk):
    """A subclass says what becomes of a call with a custom derivative."""

    def __init__(self) -> None:
        super().__init__()
        self._divisions: dict[int, JaxprEqn] = {}  # Of nearest resizes, by their ids.

    def custom_call(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        return self.call(body, inputs, here)

    def keeps_resize(self, equation: JaxprEqn) -> bool:
        """Otherwise the dense matrices of `jax.image.resize` become jaxpad's own taps."""
        return True

    def opens_branches(self, equation: JaxprEqn, inputs: Sequence[Node]) -> bool:
        """Whether all those of a `cond` are computed, and its index chooses among their results."""
        return False

    def in_place_of(self, node: Node, f: Callable[..., jax.Array], inputs: Sequence[Node]) -> Node:
        """The result of `f`, which counts as made at the node's line."""
        return self._traced(f, inputs, node.sources)[0]

    def _traced(
        self, f: Callable[..., object], inputs: Sequence[Node], here: Sources
    ) -> list[Node]:
        types = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs]
        with source_info_util.user_context(here[-1].traceback):
            return self.call(jax.make_jaxpr(f)(*types), inputs, here)

    def add(self, node: Node) -> Node:
        if found := overlaps.with_pads(node):
            return self.in_place_of(node, found[0], [found[1]])
        return super().add(with_batch_axes(node, self.add))

    def equation(self, equation: JaxprEqn, inputs: list[Node], here: Sources) -> list[Node]:
        name = equation.primitive.name
        if equation.effects:
            _refuse_effects(equation, here)
        if id(equation) in self._divisions and inputs[0].name == "mul":  # It may be empty.
            product, count = inputs
            return self._traced(nearest.order_of_xla(), [*product.inputs, count], here)
        if name == "split":
            return list(self._slices(equation, inputs[0], here))
        if name == "custom_linear_solve":
            return self.custom_call(equation, solver_of(equation), inputs, here)
        is_a_choice = name == "cond" and not equation.params.get("branches_platforms")
        if is_a_choice and self.opens_branches(equation, inputs):
            return self._branches(equation.params["branches"], inputs, here)
        if name == "while" and (params := ElementLoop.read(equation)):
            return self.nodes("element_loop", equation, inputs, params, here)
        return super().equation(equation, inputs, here)

    def called(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        if is_a_pad(equation) and (padded := self._borders(body, inputs[0], here)):
            return [padded]
        if nearest.is_a_resize(equation) and not self.keeps_resize(equation):
            with contextlib.suppress(Left, ArgumentError):
                return self._traced(resizing(equation), inputs, here)
        if any(calls.is_call_of(equation, name) for name in ("percentile", "nanpercentile")):
            # To XLA, their share is a variable. It would round a constant's rank to the other side.
            inputs = [_as_a_variable(x) if x.is_known else x for x in inputs]
        self._divisions |= {id(each): each for each in nearest.divisions_in(equation)}
        if calls.custom_derivative(equation) and not calls.is_a_softmax(equation):
            return self.custom_call(equation, body, inputs, here)
        return self.call(body, inputs, here)

    def _branches(
        self, branches: Sequence[ClosedJaxpr], inputs: list[Node], here: Sources
    ) -> list[Node]:
        index, *operands = inputs
        if index.is_known:
            return self.call(branches[int(value_of(index))], operands, here)
        results = []
        for number, branch in enumerate(branches):
            guarded = self._traced(partial(_guarded, number), inputs, here)
            results.append(self.call(branch, guarded, here))
        return [self._traced(lax.select_n, [index, *cases], here)[0] for cases in zip(*results)]

    def _slices(self, equation: JaxprEqn, x: Node, here: Sources) -> Sequence[Node]:
        dim, start, parts = equation.params["axis"], 0, []
        for aval in calls.types_of(equation.outvars):
            params = {
                "start_indices": with_lengths([0] * aval.ndim, [(dim, start)]),
                "limit_indices": with_lengths(x.shape, [(dim, start := start + aval.shape[dim])]),
                "strides": None,
            }
            parts.append(self.add(Node("slice", aval.shape, x.dtype, [x], params, sources=here)))
        return parts

    def _borders(self, pad: ClosedJaxpr, x: Node, here: Sources) -> Node | None:
        (source, *_), (result,) = Walk().program(pad)
        borders = borders_between(source, result)
        for border in borders or ():
            shape = result_shape(x.shape, [border])
            params = {"stencils": (border,), "transposed": False}
            x = self.add(Node("jaxpad_stencil", shape, x.dtype, [x], params, sources=here))
        return x if borders else None


def _as_a_variable(x: Node) -> Node:
    return Node("optimization_barrier", x.shape, x.dtype, [x], sources=x.sources)


def _guarded(number: int, index: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    """A branch that is not taken may have no slope, and must give its operands no gradient."""
    return [
        lax.select(index == number, x, lax.stop_gradient(x)) if calls.inexact_places([x]) else x
        for x in operands
    ]


def _refuse_effects(equation: JaxprEqn, here: Sources) -> None:
    """A program that is run in pieces would drop an effect, or show it filler."""
    if equation.primitive.name in _EFFECTS:
        raise Fault(
            "is an effect, which a piece of the input cannot have in place of the whole",
            Node(equation.primitive.name, (), np.dtype(bool), sources=here),
            "return the value from f, and check or print it outside",
        )
    types = calls.types_of([*equation.invars, *equation.outvars])
    if equation.primitive.name in _COLLECTIVES and any(t.manual_axis_type.varying for t in types):
        place = Node(equation.primitive.name, (), np.dtype(bool), sources=here)
        raise Fault("looks beyond its own shard", place, "compute it outside f")
    body = calls.body_of(equation)
    programs: list[ClosedJaxpr | Jaxpr] = [body] if body else [*jaxprs_in_params(equation.params)]
    for inner in (e for program in programs for e in calls.jaxpr_of(program).eqns if e.effects):
        _refuse_effects(inner, (*here, inner.source_info))
