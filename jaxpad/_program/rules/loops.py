"""Loops and branches. For items, their parameters hold their inner programs as graphs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._arrays.axes import arange, take
from jaxpad._program.derivatives import Arrays
from jaxpad._program.items import Item
from jaxpad._program.lengths.length import Length
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Fault, Link, Node, Params, Track, ancestors
from jaxpad._program.read.walk import Walk
from jaxpad._program.rule import Rule
from jaxpad._program.rules.pointwise import Pointwise, keeps_elements_apart, run_elementwise


class _WithPrograms(Rule):
    parameters, has_programs = None, True

    def link(self, node: Node, place: int, track: Track) -> Link:
        raise Fault("is a loop or a branch over whole arrays, which jaxpad has no rule for")

    def can_be_sampled(self, node: Node) -> bool:
        return False


class Scan(_WithPrograms):
    primitives = "scan"

    def link(self, node: Node, place: int, track: Track) -> Link:
        raise Fault("steps along the axis, as a recurrence does")

    def all_for_item(self, item: Item, node: Node, operands: Arrays) -> Arrays:
        """Past the item's end, the carry stays as it is. So a backward loop starts at that end."""
        body, roles, length = (node.params[name] for name in ("body", "roles", "length"))
        loop = calls.Roles(roles)
        numbers, stacks = arange(item.stored(length)), loop.of_role("stacked", operands)
        is_ragged, end = isinstance(length, Length), item.own(length)
        if is_ragged:  # The body may give NaN for filler, so it sees the last row again.
            stacks = [take(x, jnp.minimum(numbers, end - 1), 0) for x in stacks]

        def step(carry: Arrays, numbered: tuple[jax.Array, Arrays]) -> tuple[Arrays, Arrays]:
            number, rows = numbered
            results = item.run(body, loop.arranged(operands, carry, rows))
            new, ys = results[: len(carry)], results[len(carry) :]
            if is_ragged:
                new = [jnp.where(number < end, after, before) for after, before in zip(new, carry)]
            return new, ys

        first: Arrays = loop.of_role("carried", operands)
        carry, ys = lax.scan(step, first, (numbers, stacks), reverse=node.params["reverse"])
        return [*carry, *ys]


class Cond(_WithPrograms):
    primitives = "cond"

    def all_for_item(self, item: Item, node: Node, operands: Arrays) -> Arrays:
        branches = [partial(item.run, branch) for branch in node.params["branches"]]
        return lax.switch(operands[0], branches, operands[1:])


def _parts_of_while(params: Params, operands: Arrays) -> tuple[Arrays, Arrays, Arrays]:
    """The condition's constants, the body's, and the carry."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return operands[:first], operands[first:second], list(operands[second:])


class While(_WithPrograms):
    primitives = "while"

    def all_for_item(self, item: Item, node: Node, operands: Arrays) -> Arrays:
        ours, theirs, carry = _parts_of_while(node.params, operands)
        return lax.while_loop(
            lambda carry: item.run(node.params["cond_jaxpr"], [*ours, *carry])[0],
            lambda carry: item.run(node.params["body_jaxpr"], [*theirs, *carry]),
            carry,
        )


class ElementLoop(Pointwise):
    """A `while` that each element runs alone, as those of `gcd` and some special functions are."""

    primitives = "element_loop"

    @staticmethod
    def read(equation: JaxprEqn) -> Params | None:
        """The parameters of such a node, if the loop is one."""
        programs = {name: Walk().program(equation.params[name]) for name in _PROGRAMS}
        arguments = [node for program in programs.values() for node in program.arguments]
        # JAX's own loops go on while any element does. Another's might change the rest meanwhile.
        may_vote = calls.is_from_jax(equation.params["body_jaxpr"])
        for node in ancestors(node for program in programs.values() for node in program.results):
            is_a_vote = node.name in ("reduce_or", "reduce_and") and not node.shape
            if not (may_vote if is_a_vote else keeps_elements_apart(node)):
                return None
        is_one_shape = len({node.shape for node in arguments} - {()}) == 1
        return equation.params | programs if is_one_shape else None

    def compute(self, node: Node, operands: Sequence[jax.Array], params: Params) -> jax.Array:
        ours, theirs, carry = _parts_of_while(params, operands)

        def goes_on(carry: Arrays) -> jax.Array:
            return run_elementwise(params["cond_jaxpr"], [*ours, *carry])[0]

        def step(carry: Arrays) -> Arrays:
            following = run_elementwise(params["body_jaxpr"], [*theirs, *carry])
            is_going = goes_on(carry)
            return [jnp.where(is_going, new, old) for new, old in zip(following, carry)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), step, carry)[node.index]


_PROGRAMS = "cond_jaxpr", "body_jaxpr"
