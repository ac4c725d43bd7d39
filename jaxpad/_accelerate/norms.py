"""Finds the halves of a norm by what they compute: sums over positions, and a map for each channel.

What lies between the halves works on small arrays, and stays as it is. So any spelling of a batch,
group or instance norm is served, and so is a squeeze-and-excitation gate.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._accelerate.swap import Wiring
from jaxpad._plan.lengths import is_symbolic
from jaxpad._primitives.moments import Axes, affine, moments


def _positions(dims: Iterable[int], grid: Any) -> Axes:
    """The first run of neighbours among `dims`, if channels follow it. XLA serves the rest well."""
    dims = sorted(dims)
    run = tuple(dim for place, dim in enumerate(dims) if dim - place == dims[0])
    is_plain = grid.dtype == np.float32 and not grid.weak_type and not is_symbolic(*grid.shape)
    if not (run and is_plain and grid.ndim > 2) or grid.sharding.mesh.explicit_axes:
        return ()
    # The statistics themselves differ from item to item, and are too small to matter.
    has_several = math.prod(grid.shape[dim] for dim in run if dim) > 1
    return run if has_several and run[-1] < grid.ndim - 1 else ()


def sums_positions(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    return bool(_positions(equation.params["axes"], equation.invars[0].aval))


def swap_sum(equation: JaxprEqn, wiring: Wiring) -> str:
    """A product is summed without being written out."""
    (terms,), axes = equation.invars, equation.params["axes"]
    positions = _positions(axes, terms.aval)
    factors = _factors(wiring.maker(terms))

    def run(a: jax.Array, b: jax.Array) -> jax.Array:
        shape = [1 if dim in positions else n for dim, n in enumerate(a.shape)]
        sums, products = moments(a, b, jnp.zeros(shape, a.dtype), positions)
        return lax.reduce_sum(products if factors else sums, axes)

    wiring.replace([equation], run, factors or [terms, terms])
    return "sums over positions"


def _factors(equation: JaxprEqn | None) -> list[Any] | None:
    if equation is None or len({a.aval for a in (*equation.invars, *equation.outvars)}) > 1:
        return None
    name = equation.primitive.name
    if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
        return [*equation.invars] * 2
    return [*equation.invars] if name == "mul" else None


def _by_channel(equation: JaxprEqn | None, *names: str) -> tuple[Any, Any] | None:
    """The grid and the small operand, if the equation is alike at all positions."""
    if equation is None or equation.primitive.name not in names:
        return None
    result, (a, b) = equation.outvars[0].aval, equation.invars
    for grid, other in [(a, b), (b, a)] if equation.primitive.name in ("add", "mul") else [(a, b)]:
        if grid.aval == result and _alike(result, [other.aval]):
            return grid, other
    return None


def _alike(grid: Any, others: list[Any]) -> Axes:
    """The positions along which all of `others` are alike."""
    if any(other.ndim != grid.ndim for other in others):
        return ()
    return _positions((d for d in range(grid.ndim) if all(o.shape[d] == 1 for o in others)), grid)


def scales_channels(equation: JaxprEqn) -> bool:
    return _by_channel(equation, "mul", "div") is not None


def swap_scale(equation: JaxprEqn, wiring: Wiring) -> str:
    """It takes in the centre and the other scales before it, and the shift after it."""
    chain = [equation]
    while chain[0].primitive.name != "sub":
        earlier = wiring.before(_operands(chain[0])[0])
        if not (earlier and _by_channel(earlier, "mul", "div", "sub")):
            break
        if not _shared_positions([earlier, *chain]):
            break
        chain.insert(0, earlier)
    later = wiring.after(equation)
    found = _by_channel(later, "add")
    if later and found and found[0] is equation.outvars[0] and _shared_positions([*chain, later]):
        chain.append(later)

    run = partial(_map, [step.primitive.name for step in chain], _shared_positions(chain))
    wiring.replace(chain, run, [_operands(chain[0])[0], *(_operands(step)[1] for step in chain)])
    return "a scale for each channel"


def _operands(equation: JaxprEqn) -> tuple[Any, Any]:
    operands = _by_channel(equation, equation.primitive.name)
    assert operands
    return operands


def _shared_positions(chain: list[JaxprEqn]) -> Axes:
    return _alike(chain[0].outvars[0].aval, [_operands(step)[1].aval for step in chain])


def _map(names: list[str], positions: Axes, x: jax.Array, *operands: jax.Array) -> jax.Array:
    shape = [1 if dim in positions else n for dim, n in enumerate(x.shape)]
    centre = shift = jnp.zeros(shape, x.dtype)
    scale = jnp.ones(shape, x.dtype)
    for name, operand in zip(names, operands):
        operand = jnp.broadcast_to(operand, shape)
        if name == "sub":
            centre = operand
        elif name == "add":
            shift = operand
        else:
            scale = scale * operand if name == "mul" else scale / operand
    return affine(shift, scale, x, centre, positions)
