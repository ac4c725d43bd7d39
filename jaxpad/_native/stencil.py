"""The stencil, as tables for the kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import numpy as np

from jaxpad._native import bands, seam
from jaxpad._plan.border import Border
from jaxpad._plan.regions import Mean
from jaxpad._plan.stencil import Stencil, reads_bytes, result_shape
from jaxpad._plan.table import Table, from_taps, is_too_long, stored_size, tabulate

# The kernel keeps a running sum, which drifts if it is long.
_MOST_TAPS = 512
# Past this many taps, a table must be small beside the array.
_SMALL_TABLE = 2**18
_IDENTITY = from_taps(1, np.zeros((1, 1), int), np.ones((1, 1)))


def stencil(x: jax.Array, *, stencils: Sequence[Stencil], transposed: bool) -> jax.Array | None:
    if any(is_too_long(s, x.size) for s in stencils):
        return None
    if reads_bytes(x.dtype, stencils):
        return bands.from_bytes(x, stencils)
    if not suits_tables(x, stencils):
        return None
    tables = [tabulate(s, transposed) for s in stencils]
    if any(np.diff(table.ends).max() > _MOST_TAPS for table in tables):
        return None
    result = jax.ShapeDtypeStruct(result_shape(x.shape, stencils, transposed), x.dtype)
    return with_tables("stencil", seam.grid(x, [s.axis for s in stencils]), tables, {"y": result})[
        0
    ]


def suits_tables(x: jax.Array, stencils: Sequence[Stencil]) -> bool:
    def is_short(s: Stencil) -> bool:
        taps = 1 if isinstance(s, Border) else (s.regions if isinstance(s, Mean) else s).size
        entries = stored_size(s, taps)
        return taps <= _MOST_TAPS and entries <= min(max(_SMALL_TABLE, 8 * x.size), 2**31 - 1)

    is_served = x.dtype.name in seam.FLOATS and len(stencils) <= seam.RANK
    return is_served and all(map(is_short, stencils))


def with_tables(
    name: str,
    x: seam.Buffer,
    tables: Sequence[Table],
    results: Mapping[str, jax.ShapeDtypeStruct],
    identity_weight: int = 1,
) -> list[jax.Array]:
    """`identity_weight` is that of the one tap on an axis that `x` lacks."""
    by_axis = seam.per_axis(tables, replace(_IDENTITY, weights=np.array([identity_weight])))
    words = np.concatenate(
        [
            part.astype(dtype).view(np.int32)
            for t in by_axis.values()
            for part, dtype in zip((t.ends, t.positions, t.weights, t.divisors), "iiff")
        ]
    )
    resized = (x.axes[0], *(table.count for table in by_axis.values()), x.axes[-1])
    return seam.call(
        name,
        {"words": seam.flat(words), "x": x},
        {key: seam.Buffer(result, resized) for key, result in results.items()},
        tables={axis: _describe(table) for axis, table in by_axis.items()},
    )


def _describe(table: Table) -> dict[str, int]:
    repetition = {name: getattr(table, name) for name in ("head", "block", "repeats", "advance")}
    return {"rows": len(table.divisors), "taps": len(table.positions), **repetition}
