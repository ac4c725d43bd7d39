"""Recognises `lax.associative_scan`, which a jaxpr shows only as the tree that it unrolls.

That tree halves its leaves again and again, and then interleaves the results on its way back. It
has more levels the longer the axis is. A loop is the same program for every length.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read import calls
from jaxpad._program.read.structure import Structure, compiled

Arrays = Sequence[jax.Array]
Carry = tuple[jax.Array, list[jax.Array]]  # Whether the loop has begun, and the totals.


class _Interleaving(NamedTuple):
    """What one level makes of one leaf. `vmap` may have put its axes in another `order`."""

    leaf: Var
    odd: Var  # The scan of the level below.
    result: Var
    order: tuple[int, ...]
    dim: int
    place: int  # Among the equations.


class _Tree(NamedTuple):
    """`combine` takes its `constants`, and two of each leaf, with one position on the axis."""

    start: int
    top: list[_Interleaving]
    bottom: list[_Interleaving]
    combine: ClosedJaxpr
    constants: list[Var]

    @property
    def length(self) -> int:
        return calls.types_of([self.top[0].result])[0].shape[self.top[0].dim]


def lengths_of_scans(program: ClosedJaxpr) -> list[int]:
    """Those inside its calls and loops too."""
    equations = calls.jaxpr_of(program).eqns
    inner = (n for body in map(calls.body_of, equations) if body for n in lengths_of_scans(body))
    return [*(tree.length for tree in _trees(equations)), *inner]


def with_loops(equations: Sequence[JaxprEqn], kept: Container[int] = ()) -> list[JaxprEqn]:
    """With a call in the place of each tree, unless its length is `kept`."""
    result = list(equations)
    for tree in reversed(list(_trees(equations))):
        if tree.length not in kept and _is_associative(Structure.of(tree.combine)):
            result[tree.start : tree.top[-1].place + 1] = [_as_a_call(tree, equations[tree.start])]
    return result


def stands_for_a_tree(loop: calls.Loop) -> bool:
    """For one position, a trace has nothing in its place."""
    return calls.comes_from(loop.body, "step", Path(__file__))


def _trees(equations: Sequence[JaxprEqn]) -> Iterator[_Tree]:
    end = 0
    for start, equation in enumerate(equations):
        if start >= end and _halved_length(equation) and (tree := _tree_at(equations, start)):
            end = tree.top[-1].place
            yield tree


def _halved_length(equation: JaxprEqn) -> int:
    """That of the axis, if the equation is `x[0:-1:2]`. Otherwise it is 0."""
    if equation.primitive.name != "slice" or 2 not in (strides := equation.params["strides"] or ()):
        return 0
    dim, (x,) = strides.index(2), calls.types_of(equation.invars)
    start, stop = (equation.params[name][dim] for name in ("start_indices", "limit_indices"))
    is_halved = not is_symbolic(*x.shape, start, stop) and (start, stop) == (0, x.shape[dim] - 1)
    return x.shape[dim] if is_halved else 0


def _tree_at(equations: Sequence[JaxprEqn], start: int) -> _Tree | None:
    leaves = [e.invars[0] for e in itertools.takewhile(_halved_length, equations[start:])]
    count, depth = len(leaves), _halved_length(equations[start]).bit_length() - 1
    found = list(itertools.islice(_interleavings(equations, start), count * depth))
    levels = [found[i : i + count] for i in range(0, len(found), count)]
    if not found or len(found) < count * depth or [each.leaf for each in levels[-1]] != leaves:
        return None
    if [each.odd for each in found[count:]] != [each.result for each in found[:-count]]:
        return None

    bottom, between = levels[0], equations[start : found[0].place]
    first = next(
        (i for i, e in enumerate(between) if _halved_length(e) in (2, 3)),
        len(between),
    )
    halves, steps = between[first : first + 2 * count], between[first + 2 * count :]
    if [e.invars[0] for e in halves] != [each.leaf for each in bottom] * 2:
        return None
    combine, constants = _function(steps, [e.outvars[0] for e in halves], [b.odd for b in bottom])
    types = [(t.shape, t.dtype) for t in (*combine.in_avals[len(constants) :], *combine.out_avals)]
    if types != types[:count] * 3:
        return None
    return _Tree(start, levels[-1], bottom, combine, constants)


def _interleavings(equations: Sequence[JaxprEqn], start: int) -> Iterator[_Interleaving]:
    makers: dict[object, JaxprEqn] = {}

    def maker(variable: object, name: str) -> JaxprEqn | None:
        equation = makers.get(id(variable))
        if equation and equation.primitive.name == "transpose" != name:
            return maker(equation.invars[0], name)
        return equation if equation and equation.primitive.name == name else None

    for place, equation in enumerate(equations[start:], start):
        makers.update((id(variable), equation) for variable in equation.outvars)
        if equation.primitive.name not in ("add", "or"):
            continue
        even, odd = (maker(variable, "pad") for variable in equation.invars)
        joined = even and odd and maker(even.invars[0], "concatenate")
        if even and odd and joined and (first := maker(joined.invars[0], "slice")):
            dim, turn = joined.params["dimension"], maker(joined.invars[0], "transpose")
            order = (
                turn.params["permutation"] if turn else range(len(first.params["start_indices"]))
            )
            if even.params["padding_config"][dim][::2] == (0, 1):
                leaf, below = cast(tuple[Var, Var], (first.invars[0], odd.invars[0]))
                yield _Interleaving(leaf, below, equation.outvars[0], tuple(order), dim, place)


def _function(
    equations: Sequence[JaxprEqn], arguments: list[Var], results: list[Var]
) -> tuple[ClosedJaxpr, list[Var]]:
    """Also the other variables that it needs, which it takes first."""
    needed, used = dict.fromkeys(results), list[JaxprEqn]()
    for equation in reversed(equations):
        if any(variable in needed for variable in equation.outvars):
            used.insert(0, equation)
            needed |= dict.fromkeys(v for v in equation.invars if isinstance(v, Var))
    known = {*arguments, *(variable for equation in used for variable in equation.outvars)}
    constants = [variable for variable in needed if variable not in known]

    def combine(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip([*constants, *arguments], arrays))
        for equation in used:
            operands = [values[v] if isinstance(v, Var) else v.val for v in equation.invars]
            values.update(zip(equation.outvars, calls.bind(equation, operands)))
        return [values[variable] for variable in results]

    return jax.make_jaxpr(combine)(*calls.types_of([*constants, *arguments])), constants


@functools.lru_cache(maxsize=64)
def _is_associative(structure: Structure) -> bool:
    """JAX takes that on trust. A flag that resets the scan need only be so for 0 and 1."""
    program, rng = structure.program, np.random.default_rng(0)
    types, count = program.in_avals, len(program.out_avals)
    with calls.eagerly():
        for draw in functools.partial(rng.uniform, 0.5, 4), functools.partial(rng.integers, 0, 2):
            constants, a, b, c = (
                [np.asarray(draw(t.shape)).astype(t.dtype) for t in own]
                for own in [types[: -2 * count], *[types[-count:]] * 3]
            )
            combine = functools.partial(compiled(program), program.consts, *constants)
            left, right = combine(*combine(*a, *b), *c), combine(*a, *combine(*b, *c))
            pairs = ((np.asarray(x, complex), np.asarray(y, complex)) for x, y in zip(left, right))
            if all(np.allclose(x, y, 2**-5, 2**-5, equal_nan=True) for x, y in pairs):
                return True
    return False


def _as_a_call(tree: _Tree, like: JaxprEqn) -> JaxprEqn:
    def associative_scan(constants: Arrays, leaves: Arrays) -> Arrays:
        def step(carry: Carry, rows: Arrays) -> tuple[Carry, Arrays]:
            has_begun, totals = carry
            earlier = [jnp.where(has_begun, total, row) for total, row in zip(totals, rows)]
            both = (
                jnp.expand_dims(x, b.dim).transpose(np.argsort(b.order))
                for x, b in zip([*earlier, *rows], tree.bottom * 2)
            )
            results = jax.core.eval_jaxpr(
                tree.combine.jaxpr, tree.combine.consts, *constants, *both
            )
            totals = [
                jnp.where(has_begun, y.transpose(b.order).squeeze(b.dim), row)
                for y, b, row in zip(results, tree.bottom, rows)
            ]
            return (jnp.ones((), bool), totals), totals

        stacks = [jnp.moveaxis(x.transpose(t.order), t.dim, 0) for x, t in zip(leaves, tree.top)]
        first = jnp.zeros((), bool), [jnp.zeros(x.shape[1:], x.dtype) for x in stacks]
        return [
            jnp.moveaxis(y, 0, t.dim) for y, t in zip(lax.scan(step, first, stacks)[1], tree.top)
        ]

    leaves = [each.leaf for each in tree.top]
    trace = jax.make_jaxpr(jax.jit(associative_scan))
    with source_info_util.user_context(like.source_info.traceback):
        (call,) = trace(calls.types_of(tree.constants), calls.types_of(leaves)).eqns
    return call.replace(
        invars=[*tree.constants, *leaves],
        outvars=[each.result for each in tree.top],
        source_info=like.source_info,
    )
