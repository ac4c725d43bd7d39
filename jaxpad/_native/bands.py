"""Pictures that are resampled by bands of weights: those of a ragged batch, and those of bytes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpad._arrays.bands import Bands
from jaxpad._arrays.dtypes import inexact
from jaxpad._native import seam
from jaxpad._plan.resampling import Resampling, merge_taps
from jaxpad._plan.stencil import result_dtype, result_shape

_ONE_COLUMN = Bands(np.zeros(1, np.int32), np.ones((1, 1), np.float32))


def item_bands(
    x: jax.Array, *tables: jax.Array, plans: Sequence[Resampling], transposed: bool
) -> jax.Array | None:
    if x.dtype.name not in (*seam.FLOATS, "uint8") or len(plans) > 2:
        return None
    y = jax.ShapeDtypeStruct(result_shape(x.shape, plans, transposed), inexact(x.dtype))
    return _call(x, y, list(map(Bands, tables[::2], tables[1::2])), plans, transposed)


def from_bytes(x: jax.Array, plans: Sequence[Any]) -> jax.Array | None:
    if len(plans) != 2:
        return None
    y = jax.ShapeDtypeStruct(result_shape(x.shape, plans), result_dtype(x.dtype, plans))
    return _call(x, y, list(map(_tabulate, plans)), plans, False)


def _tabulate(plan: Resampling) -> Bands:
    first, weights = merge_taps(*plan.taps(np.arange(plan.count)))
    return Bands(first.astype(np.int32), weights.astype(np.float32))


def _call(
    x: jax.Array, y: Any, bands: Sequence[Bands], plans: Sequence[Resampling], transposed: bool
) -> jax.Array:
    def picture(array: Any) -> seam.Buffer:
        outer, _, *sides, inner = seam.grid(array, [plan.axis for plan in plans]).axes
        return seam.Buffer(array, (outer, 1, *sides[:: 1 if len(plans) == 2 else -1], inner))

    arguments = {"x": picture(x)}
    for name, (first, weights) in zip(("rows", "columns"), [*bands, _ONE_COLUMN]):
        items, count = math.prod(first.shape[:-1]), first.shape[-1]
        arguments[f"first_{name}"] = seam.Buffer(first, (items, 1, 1, count, 1))
        arguments[f"weights_of_{name}"] = seam.Buffer(weights, (items, 1, 1, *weights.shape[-2:]))
    saturates = plans[0].to_bytes and plans[0].overshoots
    return seam.call(
        "bands", arguments, {"y": picture(y)}, transposed=transposed, saturates=saturates
    )[0]
