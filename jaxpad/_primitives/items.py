"""The stencil and the window maximum for a ragged batch. `sizes` are within the array."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import items as native
from jaxpad._plan.items import ItemPlan, ItemWindows
from jaxpad._plan.regions import tap_dtype
from jaxpad._plan.stencil import result_shape
from jaxpad._primitives.picking import pick
from jaxpad._primitives.rules import bind, define, like
from jaxpad._primitives.stencil import stencil
from jaxpad._primitives.window_max import search, with_tangents
from jaxpad._stock import items as stock


def item_stencil(
    x: jax.Array, sizes: jax.Array, plans: Sequence[ItemPlan], transposed: bool = False
) -> jax.Array:
    return bind(_item_stencil_p, x, sizes, plans=tuple(plans), transposed=transposed)


def item_max(x: jax.Array, sizes: jax.Array, plans: Sequence[ItemWindows], with_taps: bool) -> Any:
    """Taps are numbered in the plans' covers."""
    return bind(_item_max_p, x, sizes, plans=tuple(plans), with_taps=with_taps)


def _stencil_type(x: Any, _: Any, *, plans: Any, transposed: bool) -> Any:
    return like(x, result_shape(x.shape, plans, transposed))


def _transpose(y: Any, _: Any, sizes: Any, *, plans: Any, transposed: bool) -> Any:
    return None if isinstance(y, ad.Zero) else item_stencil(y, sizes, plans, not transposed), None


def _max_type(x: Any, _: Any, *, plans: Any, with_taps: bool) -> list[Any]:
    shape = result_shape(x.shape, plans)
    return [like(x, shape), like(x, shape, tap_dtype([p.cover for p in plans]))][: 1 + with_taps]


def _max_jvp(primals: Any, tangents: Any, *, plans: Any, with_taps: bool) -> Any:
    y, numbers = item_max(primals[0], primals[1], plans, True)
    tangent = pick(ad.instantiate_zeros(tangents[0]), numbers, [plan.cover for plan in plans])
    return with_tangents(y, numbers, tangent, with_taps)


_item_stencil_p = define(
    "item_stencil", _stencil_type, partial(stock.item_stencil, stencil), native.item_stencil
)
ad.defjvp(_item_stencil_p, lambda t, _, sizes, **plan: item_stencil(t, sizes, **plan), None)
ad.primitive_transposes[_item_stencil_p] = _transpose

_item_max_p = define(
    "item_max", _max_type, partial(stock.item_max, search), native.item_max, multiple_results=True
)
ad.primitive_jvps[_item_max_p] = _max_jvp
