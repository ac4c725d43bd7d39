"""Sampling at traced positions, and its two transposes, which are closed under differentiation.

The derivative of the samples along any number of directions, times a cotangent, is a number. It is
linear in the grid, in the cotangent and in each direction. Each primitive takes the positions and
all of those but one, and makes the gradient for the one that is left.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxpad._arrays.axes import keep, varying_like
from jaxpad._arrays.lattices import Slots
from jaxpad._native import sampling as native
from jaxpad._plan.sampling import Sampling
from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define, in_front, like
from jaxpad._stock import sampling as stock
from jaxpad._stock.meshes import pin
from jaxpad._stock.target import Target

# What each makes, and what it takes between the positions and the directions.
_ROLES = {
    "sample": ("samples", ["grid"]),
    "sample_spread": ("grid", ["samples"]),
    "sample_slopes": ("direction", ["grid", "samples"]),
}


def sample(grid: jax.Array, positions: jax.Array, plan: Sampling) -> jax.Array:
    """A constant border holds zeros. A position that is NaN gives NaN, and no gradient."""
    return bind(_PRIMITIVES["sample"], positions, grid, plan=plan)


def _roles(name: str, operands: Sequence[Any]) -> list[str]:
    """Those of the operands after the positions."""
    named = _ROLES[name][1]
    return named + ["direction"] * (len(operands) - len(named))


def _result_type(name: str, positions: Any, first: Any, *_: Any, plan: Sampling) -> Any:
    if name == "sample_slopes":
        return like(positions, positions.shape)
    inner = positions.shape[plan.batch_ndim : -1] if name == "sample" else plan.lengths
    channels = first.shape[plan.channel_dim(first.ndim)]
    return like(first, plan.shape(first.shape[: plan.batch_ndim], inner, channels))


def _jvp(name: str, primals: Sequence[Any], tangents: Sequence[Any], *, plan: Sampling) -> Any:
    primitive = functools.partial(bind, _PRIMITIVES[name], plan=plan)
    y, terms = primitive(*primals), []
    for place, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        if place > 0:
            terms.append(primitive(*primals[:place], tangent, *primals[place + 1 :]))
        elif plan.method != "nearest":
            terms.append(primitive(*primals, tangent))
    if not terms:
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(operator.add, terms)


def _transpose(name: str, result: Any, positions: Any, *operands: Any, plan: Sampling) -> Any:
    gradients: list[Any] = [None] * (1 + len(operands))
    if isinstance(result, ad.Zero):
        return gradients
    known = [*zip(_roles(name, operands), operands), (_ROLES[name][0], result)]
    (place,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    wanted, _ = known.pop(place)
    maker = next(other for other, (made, _) in _ROLES.items() if made == wanted)
    order = "grid", "samples", "direction"
    arrays = [array for _, array in sorted(known, key=lambda pair: order.index(pair[0]))]
    gradients[1 + place] = bind(_PRIMITIVES[maker], positions, *arrays, plan=plan)
    return gradients


def _batch(
    name: str, mapped: Any, arrays: Sequence[Any], axes: Sequence[Any], *, plan: Sampling
) -> Any:
    primitive, roles = _PRIMITIVES[name], ["direction", *_roles(name, arrays[1:])]
    if all(axis is None for axis in axes):
        return bind(primitive, *arrays, plan=plan), None
    if "grid" not in roles or axes[roles.index("grid")] is not None:
        longer = replace(plan, batch_ndim=plan.batch_ndim + 1)
        return bind(primitive, *in_front(mapped, arrays, axes), plan=longer), 0

    def first_of_the_positions(role: str) -> int:
        return plan.batch_ndim + (role == "samples" and plan.channels_first)

    moved = [  # One grid serves all, so they are only more positions.
        array
        if role == "grid"
        else jnp.moveaxis(in_front(mapped, [array], [axis])[0], 0, first_of_the_positions(role))
        for array, axis, role in zip(arrays, axes, roles)
    ]
    return bind(primitive, *moved, plan=plan), first_of_the_positions(_ROLES[name][0])


def _over_lattices(name: str, lattices: jax.Array, *operands: jax.Array, plan: Sampling) -> Any:
    """A loop of traced length has no gradient of its own, so it lies within a primitive."""
    rank, roles = len(plan.axes), ["direction", *_roles(name, operands)]
    kind = _result_type(name, jax.typeof(lattices), jax.typeof(operands[0]), plan=plan)
    items, plain = math.prod(lattices.shape[: plan.batch_ndim]), replace(plan, batch_ndim=1)
    rows = math.prod(lattices.shape[plan.batch_ndim : -1])
    slots = Slots.of(lattices.reshape(items, rows, -1)[..., 2 * rank :])
    in_slots = [
        array.reshape(items, *array.shape[plan.batch_ndim :])
        if role == "grid"
        else slots.take(array.reshape(items, rows, array.shape[-1]))
        for role, array in zip(roles, [lattices, *operands])
    ]

    def add_one(step: jax.Array, total: jax.Array) -> jax.Array:
        indices, is_within = slots.points(step)
        indices, is_within = indices.astype(lattices.dtype), is_within[..., None]

        def at_the_step(role: str, array: jax.Array) -> jax.Array:
            if role == "direction":
                return array[..., :rank] + indices * array[..., rank : 2 * rank]
            return keep(is_within, array) if role == "samples" else array

        arrays = map(at_the_step, roles, in_slots)
        term = bind(_PRIMITIVES[name], *arrays, plan=replace(plain, is_summed=False))
        if name == "sample_slopes":
            term = jnp.concatenate([term, indices * term, jnp.zeros_like(term)], -1)
        return total + (term if name == "sample_spread" else keep(is_within, term))

    def zeros(*shape: int) -> jax.Array:
        return varying_like(jnp.zeros((*shape, kind.shape[-1]), kind.dtype), lattices, *operands)

    summed = zeros(items, *plan.lengths) if name == "sample_spread" else zeros(*slots.owners.shape)
    summed = lax.fori_loop(np.int32(0), slots.steps, add_one, summed)
    if name != "sample_spread":
        summed = zeros(items, rows).at[slots.places].add(summed, mode="promise_in_bounds")
    return summed.reshape(kind.shape)


def _define(name: str) -> Primitive:
    def by_stock(*arrays: jax.Array, plan: Sampling, target: Target) -> jax.Array:
        if plan.is_summed:
            y = _over_lattices(name, *arrays, plan=plan)
        else:
            y = getattr(stock, name)(*arrays, plan=plan)
        # What is gathered from a split grid can mislead the next convolution, unless it is whole.
        dims = set(range(plan.batch_ndim, y.ndim)) - {plan.channel_dim(y.ndim)}
        return pin(y, [dim - y.ndim for dim in dims], target)

    def by_kernel(*arrays: jax.Array, plan: Sampling) -> jax.Array | None:
        result = _result_type(name, *map(jax.typeof, arrays), plan=plan)
        return None if plan.is_summed else getattr(native, name)(*arrays, plan=plan, result=result)

    def shares(arrays: Sequence[Any], _: Any, *, plan: Sampling) -> Any:
        return ([True] * len(arrays), True) if plan.batch_ndim and not plan.is_summed else None

    primitive = define(
        name, functools.partial(_result_type, name), by_stock, by_kernel, shares=shares
    )
    ad.primitive_jvps[primitive] = functools.partial(_jvp, name)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, name)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, name)
    tools.expand_by(primitive, tools.any_series)
    return primitive


_PRIMITIVES = {name: _define(name) for name in _ROLES}
