"""Resampling with weights of each item's own. It is linear, and the weights have no gradient."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._arrays.bands import Bands
from jaxpad._arrays.dtypes import inexact
from jaxpad._native import bands as native
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import result_shape
from jaxpad._primitives.rules import bind, define, like
from jaxpad._stock import bands as stock


def item_bands(x: jax.Array, bands: Sequence[Bands], plans: Sequence[Resampling]) -> jax.Array:
    """`x` holds floats, or uint8, which gives float32. Of the plans, only the lengths count."""
    return bind(_item_bands_p, x, *jax.tree.leaves(bands), plans=tuple(plans), transposed=False)


def _result_type(x: Any, *_: Any, plans: Any, transposed: bool) -> Any:
    return like(x, result_shape(x.shape, plans, transposed), inexact(x.dtype))


def _jvp(primals: Any, tangents: Any, **plan: Any) -> Any:
    y = bind(_item_bands_p, *primals, **plan)
    if isinstance(tangents[0], ad.Zero):
        return y, ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, bind(_item_bands_p, tangents[0], *primals[1:], **plan)


def _transpose(y: Any, _: Any, *tables: Any, plans: Any, transposed: bool) -> Any:
    if isinstance(y, ad.Zero):
        return [None] * (1 + len(tables))
    return [bind(_item_bands_p, y, *tables, plans=plans, transposed=not transposed)] + [None] * len(
        tables
    )


_item_bands_p = define("item_bands", _result_type, stock.item_bands, native.item_bands)
ad.primitive_jvps[_item_bands_p] = _jvp
ad.primitive_transposes[_item_bands_p] = _transpose
