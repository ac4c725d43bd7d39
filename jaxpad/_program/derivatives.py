"""Custom derivatives, for values of other shapes than a call was traced with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._program.read import calls
from jaxpad._program.read.graph import Node, Params, Program, ancestors

P = TypeVar("P")  # A jaxpr, or what has been read from one.
T = TypeVar("T")
Arrays = Sequence[jax.Array]
Kept = tuple[T, Arrays, dict[int, None]]  # For a pullback. As keys, the varying places are static.


@dataclass(frozen=True, eq=False)
class Custom(Generic[P]):
    """A call with a custom derivative.

    Attributes:
        is_forward: Whether it has a JVP, and not a VJP.
        varying: The operands that it may be differentiated for.
        outputs: Its inexact results.
        rule: Traces a part of the rule for some varying operands. The part "results" takes the
            operands, and gives the results as they are under `grad`, which need not be the body's.
            "changes" also takes the tangents of those operands, and gives those of the outputs; or
            for a VJP, the other way round.
    """

    body: P
    is_forward: bool
    varying: tuple[int, ...]
    outputs: tuple[int, ...]
    rule: Callable[[str, tuple[int, ...]], P]


def programs_in(params: Params) -> list[Program]:
    """The inner programs that have been read as graphs."""
    values = [v for value in params.values() for v in (value if type(value) is tuple else [value])]
    bodies = (value.body if isinstance(value, Custom) else value for value in values)
    return [body for body in bodies if isinstance(body, Program)]


def nodes_in(program: Program) -> list[Node]:
    """Those of its loops, its branches and its custom calls too."""
    nodes = ancestors(program.results)
    firsts = {id(node.params): node for node in nodes}.values()
    return nodes + [n for node in firsts for p in programs_in(node.params) for n in nodes_in(p)]


def custom_of(equation: JaxprEqn, body: ClosedJaxpr, read: Callable[[ClosedJaxpr], P]) -> Custom[P]:
    operands, results = calls.types_of(equation.invars), calls.types_of(equation.outvars)
    is_forward, outputs = calls.custom_derivative(equation) != "vjp", calls.inexact_places(results)

    @cache
    def rule(part: str, varying: tuple[int, ...]) -> P:
        def run(primals: Arrays, changes: Arrays = ()) -> Arrays:
            def call(*chosen: jax.Array) -> tuple[Arrays, Arrays]:
                ys = calls.bind_with(equation, primals, varying, *chosen)
                return [ys[i] for i in outputs], ys

            chosen = [primals[i] for i in varying]
            if is_forward:  # The rule is linear in its tangents, so any will do for the results.
                _, tangents, ys = jax.jvp(call, chosen, list(changes or chosen), has_aux=True)
                return tangents if part == "changes" else ys
            _, pullback, ys = jax.vjp(call, *chosen, has_aux=True)
            return pullback(list(changes)) if part == "changes" else ys

        changes = [operands[i] for i in varying] if is_forward else [results[i] for i in outputs]
        with equation.ctx.manager:  # JAX keeps the rule's trace, for all calls on that mesh.
            program = jax.make_jaxpr(run)(operands, changes if part == "changes" else ())
        return read(program)

    varying = tuple(calls.varying_places(equation))
    return Custom(read(body), is_forward, varying, tuple(outputs), rule)


def with_derivative(
    custom: Custom[P], run: Callable[[P, Arrays, T], Arrays], operands: Arrays, context: T
) -> Arrays:
    """`run` evaluates a program. It may close over nothing traced, so it is given the `context`."""

    def body(context: T, *operands: jax.Array) -> Arrays:
        return list(run(custom.body, operands, context))

    def with_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Arrays, list[Any]]:
        (context, *operands), changes = primals, tangents[1:]
        varying = tuple(i for i in custom.varying if not isinstance(changes[i], SymbolicZero))
        results = run(custom.rule("results", varying), operands, context)
        arrays = [*operands, *(changes[i] for i in varying)]
        given = dict(zip(custom.outputs, run(custom.rule("changes", varying), arrays, context)))
        blanks = (SymbolicZero(jax.typeof(result).to_tangent_aval()) for result in results)
        return list(results), [given.get(i, blank) for i, blank in enumerate(blanks)]

    def with_primals(*primals: Any) -> tuple[Arrays, Kept[T]]:
        context, *operands = custom_vjp_primal_tree_values(primals)
        varying = tuple(i for i in custom.varying if primals[1 + i].perturbed)
        results = run(custom.rule("results", varying), operands, context)
        return list(results), (context, operands, dict.fromkeys(varying))

    def cotangents(kept: Kept[T], changes: Arrays) -> tuple[jax.Array | None, ...]:
        context, operands, varying = kept
        arrays = [*operands, *(_as_array(changes[i]) for i in custom.outputs)]
        given = dict(zip(varying, run(custom.rule("changes", tuple(varying)), arrays, context)))
        return None, *(given.get(i) for i in range(len(operands)))

    if custom.is_forward:
        forward = jax.custom_jvp(body)
        forward.defjvp(with_tangents, symbolic_zeros=True)
        return forward(context, *operands)
    backward = jax.custom_vjp(body)
    backward.defvjp(with_primals, cotangents, symbolic_zeros=True)
    return backward(context, *operands)


def _as_array(x: jax.Array | SymbolicZero) -> jax.Array:
    return jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x


def differentiated_as(careful: Callable[..., T], plain: Callable[..., T], *trees: object) -> T:
    """`plain(*trees)`. `careful` gives the same, and pays for whatever only derivatives need."""
    leaves, structure = jax.tree.flatten(trees)
    function = jax.custom_jvp(lambda *arrays: plain(*jax.tree.unflatten(structure, arrays)))

    def rule(primals: Arrays, tangents: Arrays) -> tuple[T, T]:
        varying = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def run(*chosen: jax.Array) -> T:
            given = dict(zip(varying, chosen))
            arrays = [given.get(i, primal) for i, primal in enumerate(primals)]
            return careful(*jax.tree.unflatten(structure, arrays))

        return jax.jvp(run, [primals[i] for i in varying], [tangents[i] for i in varying])

    function.defjvp(rule, symbolic_zeros=True)
    return function(*leaves)
