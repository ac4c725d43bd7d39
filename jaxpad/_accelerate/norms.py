"""Finds the halves of a norm by what they compute: sums over positions, and a map for each channel.

What lies between the halves works on small arrays, and stays as it is. So any spelling of a batch,
group or instance norm is served, and so is a squeeze-and-excitation gate. In a layer norm, the
channels take the part of the positions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._accelerate.swap import Wiring
from jaxpad._plan.lengths import is_symbolic
from jaxpad._primitives.moments import Axes, affine, moments
from jaxpad._primitives.stand_in import with_value

_SHORTEST_ROW = 16
_FLATTENED = 1024  # Of a matrix, a row that is this long counts as a grid that has been flattened.


def is_part_of_one(equation: JaxprEqn, wiring: Wiring) -> bool:
    scales = _by_channel(equation, "mul", "div") or _outer_product(equation, wiring)
    return bool(scales) or _sums_positions(equation, wiring)


def swap(equation: JaxprEqn, wiring: Wiring) -> str:
    if equation.primitive.name == "reduce_sum":
        return _swap_sum(equation, wiring)
    if found := _outer_product(equation, wiring):
        return _swap_two_scales(equation, wiring, *found)
    return _swap_scale(equation, wiring)


def _positions(dims: Iterable[int], grid: Any) -> Axes:
    """The first run of neighbours among `dims`, if channels follow it, or else the last axes."""
    dims = sorted(dims)
    is_plain = grid.dtype == np.float32 and not grid.weak_type and not is_symbolic(*grid.shape)
    is_a_grid = grid.ndim > 2 or (is_plain and dims == [1] and grid.shape[1] >= _FLATTENED)
    if not (dims and is_plain and is_a_grid) or grid.sharding.mesh.explicit_axes:
        return ()
    first = tuple(dim for place, dim in enumerate(dims) if dim - place == dims[0])
    # The statistics themselves differ from item to item, and are too small to matter.
    if math.prod(grid.shape[dim] for dim in first if dim) > 1 and not _is_a_row(first, grid):
        return first
    last = tuple(dim for place, dim in enumerate(dims) if dim - place == grid.ndim - len(dims))
    is_long = math.prod(grid.shape[dim] for dim in last) >= _SHORTEST_ROW
    return last if is_long and len(last) < grid.ndim else ()


def _is_a_row(axes: Axes, grid: Any) -> bool:
    return grid.ndim - 1 in axes


def _sums_positions(equation: JaxprEqn, wiring: Wiring) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    (terms,) = equation.invars
    positions = _positions(equation.params["axes"], terms.aval)
    if _is_a_row(positions, terms.aval):  # XLA sums a row well, but first writes a product out.
        return _factors(wiring.maker(terms)) is not None
    return bool(positions)


def _swap_sum(equation: JaxprEqn, wiring: Wiring) -> str:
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
        positions = _alike(result, [other.aval]) if grid.aval == result else ()
        is_a_softmax = equation.primitive.name == "div" and _is_a_row(positions, result)
        if positions and not is_a_softmax:
            return grid, other
    return None


def _alike(grid: Any, others: list[Any]) -> Axes:
    """The positions along which all of `others` are alike."""
    if any(other.ndim != grid.ndim for other in others):
        return ()
    return _positions((d for d in range(grid.ndim) if all(o.shape[d] == 1 for o in others)), grid)


def _swap_scale(equation: JaxprEqn, wiring: Wiring) -> str:
    """It takes in a centre and a shift, but no other scale: their product could overflow."""
    chain, earlier = [equation], wiring.before(_operands(equation)[0])
    if earlier and _by_channel(earlier, "sub") and _shared_positions([earlier, equation]):
        chain.insert(0, earlier)
    later = wiring.after(equation)
    found = _by_channel(later, "add")
    if later and found and found[0] is equation.outvars[0] and _shared_positions([*chain, later]):
        chain.append(later)

    names, positions = [step.primitive.name for step in chain], _shared_positions(chain)

    def run(x: jax.Array, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(names, arrays))
        # XLA, too, divides by a broadcast operand through its reciprocal.
        scale = given["mul"] if "mul" in given else 1 / jnp.asarray(given["div"])
        return _map(x, positions, scale, given.get("sub"), given.get("add"))

    wiring.replace(chain, run, [_operands(chain[0])[0], *(_operands(step)[1] for step in chain)])
    return "a scale for each channel"


def _outer_product(equation: JaxprEqn, wiring: Wiring) -> tuple[JaxprEqn, Axes, Axes] | None:
    """Flax's layer norm first multiplies a factor for each row by one for each channel."""
    if equation.primitive.name != "mul":
        return None
    grid, product = equation.outvars[0].aval, wiring.before(equation.invars[1])
    if not product or product.primitive.name != "mul":
        return None
    if any(factor.aval != grid for factor in equation.invars):
        return None
    rows, channels = (_alike(grid, [factor.aval]) for factor in product.invars)
    return (product, rows, channels) if _is_a_row(rows, grid) and channels else None


def _swap_two_scales(
    equation: JaxprEqn, wiring: Wiring, product: JaxprEqn, rows: Axes, channels: Axes
) -> str:
    grid, (of_rows, of_channels) = equation.outvars[0].aval, product.invars
    chain, operands = [product, equation], {"rows": of_rows, "channels": of_channels}
    x = equation.invars[0]
    earlier, later = wiring.before(x), wiring.after(equation)
    centred, shifted = _by_channel(earlier, "sub"), _by_channel(later, "add")
    if earlier and centred and _alike(grid, [centred[1].aval]) == rows:
        chain.insert(0, earlier)
        x, operands["centre"] = centred
    is_ours = shifted and shifted[0] is equation.outvars[0]
    if later and shifted and is_ours and _alike(grid, [shifted[1].aval]) == channels:
        chain.append(later)
        operands["shift"] = shifted[1]

    def run(x: jax.Array, *arrays: jax.Array) -> jax.Array:
        given = dict(zip(operands, arrays))
        centre, shift = given.get("centre"), given.get("shift")
        y = _map(_map(x, rows, given["rows"], centre), channels, given["channels"], shift=shift)
        # The slopes are faster so, but the values could overflow in that order.
        exact = (x if centre is None else x - centre) * (given["rows"] * given["channels"])
        return with_value(y, exact if shift is None else exact + shift)

    wiring.replace(chain, run, [x, *operands.values()])
    return "a scale for each position and each channel"


def _operands(equation: JaxprEqn) -> tuple[Any, Any]:
    operands = _by_channel(equation, equation.primitive.name)
    assert operands
    return operands


def _shared_positions(chain: list[JaxprEqn]) -> Axes:
    return _alike(chain[0].outvars[0].aval, [_operands(step)[1].aval for step in chain])


def _map(
    x: jax.Array,
    positions: Axes,
    scale: jax.Array,
    centre: jax.Array | None = None,
    shift: jax.Array | None = None,
) -> jax.Array:
    shape = [1 if dim in positions else n for dim, n in enumerate(x.shape)]
    centre = jnp.zeros(shape, x.dtype) if centre is None else jnp.broadcast_to(centre, shape)
    # A positive zero would change the sign of a negative one.
    shift = jnp.full(shape, -0.0, x.dtype) if shift is None else jnp.broadcast_to(shift, shape)
    return affine(shift, jnp.broadcast_to(scale, shape).astype(x.dtype), x, centre, positions)
