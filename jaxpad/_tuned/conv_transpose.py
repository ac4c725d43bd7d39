"""Transposed convolution as one matrix product and an overlap-add."""

import math
from collections.abc import Sequence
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
from jaxpad._tuned.isolation import isolated
from jaxpad._tuned.taps import fold

# The product holds a patch per input. It may be this many times as large as input plus output.
PATCH_BUDGET = 4.5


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
    x, weights = x.astype(wide), weights.astype(wide)
    run = partial(_in_parts, windows=windows, precision=precision)
    # Isolation keeps the forward and the backward patches from being held at the same time. It
    # would double the time of a depthwise gradient.
    return run(x, weights) if _is_depthwise(weights) else isolated(run, x, weights)


def suits(windows: Sequence[Window], groups: int) -> bool:
    """Without strides or groups this is an ordinary convolution, which XLA runs well."""
    return groups > 1 or any(w.stride > 1 for w in windows) or _overlap(windows) <= PATCH_BUDGET


def _is_depthwise(weights: jax.Array) -> bool:
    groups, inputs, _ = weights.shape[-3:]
    return groups > 1 and inputs == 1


def _overlap(windows: Sequence[Window]) -> float:
    """How many times as large as the output the patches are."""
    return math.prod(max(w.count * w.size / w.span, 1) for w in windows)


def _fits(windows: Sequence[Window], weights: jax.Array) -> bool:
    inputs, outputs = weights.shape[-2:]
    input_share = inputs / outputs * math.prod(w.count / w.span for w in windows)
    return _overlap(windows) <= PATCH_BUDGET * (1 + input_share)


def _in_parts(
    x: jax.Array, weights: jax.Array, windows: tuple[Window, ...], precision: lax.PrecisionLike
) -> jax.Array:
    """Loops over slices of a kernel whose patches would not fit the memory bound at once."""
    if _fits(windows, weights):
        return _at_once(x, weights, windows, precision)

    index, whole = max(enumerate(windows), key=lambda item: _overlap(item[1:]))
    for size in (n for n in range(whole.size // 2, 0, -1) if whole.size % n == 0):
        span = (whole.count - 1) * whole.stride + (size - 1) * whole.dilation + 1
        part = Window(whole.axis, span, size, whole.stride, whole.dilation)
        part_windows = (*windows[:index], part, *windows[index + 1 :])
        if _fits(part_windows, weights) or _overlap([part]) == 1:
            break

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
    if groups > 1 and inputs > 1:
        one_group = partial(_at_once, windows=windows, precision=precision)
        grouped = x.reshape(*x.shape[:-1], groups, inputs)
        y = jax.vmap(one_group, (-2, -4), -2)(grouped, jnp.expand_dims(weights, -3))
        return lax.collapse(y, y.ndim - 2)

    # One axis of rows spares the kernel's gradient a transposed copy of the patches.
    rows = lax.collapse(x, max(x.ndim - len(windows) - 2, 0), x.ndim - 1)
    matrix = jnp.moveaxis(weights, -2, 0)
    if _is_depthwise(weights):  # There is nothing to sum over.
        scales = matrix.reshape(*(1,) * (rows.ndim - 1), -1, groups * outputs)
        patches = jnp.repeat(rows[..., None, :], outputs, -1) * scales
    else:
        patches = jnp.tensordot(rows, matrix.reshape(inputs, -1), 1, precision=precision)
    source = (*(w.count for w in windows), *sizes, groups * outputs)
    target = (*(w.length for w in windows), groups * outputs)
    overlap_add = LinearMap(
        partial(_overlap_add, windows), partial(_unfold, windows), source, target
    )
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
