"""What the custom derivative of a call computes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._program import calls
from jaxpad._program.evaluate import value_of
from jaxpad._program.graph import Node, ancestors

_MOVES = """
    add add_any broadcast_in_dim complex concatenate conj convert_element_type copy custom cumsum
    fft imag neg pad real reduce_precision reduce_sum reduce_window_sum reshape result rev slice
    split squeeze stack sub transpose unstack"""
_PRODUCTS = """
    conv_general_dilated dot_general mul jaxpad_conv jaxpad_conv_kernel_gradient
    jaxpad_conv_transpose"""
_SCALES_THE_FIRST = """
    div dynamic_slice gather jaxpad_channel_sums jaxpad_fold jaxpad_pick jaxpad_place jaxpad_stencil
    jaxpad_unfold"""


def inexact_places(types: Any) -> list[int]:
    return [i for i, t in enumerate(types) if jnp.issubdtype(t.dtype, jnp.inexact)]


def varying_places(equation: JaxprEqn) -> list[int]:
    """The operands of a call with a custom derivative that it may be differentiated for."""
    fixed = equation.params.get("num_consts", 0)
    return [i for i in inexact_places(calls.types_of(equation.invars)) if i >= fixed]


def derivative_program(equation: JaxprEqn, varying: list[int]) -> ClosedJaxpr:
    """It takes the call's operands, and then tangents or cotangents.

    For a custom JVP, it takes tangents for the `varying` operands to those of the inexact results.
    For a custom VJP, it takes the inexact results' cotangents to those of the `varying` operands.
    """
    operands, results = calls.types_of(equation.invars), calls.types_of(equation.outvars)
    is_forward, outputs = calls.custom_derivative(equation) == "jvp", inexact_places(results)

    def derivative(primals: list[jax.Array], changes: list[jax.Array]) -> Any:
        def call(*chosen: jax.Array) -> list[jax.Array]:
            ys = calls.bind_with(equation, primals, varying, *chosen)
            return [ys[i] for i in outputs]

        chosen = [primals[i] for i in varying]
        if is_forward:
            return jax.jvp(call, chosen, changes)[1]
        return jax.vjp(call, *chosen)[1](changes)

    changes = [operands[i] for i in varying] if is_forward else [results[i] for i in outputs]
    return jax.make_jaxpr(derivative)(operands, changes)


def with_derivative(
    equation: JaxprEqn, run: Callable[..., list[Any]], operands: Sequence[Any], context: Any
) -> list[Any]:
    """The results of a call with a custom derivative, at other shapes than it was traced with.

    `run(program, arrays, context)` evaluates its body, or its `derivative_program`. `context` is a
    tree of integer arrays, which `run` may not close over.
    """
    outputs = inexact_places(calls.types_of(equation.outvars))

    def body(context: Any, *operands: Any) -> list[Any]:
        return run(calls.inner_program(equation), operands, context)

    def tangents(primals: Sequence[Any], changes: Sequence[Any]) -> Any:
        (context, *operands), changes = primals, changes[1:]
        varying = [i for i in varying_places(equation) if not isinstance(changes[i], SymbolicZero)]
        results = forward(*primals)
        arrays = [*operands, *(changes[i] for i in varying)]
        given = dict(zip(outputs, run(derivative_program(equation, varying), arrays, context)))
        blanks = (np.zeros(jnp.shape(result), jax.dtypes.float0) for result in results)
        return results, [given.get(i, blank) for i, blank in enumerate(blanks)]

    def cotangents(primals: Sequence[Any], changes: Sequence[Any]) -> Any:
        (context, *operands), varying = primals, varying_places(equation)
        arrays = [*operands, *(changes[i] for i in outputs)]
        given = dict(zip(varying, run(derivative_program(equation, varying), arrays, context)))
        return None, *(given.get(i) for i in range(len(operands)))

    if calls.custom_derivative(equation) == "jvp":
        forward = jax.custom_jvp(body)
        forward.defjvp(tangents, symbolic_zeros=True)
        return forward(context, *operands)
    backward = jax.custom_vjp(body)
    backward.defvjp(lambda *primals: (backward(*primals), primals), cotangents)
    return backward(context, *operands)


def first_not_linear(results: list[Node], variables: list[Node]) -> Node | None:
    """The first operation that keeps the results from being linear in the `variables`, if any."""
    linear = set(variables)
    for node in ancestors(results):
        varies = [operand in linear for operand in node.inputs]
        if not any(varies):
            continue
        if node.name in _PRODUCTS.split():
            is_linear = sum(varies) == 1
        elif node.name in _SCALES_THE_FIRST.split():
            is_linear = not any(varies[1:])
        elif node.name in _MOVES.split() or (node.name == "select_n" and not varies[0]):
            terms = node.inputs[1:] if node.name == "select_n" else node.inputs
            is_linear = all(term in linear or _is_zero(term) for term in terms)
        else:
            is_linear = False
        if not is_linear or not jnp.issubdtype(node.dtype, jnp.inexact):
            return node
        linear.add(node)
    return None


def _is_zero(node: Node) -> bool:
    while node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.inputs[0]
    return node.is_known and not value_of(node).any()
