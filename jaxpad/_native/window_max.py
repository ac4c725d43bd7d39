"""The window maximum. Its tables hold taps' numbers in place of weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxpad._native import picking
from jaxpad._native.stencil import suits_tables, with_tables
from jaxpad._plan.regions import Regions, tap_dtype
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.table import Table, tabulate

# What a pass through memory costs, in taps.
_PASS = 12


def window_max(
    x: jax.Array, *, regions: Sequence[Regions], with_taps: bool
) -> list[jax.Array] | None:
    if not suits_tables(x, regions) or math.prod(r.size for r in regions) > picking.MOST_TAPS:
        return None
    return _search(x, regions, [x.dtype, tap_dtype(regions)][: 1 + with_taps], 1)


def _search(
    x: jax.Array, regions: Sequence[Regions], dtypes: list[np.dtype], scale: int
) -> list[jax.Array]:
    """Taps' numbers are multiplied by `scale`."""
    *others, last = regions
    outer_taps, rows = math.prod(r.size for r in others), math.prod(r.length / r.count for r in others)
    if others and rows * (last.size + _PASS) + outer_taps + _PASS < outer_taps * last.size:
        # Wide windows overlap, and go an axis at a time. The last is first, for the order of ties.
        x, *earlier = _search(x, [last], dtypes, scale)
        y, *numbers = _search(x, others, dtypes, 1)
        for own, inner in zip(numbers, earlier):
            numbers = [own * (last.size * scale) + picking.pick(inner, own, regions=others)]
        return [y, *numbers]
    tables = [
        _numbered(r, scale * math.prod(later.size for later in regions[i + 1 :]))
        for i, r in enumerate(regions)
    ]
    shape = result_shape(x.shape, regions)
    return with_tables("window_max", x, [r.axis for r in regions], tables, shape, dtypes)


def _numbered(regions: Regions, scale: int) -> Table:
    table = tabulate(regions)
    taps = (table.positions - regions.origins(table.outputs)) // regions.dilation
    return replace(table, weights=taps * scale)
