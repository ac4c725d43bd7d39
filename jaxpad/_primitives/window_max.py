"""The maximum of each region and, when asked, the number of the tap where it is."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import window_max as native
from jaxpad._plan.regions import Regions, tap_dtype
from jaxpad._plan.stencil import result_shape
from jaxpad._primitives.picking import pick
from jaxpad._primitives.rules import define, like
from jaxpad._stock import window_max as stock


def window_max(x: jax.Array, regions: Sequence[Regions]) -> jax.Array:
    return search(x, regions, with_taps=False)[0]


def window_max_with_taps(x: jax.Array, regions: Sequence[Regions]) -> list[jax.Array]:
    """The winner is a region's last NaN, or else its first maximum, and never padding."""
    return search(x, regions, with_taps=True)


def search(x: jax.Array, regions: Sequence[Regions], with_taps: bool) -> list[jax.Array]:
    return _window_max_p.bind(x, regions=tuple(regions), with_taps=with_taps)


def _result_type(x: Any, *, regions: tuple[Regions, ...], with_taps: bool) -> list[Any]:
    shape = result_shape(x.shape, regions)
    return [like(x, shape), like(x, shape, tap_dtype(regions))][: 1 + with_taps]


def _jvp(primals: Any, tangents: Any, *, regions: tuple[Regions, ...], with_taps: bool) -> Any:
    y, numbers = window_max_with_taps(primals[0], regions)
    tangent = pick(ad.instantiate_zeros(tangents[0]), numbers, regions)
    return with_tangents(y, numbers, tangent, with_taps)


def with_tangents(y: jax.Array, numbers: jax.Array, tangent: jax.Array, with_taps: bool) -> Any:
    no_tangent = ad.Zero(jax.typeof(numbers).to_tangent_aval())
    return [y, numbers][: 1 + with_taps], [tangent, no_tangent][: 1 + with_taps]


_window_max_p = define(
    "window_max", _result_type, stock.window_max, native.window_max, multiple_results=True
)
ad.primitive_jvps[_window_max_p] = _jvp
