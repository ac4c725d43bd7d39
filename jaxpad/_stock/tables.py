"""Stencils that are read from a table: resampling and filters, and their transposes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, keep, merge_axes, take
from jaxpad._plan.fir import Fir
from jaxpad._plan.lengths import ceil_div, is_symbolic
from jaxpad._plan.stencil import Stencil, is_identity, only_copies
from jaxpad._plan.table import Table, is_too_long, tabulate
from jaxpad._plan.window import Window
from jaxpad._stock import frames
from jaxpad._stock.meshes import pin
from jaxpad._stock.readers import interleave
from jaxpad._stock.taps import combine_all, read_tap
from jaxpad._stock.target import Target


def apply(x: jax.Array, stencils: Sequence[Stencil], target: Target) -> jax.Array:
    return _apply(x, stencils, False, target)


def apply_transposed(y: jax.Array, stencils: Sequence[Stencil], target: Target) -> jax.Array:
    return _apply(y, stencils, True, target)


def _apply(
    x: jax.Array, stencils: Sequence[Stencil], transposed: bool, target: Target
) -> jax.Array:
    long: Any = [s for s in stencils if is_too_long(s, x.size) and not target.is_partitioned]
    for plan in long:
        x = frames.apply(x, plan, transposed)
    tables = [(s, tabulate(s, transposed)) for s in stencils if not (is_identity(s) or s in long)]
    has_gathered = False
    # Shrinking first keeps the arrays in between small.
    for stencil, table in sorted(tables, key=lambda pair: pair[1].count / pair[1].length):
        copies = only_copies(stencil) and not transposed
        band = _band(table, stencil, transposed, target) if target.is_partitioned else None
        if band:
            x = _from_slices(x, table, *band, copies)
        elif table.repeats > 1 and not is_symbolic(x.size) and x.size < 16 * table.length:
            x = _gather_frames(x, table, stencil.axis, copies)
        else:
            x = _gather(x, table, stencil.axis, copies)
        has_gathered |= not band
    # A grid that is split on one axis and gathered on another can mislead the next convolution.
    return pin(x, [stencil.axis for stencil in stencils], target) if has_gathered else x


def _gather_frames(x: jax.Array, table: Table, axis: int, copies: bool) -> jax.Array:
    """Cuts the repeating middle into frames. An index for each output would outweigh `x`."""
    tail = table.head + table.block
    block = table.part(table.head, tail)
    low, high = int(block.positions.min()), int(block.positions.max())
    cut = partial(lax.dynamic_slice_in_dim, x, slice_size=high - low + 1, axis=axis)
    middle = jax.vmap(cut, out_axes=x.ndim + axis)(low + table.advance * arange(table.repeats))
    middle = _gather(middle, replace(block, positions=block.positions - low), axis, copies)
    ends = table.part(0, table.head), table.part(tail, len(table.divisors))
    first, last = (_gather(x, end, axis, copies) for end in ends)
    return jnp.concatenate([first, merge_axes(middle, [axis - 1, axis]), last], axis)


def _weigh(values: jax.Array, weights: jax.Array) -> jax.Array:
    """A weight of zero is no tap, and lets no NaN through."""
    return keep(weights != 0, values * weights)


def _gather(x: jax.Array, table: Table, axis: int, copies: bool) -> jax.Array:
    rows, moved = table.locate(arange(table.count))
    columns = np.arange(len(table.positions)) - table.ends[table.rows]
    width = int(columns.max(initial=0)) + 1
    positions = _dense(table, columns, width, table.positions, np.int32)
    if copies:
        return take(x, take(positions[0], rows, 0) + moved, axis)
    weights = _dense(table, columns, width, table.weights, x.dtype)

    def one_tap(tap: int | jax.Array) -> jax.Array:
        values = take(x, take(positions[tap], rows, 0) + moved, axis)
        return _weigh(values, along(take(weights[tap], rows, 0), axis, x.ndim))

    if width <= 32:
        return combine_all(jnp.add, one_tap, [width], width)
    # Long filters go in parts, each of which reads no more than the input holds.
    part = min(max(table.length // table.count // 2, 8), width)

    def some_taps(index: jax.Array) -> jax.Array:
        chosen = index * part + arange(part)
        return jax.vmap(lambda tap: keep(tap < width, one_tap(jnp.minimum(tap, width - 1))))(
            chosen
        ).sum(0)

    return combine_all(jnp.add, some_taps, [ceil_div(width, part)], 1)


def _dense(
    table: Table, columns: np.ndarray, width: int, values: np.ndarray, dtype: np.dtype | type
) -> jax.Array:
    result = np.zeros((width, len(table.divisors)), dtype)
    result[columns, table.rows] = values
    return jnp.asarray(result)


def _band(
    table: Table, stencil: Stencil, transposed: bool, target: Target
) -> tuple[Window, int] | None:
    """If the taps keep close to a regular grid: a window over those of each block of outputs,
    and the number of outputs in a block."""
    common = math.gcd(table.count, table.length)
    phases, stride = table.count // common, table.length // common
    if isinstance(stencil, Fir):
        phases, stride = stencil.period[:: -1 if transposed else 1]
    if not len(table.positions) or table.advance * phases != table.block * stride:
        return None
    offsets = table.positions - table.outputs // phases * stride
    size = int(np.ptp(offsets)) + 1
    if size > min(target.unrolled, 2 * np.diff(table.ends).max() + 4):
        return None
    band = Window(stencil.axis, table.length, size, stride, before=-int(offsets.min()))
    return band.with_count(ceil_div(table.count, phases)), phases


def _from_slices(x: jax.Array, table: Table, band: Window, phases: int, copies: bool) -> jax.Array:
    axis = band.axis
    columns = table.positions - band.origins(table.outputs // phases)
    dtype = bool if copies else x.dtype
    weights = _dense(table, columns, band.size, table.weights, dtype)
    rows = table.locate(arange(band.count * phases))[0].reshape(band.count, phases)
    rows = lax.expand_dims(rows, [*range(x.ndim + axis), *range(x.ndim + axis + 2, x.ndim + 1)])

    total = None
    for tap in range(band.size):
        values = jnp.expand_dims(read_tap(x, [band], [tap], 0), axis)
        weight = take(weights[tap], rows, 0)
        if copies:
            total = jnp.where(weight, values, values if total is None else total)
        else:
            total = _weigh(values, weight) + (0 if total is None else total)
    assert total is not None
    if (band.count * phases, band.count * band.stride) == (table.count, table.length):
        return merge_axes(total, [axis - 1, axis])
    return interleave(total, axis, table.count)
