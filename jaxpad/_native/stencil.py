"""The stencil, as tables for the kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxpad._native import library
from jaxpad._plan.border import Border
from jaxpad._plan.regions import Mean
from jaxpad._plan.stencil import Stencil, result_shape
from jaxpad._plan.table import Table, from_taps, stored_size, tabulate

# The kernel keeps a running sum, which drifts if it is long.
_MOST_TAPS = 512
# Past this many taps, a table must be small beside the array.
_SMALL_TABLE = 2**18
_IDENTITY = from_taps(1, np.zeros((1, 1), int), np.ones((1, 1)))


def stencil(x: jax.Array, *, stencils: Sequence[Stencil], transposed: bool) -> jax.Array | None:
    if not suits_tables(x, stencils):
        return None
    tables = [tabulate(s, transposed) for s in stencils]
    if any(np.diff(table.ends).max() > _MOST_TAPS for table in tables):
        return None
    shape = result_shape(x.shape, stencils, transposed)
    return with_tables("stencil", x, [s.axis for s in stencils], tables, shape, [x.dtype])[0]


def suits_tables(x: jax.Array, stencils: Sequence[Stencil]) -> bool:
    def is_short(s: Stencil) -> bool:
        taps = 1 if isinstance(s, Border) else (s.regions if isinstance(s, Mean) else s).size
        entries = stored_size(s, taps)
        return taps <= _MOST_TAPS and entries <= min(max(_SMALL_TABLE, 8 * x.size), 2**31 - 1)

    is_served = x.dtype.name in library.FLOATS and len(stencils) <= library.RANK
    return is_served and all(map(is_short, stencils))


def with_tables(
    name: str,
    x: jax.Array,
    axes: Sequence[int],
    tables: Sequence[Table],
    shape: Sequence[int],
    dtypes: Sequence[Any],
) -> list[jax.Array]:
    # A maximum adds up its weights, where a stencil multiplies them.
    identity = replace(_IDENTITY, weights=np.array([name == "stencil"]))
    tables = [identity] * (library.RANK - len(tables)) + list(tables)
    parts = [
        part.astype(dtype)
        for t in tables
        for part, dtype in zip((t.ends, t.positions, t.weights, t.divisors), "iiff")
    ]
    results = library.call(
        name,
        [jax.ShapeDtypeStruct(library.five_axes(shape, axes), dtype) for dtype in dtypes],
        x.reshape(library.five_axes(x.shape, axes)),
        *parts,
        repetition=np.array([(t.head, t.block, t.repeats, t.advance) for t in tables], "i8").ravel(),
    )
    return [result.reshape(shape) for result in results]
