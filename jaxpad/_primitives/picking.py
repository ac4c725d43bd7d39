"""Reading at, or adding onto, one numbered tap of each region. Each is the other's transpose."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import picking as native
from jaxpad._plan.regions import Anywhere, Regions
from jaxpad._plan.stencil import result_shape
from jaxpad._primitives.rules import bind, define, like
from jaxpad._stock import picking as stock


def pick(x: jax.Array, numbers: jax.Array, regions: Sequence[Regions | Anywhere]) -> jax.Array:
    """A number out of range reads 0."""
    return bind(_pick_p, x, numbers, regions=tuple(regions))


def place(y: jax.Array, numbers: jax.Array, regions: Sequence[Regions | Anywhere]) -> jax.Array:
    """A number out of range adds nothing."""
    return bind(_place_p, y, numbers, regions=tuple(regions))


def last_writers(numbers: jax.Array, regions: Sequence[Anywhere]) -> jax.Array:
    """Turns to -1 each number that is out of range, or that comes again later in its channel."""
    return _last_writers_p.bind(numbers, regions=tuple(regions))


def _result_type(transposed: bool, x: Any, *_: Any, regions: Any) -> Any:
    return like(x, result_shape(x.shape, regions, transposed))


def _transpose(other: Callable[..., jax.Array], y: Any, _: Any, numbers: Any, regions: Any) -> Any:
    return None if isinstance(y, ad.Zero) else other(y, numbers, regions), None


_pick_p = define("pick", partial(_result_type, False), stock.pick, native.pick)
_place_p = define("place", partial(_result_type, True), stock.place, native.place)
_last_writers_p = define(
    "last_writers", partial(_result_type, False), stock.last_writers, native.last_writers
)
ad.defjvp(_pick_p, lambda tangent, _, numbers, regions: pick(tangent, numbers, regions), None)
ad.defjvp(_place_p, lambda tangent, _, numbers, regions: place(tangent, numbers, regions), None)
ad.defjvp(_last_writers_p, None)
ad.primitive_transposes[_pick_p] = partial(_transpose, place)
ad.primitive_transposes[_place_p] = partial(_transpose, pick)
