"""Checks that the gradients of the tiles add up to that of the whole call.

JAX's own derivatives are linear, and reach as far as their functions do. A custom one need not.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._program import calls
from jaxpad._program.derivatives import derivative_program, first_not_linear, inexact_places
from jaxpad._program.follow import Follower
from jaxpad._program.graph import Fault, Node, ancestors
from jaxpad._program.twins import DIFFERS, LENGTHS, does_the_same
from jaxpad.tiling._reach import Analysis, scale_of, spread

_WAY_OUT = "differentiate the whole call, or move the layer out of f"


def when_differentiated(check: Callable[[], None], results: Any) -> Any:
    """The `results`, which call `check` if their derivative is ever taken."""

    @jax.custom_jvp
    def watched(results: Any) -> Any:
        return results

    @watched.defjvp
    def derivative(primals: Any, tangents: Any) -> Any:
        check()
        return primals[0], tangents[0]

    return watched(results)


def widened(shared: jax.Array) -> jax.Array:
    """What every tile reads. Each narrows it again, so that their gradients are summed widely."""
    is_narrow = isinstance(shared, jax.core.Tracer) and shared.dtype in (jnp.bfloat16, jnp.float16)
    return shared.astype(jnp.float32) if is_narrow else shared


def narrowed(shared: jax.Array, like: jax.Array) -> jax.Array:
    return shared if shared is like else shared.astype(like.dtype)


def check_derivatives(whole: Analysis, tile: Analysis) -> None:
    for call, twin in zip(whole.custom_calls, tile.custom_calls):
        try:
            nodes, twins = _derivative(call), _derivative(twin)
            are_alike = (does_the_same(a, b, LENGTHS) for a, b in zip(nodes, twins))
            if len(nodes) != len(twins) or not all(are_alike):
                raise Fault(DIFFERS)
        except Fault as fault:
            raise Fault(f"has a custom derivative that {fault.reason}", call, _WAY_OUT) from None


def _derivative(call: Node) -> list[Node]:
    """The nodes of a derivative that is linear, and that reaches no further than its function."""
    assert call.equation
    count = len(call.equation.outvars)
    results, operands = call.inputs[:count], call.inputs[count:]
    varying = [i for i in inexact_places(operands) if operands[i].track]
    is_forward = calls.custom_derivative(call.equation) == "jvp"
    sources = (
        [operands[i] for i in varying]
        if is_forward
        else [results[i] for i in inexact_places(results)]
    )
    primals, changes = list(map(_stand_in, operands)), list(map(_stand_in, sources))
    program, follower = derivative_program(call.equation, varying), Follower()
    outputs = follower.call(program, primals + changes, ())
    if not is_forward and first_not_linear(outputs, changes):
        raise Fault("is not linear, so that the tiles' gradients would not add up")
    if fault := next((output.fault for output in outputs if output.fault), None):
        raise fault
    body = calls.inner_program(call.equation)
    assert body is not None
    inner = follower.call(body, primals, ())
    if _radius(outputs, primals + changes) > _radius(inner, primals):
        raise Fault("reaches further than the function itself")
    return [node for node in ancestors(outputs) if node.name != "input"]


def _stand_in(node: Node) -> Node:
    return Node("input", node.shape, node.dtype, track=node.track)


def _radius(results: list[Node], arguments: list[Node]) -> Any:
    """How far from its own place a result's first position reads, in positions of f's input."""
    needs = spread((result, (0, 0)) for result in results if result.track)
    return max((max(map(abs, needs[a])) / scale_of(a) for a in arguments if a in needs), default=0)
