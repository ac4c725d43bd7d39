"""Transposed convolution as one matrix product and an overlap-add."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._engine.dtypes import accumulator
from jaxpad._engine.indexing import all_of, grid, pad_axes, take
from jaxpad._engine.linear import LinearMap
from jaxpad._engine.positions import Index, all_tap_positions, readers
from jaxpad._geometry.layout import with_lengths
from jaxpad._geometry.window import Window
from jaxpad._tuned.taps import fold

# The product holds a patch per input, so it is this many times as large as the output.
MAX_OVERLAP = 4


def conv_transpose(
    x: jax.Array,
    weights: jax.Array,
    *,
    windows: tuple[Window, ...],
    precision: lax.PrecisionLike,
    dtype: np.dtype,
) -> jax.Array:
    """`x` has its channels last, and `weights` is (*window, groups, in / groups, out / groups)."""
    wide = accumulator(dtype)
    return _in_parts(x.astype(wide), weights.astype(wide), windows, precision)


def overlap(windows: Sequence[Window]) -> float:
    return math.prod(max(w.size / w.stride, 1) for w in windows)


def _in_parts(
    x: jax.Array, weights: jax.Array, windows: tuple[Window, ...], precision: lax.PrecisionLike
) -> jax.Array:
    """Loops over slices of a kernel whose patches would not fit the memory bound at once."""
    if overlap(windows) <= MAX_OVERLAP:
        return _at_once(x, weights, windows, precision)

    index, whole = max(enumerate(windows), key=lambda item: overlap(item[1:]))
    room = whole.size * MAX_OVERLAP / overlap(windows)
    size = max(n for n in range(1, max(int(room), whole.stride) + 1) if whole.size % n == 0)
    part = Window(whole.axis, 0, size, whole.stride, whole.dilation).with_count(whole.count)
    part = replace(part, length=part.span, after=0)
    part_windows = (*windows[:index], part, *windows[index + 1 :])

    def add_part(total: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        taps = lax.dynamic_slice_in_dim(weights, start, size, index)
        y = _in_parts(x, taps, part_windows, precision)
        y += lax.dynamic_slice_in_dim(total, start * whole.dilation, part.length, whole.axis)
        return lax.dynamic_update_slice_in_dim(total, y, start * whole.dilation, whole.axis), None

    first = _in_parts(x, lax.slice_in_dim(weights, 0, size, axis=index), part_windows, precision)
    total = pad_axes(first, 0, {whole.axis: (0, whole.span - part.length)})
    total, _ = lax.scan(add_part, total, jnp.arange(size, whole.size, size, dtype=jnp.int32))
    total = pad_axes(total, 0, {whole.axis: (0, max(-whole.after, 0))})
    return lax.slice_in_dim(total, whole.before, whole.before + whole.length, axis=whole.axis)


def _at_once(
    x: jax.Array, weights: jax.Array, windows: tuple[Window, ...], precision: lax.PrecisionLike
) -> jax.Array:
    *sizes, groups, inputs, outputs = weights.shape
    taps = math.prod(sizes)
    patches = jnp.einsum(
        "...gi,tgio->...tgo",
        x.reshape(*x.shape[:-1], groups, inputs),
        weights.reshape(taps, groups, inputs, outputs),
        precision=precision,
    )
    source = (*(w.count for w in windows), *sizes, groups * outputs)
    target = (*(w.length for w in windows), groups * outputs)
    overlap_add = LinearMap(partial(_overlap_add, windows), partial(_unfold, windows), source, target)
    return overlap_add(patches.reshape(*x.shape[: -len(windows) - 1], *source))


def _overlap_add(windows: Sequence[Window], patches: jax.Array) -> jax.Array:
    """From (..., *counts, *sizes, channels) to (..., *lengths, channels)."""

    def layer(*layers: Index) -> jax.Array:
        cells, taps, hits = map(grid, zip(*map(readers, windows, layers)))
        return _where(all_of(hits), take(patches, cells + taps, -2 * len(windows) - 1))

    return fold(jnp.add, layer, [w.depth for w in windows])


def _unfold(windows: Sequence[Window], y: jax.Array) -> jax.Array:
    rank = len(windows)
    positions, inside = [], []
    for i, window in enumerate(windows):
        shape = with_lengths((1,) * 2 * rank, [(i, window.count), (rank + i, window.size)])
        position, exists = all_tap_positions(window)
        positions.append(position.reshape(shape))
        inside.append(exists.reshape(shape))
    return _where(all_of(inside), take(y, positions, -rank - 1))


def _where(keep: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.where(jnp.broadcast_to(keep[..., None], rows.shape), rows, jnp.zeros((), rows.dtype))
