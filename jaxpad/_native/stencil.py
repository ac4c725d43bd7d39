"""The stencil, as tables for the kernel."""

from collections.abc import Sequence
from dataclasses import replace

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
    axes, result = [s.axis for s in stencils], jax.ShapeDtypeStruct(shape, x.dtype)
    return with_tables("stencil", x, library.five_axes(x.shape, axes), tables, [result])[0]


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
    grid: Sequence[int],
    tables: Sequence[Table],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[jax.Array]:
    """`grid` is the five axes of `x`."""
    # A maximum adds up its weights, where a stencil multiplies them.
    identity = replace(_IDENTITY, weights=np.array([name == "stencil"]))
    tables = [identity] * (library.RANK - len(tables)) + list(tables)
    words = np.concatenate(
        [
            part.astype(dtype).view(np.int32)
            for t in tables
            for part, dtype in zip((t.ends, t.positions, t.weights, t.divisors), "iiff")
        ]
    )
    resized = (grid[0], *(table.count for table in tables), grid[-1])
    shapes = [(1, 1, 1, 1, len(words)), grid, *[resized] * len(results)]
    plan = [
        (len(t.divisors), len(t.positions), t.head, t.block, t.repeats, t.advance) for t in tables
    ]
    return library.call(name, [words, x], results, shapes, plan)
