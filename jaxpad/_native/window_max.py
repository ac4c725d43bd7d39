"""The window maximum. Its tables hold taps' numbers in place of weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxpad._native import seam
from jaxpad._native.picking import describe, pick
from jaxpad._native.stencil import suits_tables, with_tables
from jaxpad._plan.regions import Regions, tap_dtype
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.table import Table, tabulate
from jaxpad._plan.window import Window

_PASS = 12  # What a pass through memory costs, in taps.
_MOST_TAPS = 2**18  # Numbers travel as floats, and `pick` lists every tap.


def window_max(
    x: jax.Array, *, regions: Sequence[Regions], with_taps: bool
) -> list[jax.Array] | None:
    if x.dtype.name not in seam.FLOATS or len(regions) > seam.RANK:
        return None
    dtypes = [x.dtype, tap_dtype(regions)][: 1 + with_taps]
    if all(isinstance(r, Window) and r.is_global for r in regions):
        size = math.prod(r.size for r in regions)
        return _long(x, regions, Window(0, size, size), dtypes)
    if math.prod(r.size for r in regions[:-1]) > _MOST_TAPS:
        return None
    return _search(x, regions, dtypes)


def _search(x: jax.Array, regions: Sequence[Regions], dtypes: list[np.dtype]) -> list[jax.Array]:
    *others, last = regions
    inner, outer_taps = (
        math.prod(x.shape[x.ndim + last.axis + 1 :]),
        math.prod(r.size for r in others),
    )
    is_long = not suits_tables(x, regions) or (
        inner <= 8 and inner * last.size >= 128 * last.dilation
    )
    if is_long and not others:
        return _long(x, regions, last, dtypes)
    rows = math.prod(r.length / r.count for r in others)
    overlaps = rows * (last.size + _PASS) + outer_taps + _PASS < outer_taps * last.size
    if others and (is_long or overlaps or outer_taps * last.size > _MOST_TAPS):
        # An axis at a time. The last is first, for the order of ties.
        x, *earlier = _search(x, [last], dtypes)
        y, *numbers = _search(x, others, dtypes)
        return [y, *(a * last.size + pick(b, a, regions=others) for a, b in zip(numbers, earlier))]
    tables = [
        _numbered(r, math.prod(later.size for later in regions[i + 1 :]))
        for i, r in enumerate(regions)
    ]
    shape, grid = result_shape(x.shape, regions), seam.grid(x, [r.axis for r in regions])
    results = {key: jax.ShapeDtypeStruct(shape, t) for key, t in zip(("y", "numbers"), dtypes)}
    return with_tables("window_max", grid, tables, results, identity_weight=0)  # They add up.


def _long(
    x: jax.Array, regions: Sequence[Regions], flattened: Regions, dtypes: list[np.dtype]
) -> list[jax.Array]:
    shape, axes = result_shape(x.shape, regions), [r.axis for r in regions]
    y, numbers = (seam.grid(jax.ShapeDtypeStruct(shape, t), axes) for t in (x.dtype, np.int32))
    arguments, results = {"x": seam.grid(x, axes)}, {"y": y, "numbers": numbers}
    found = seam.call("long_max", arguments, results, regions=describe(flattened))
    return [array.astype(dtype) for array, dtype in zip(found, dtypes)]


def _numbered(regions: Regions, scale: int) -> Table:
    table = tabulate(regions)
    taps = (table.positions - regions.origins(table.outputs)) // regions.dilation
    return replace(table, weights=taps * scale)
