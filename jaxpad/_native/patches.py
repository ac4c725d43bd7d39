"""Unfold and fold, as a stencil along the flattened spatial axes."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxpad._native import seam
from jaxpad._native.stencil import with_tables
from jaxpad._plan.patches import folded_shape, unfolded_shape
from jaxpad._plan.table import from_taps
from jaxpad._plan.window import Window

# The table has a row for each tap of each window, and is read on every call. It pays only when
# it serves many items or channels.
_FEWEST_USES = 32


def unfold(x: jax.Array, *, windows: Sequence[Window], taps_first: bool) -> jax.Array | None:
    return _apply(x, unfolded_shape(x.shape, windows, taps_first), windows, taps_first, False)


def fold(patches: jax.Array, *, windows: Sequence[Window], taps_first: bool) -> jax.Array | None:
    return _apply(patches, folded_shape(patches.shape, windows), windows, taps_first, True)


def _apply(
    x: jax.Array, shape: tuple[int, ...], windows: Sequence[Window], taps_first: bool, folds: bool
) -> jax.Array | None:
    rank, rows = len(windows), math.prod(w.count * w.size for w in windows)
    result = jax.ShapeDtypeStruct(shape, x.dtype)
    outer, *_, inner = seam.grid(result if folds else x, [w.axis for w in windows]).axes
    length = math.prod(w.length for w in windows)
    if x.dtype.name not in seam.FLOATS or outer * inner < _FEWEST_USES or rows + length > 2**22:
        return None
    flat, inside = np.zeros((), int), np.ones((), bool)
    for window in windows:
        positions, exists = window.taps(np.arange(window.count))
        flat = np.add.outer(flat * window.length, positions)
        inside = np.logical_and.outer(inside, exists)
    counts, taps = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    order = (*taps, *counts) if taps_first else (*counts, *taps)
    table = from_taps(length, *(a.transpose(order).reshape(rows, 1) for a in (flat, inside)))
    table = table.transposed() if folds else table
    flattened = seam.Buffer(x, (outer, 1, 1, table.length, inner))
    return with_tables("stencil", flattened, [table], {"y": result})[0]
