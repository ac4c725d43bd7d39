"""Loops and branches. For items, their parameters hold their inner programs as graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._arrays.axes import all_of, along, arange, take
from jaxpad._program.derivatives import Arrays, nodes_in
from jaxpad._program.items import Item
from jaxpad._program.lengths.length import Length
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Fault, Link, Node, Params, Track, ancestors
from jaxpad._program.read.walk import Walk
from jaxpad._program.rule import Rule
from jaxpad._program.rules.pointwise import Pointwise, keeps_elements_apart, run_elementwise

Stepped = tuple[Arrays, Arrays]  # The next carry, and a row of each result.
Stepper = Callable[[Arrays, Arrays], Stepped]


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
        body, length, reverse = (node.params[name] for name in ("body", "length", "reverse"))
        loop = calls.Roles(node.params["roles"])
        first: Arrays = loop.of_role("carried", operands)
        stacks, count = loop.of_role("stacked", operands), item.stored(length)

        def step(carry: Arrays, rows: Arrays) -> Stepped:
            results = item.run(body, loop.arranged(operands, carry, rows))
            return results[: len(carry)], results[len(carry) :]

        if not isinstance(length, Length):
            carry, ys = lax.scan(step, first, stacks, count, reverse)
            return [*carry, *ys]
        may_not_end = any(each.name in ("while", "element_loop") for each in nodes_in(body))
        may_be_empty = item.domain.extremes(length)[0] < 1
        if node.params["is_a_tree"] and not (may_not_end or may_be_empty):
            return [*first, *_as_a_tree(step, stacks, item.own(length), item.is_differentiated)]
        if not (item.is_differentiated or reverse or may_not_end):
            return _past_the_end(step, first, stacks, arange(count) < item.own(length))
        if may_be_empty:
            item = replace(item, guards=(*item.guards, item.own(length) > 0))
        return _after_waiting(step, first, stacks, arange(count), item.own(length), reverse)


def _as_a_tree(step: Stepper, stacks: Arrays, end: jax.Array, is_differentiated: bool) -> Arrays:
    """For the loop that `read/scans.py` made of an associative scan. Nothing reads its carry."""
    steps = arange(len(stacks[0]))
    combine = jax.vmap(lambda earlier, later: step([jnp.ones((), bool), *earlier], later)[1])

    def on_real_steps(earlier: Arrays, later: Arrays) -> Arrays:
        """A total of filler might overflow, and give the gradients NaN."""
        totals = combine(earlier[1:], later[1:])
        return [later[0], *map(partial(_chosen, later[0]), totals, later[1:])]

    if is_differentiated:
        stacks = [take(x, jnp.minimum(steps, end - 1), 0) for x in stacks]
        return lax.associative_scan(on_real_steps, [steps < end, *stacks])[1:]
    return [_chosen(steps < end, y) for y in lax.associative_scan(combine, list(stacks))]


def _chosen(is_real: jax.Array, rows: jax.Array, others: jax.Array | None = None) -> jax.Array:
    others = jnp.zeros_like(rows) if others is None else others
    return jnp.where(along(is_real, 0, rows.ndim), rows, others)


def _past_the_end(step: Stepper, first: Arrays, stacks: Arrays, is_real: jax.Array) -> Arrays:
    """The steps on filler are dropped. Unless the last carry is used, the body stays as it is."""

    def step_on(carries: Stepped, each: tuple[jax.Array, Arrays]) -> tuple[Stepped, Arrays]:
        carry, ys = step(carries[0], each[1])
        return (carry, [jnp.where(each[0], *both) for both in zip(carry, carries[1])]), ys

    (_, last), ys = lax.scan(step_on, (first, first), (is_real, stacks))
    return [*last, *(_chosen(is_real, y) for y in ys)]


def _after_waiting(
    step: Stepper, first: Arrays, stacks: Arrays, steps: jax.Array, end: jax.Array, reverse: bool
) -> Arrays:
    """A short item repeats its first step while it waits, as any other step might give NaN."""

    def step_or_wait(carry: Arrays, each: tuple[jax.Array, Arrays]) -> Stepped:
        carry, ys = step(carry, each[1])
        return [jnp.where(each[0], *both) for both in zip(first, carry)], ys

    delay = 0 if reverse else len(steps) - end
    waits = (steps < delay) | (steps >= delay + end)
    stacks = [take(x, jnp.minimum(steps - delay, end - 1), 0) for x in stacks]
    carry, ys = lax.scan(step_or_wait, first, (waits, stacks), reverse=reverse)
    return [*carry, *(ys if reverse else [take(y, steps + delay, 0) for y in ys])]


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

        def goes_on(carry: Arrays) -> jax.Array:
            """On filler it might never end."""
            return all_of([*item.guards, *item.run(node.params["cond_jaxpr"], [*ours, *carry])])

        return lax.while_loop(
            goes_on, lambda carry: item.run(node.params["body_jaxpr"], [*theirs, *carry]), carry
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
