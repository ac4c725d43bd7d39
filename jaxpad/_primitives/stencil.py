"""Per axis, each output is a short weighted sum of inputs. Its transpose is a stencil too."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.interpreters import ad

from jaxpad._native import stencil as native
from jaxpad._plan.stencil import Stencil, result_dtype, result_shape
from jaxpad._primitives.rules import bind, define, like
from jaxpad._stock import stencil as stock


def stencil(x: jax.Array, stencils: Iterable[Stencil], transposed: bool = False) -> jax.Array:
    """`stencils` are on neighbouring axes. Half precision is summed in float32."""
    return bind(_stencil_p, x, stencils=tuple(stencils), transposed=transposed)


def _result_type(x: Any, *, stencils: tuple[Stencil, ...], transposed: bool) -> Any:
    return like(x, result_shape(x.shape, stencils, transposed), result_dtype(x.dtype, stencils))


def _transpose(y: Any, _: Any, *, stencils: tuple[Stencil, ...], transposed: bool) -> list[Any]:
    return [stencil(y, stencils, not transposed)]


_stencil_p = define("stencil", _result_type, stock.stencil, native.stencil)
ad.deflinear2(_stencil_p, _transpose)
