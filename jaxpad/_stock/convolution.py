"""The three convolutions: on lax's, or as matrix products with patches."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import pad_axes
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.convolution import Convolution, context, with_context
from jaxpad._plan.lengths import is_symbolic
from jaxpad._stock.patches import fold, unfold
from jaxpad._stock.taps import transposed
from jaxpad._stock.target import Target

# Patches may be this many times as large as the fine grid.
_MOST_OVERLAP = 16


def upsample(x: jax.Array, kernel: jax.Array, *, plan: Convolution, target: Target) -> jax.Array:
    axis = plan.layout(x.shape).channel_axis
    y = _upsample(jnp.moveaxis(x, axis, -1), kernel, plan.channels_last, target)
    return jnp.moveaxis(y, -1, axis)


def downsample(y: jax.Array, kernel: jax.Array, *, plan: Convolution, target: Target) -> jax.Array:
    axis = plan.layout(y.shape).channel_axis
    x = _downsample(jnp.moveaxis(y, axis, -1), kernel, plan.channels_last, target)
    return jnp.moveaxis(x, -1, axis)


def kernel_gradient(x: jax.Array, y: jax.Array, *, plan: Convolution, target: Target) -> jax.Array:
    x, y = (jnp.moveaxis(grid, plan.layout(x.shape).channel_axis, -1) for grid in (x, y))
    return _kernel_gradient(x, y, plan.channels_last, target)


def _upsample(x: jax.Array, kernel: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    if _suits_lax(x, plan, target):
        return _lax_upsample(x, kernel, plan)
    # As in lax, every output meets all of its taps, with zeros past the ends of `x`.
    x = pad_axes(x, 0, {w.axis: context(w) for w in plan.windows})
    weights = to_weights(kernel, plan.groups, plan.transpose_kernel)
    patches = _product("...gi,tgio->...tgo", _grouped(x, plan), _flat_taps(weights), plan)
    patches = patches.reshape(*x.shape[:-1], *weights.shape[:-3], plan.channels(kernel.shape)[1])
    windows = [with_context(w) for w in plan.windows]
    return fold(patches, windows=windows, taps_first=False, target=target).astype(x.dtype)


def _downsample(y: jax.Array, kernel: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    weights = to_weights(kernel, plan.groups, plan.transpose_kernel)
    if _suits_lax(y, plan, target):
        return _lax_downsample(y, weights, plan)
    x = _product("...tgo,tgio->...gi", _patches(y, plan, target), _flat_taps(weights), plan)
    return lax.collapse(x, x.ndim - 2).astype(y.dtype)


def _kernel_gradient(x: jax.Array, y: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    sizes, groups = [w.size for w in plan.windows], plan.groups
    shape = (*sizes, groups, x.shape[-1] // groups, y.shape[-1] // groups)
    if _suits_lax(x, plan, target):
        weights = transposed(lambda weights: _lax_downsample(y, weights, plan), shape, x)
    else:
        weights = _product("...gi,...tgo->tgio", _grouped(x, plan), _patches(y, plan, target), plan)
    return from_weights(weights.reshape(shape).astype(x.dtype), plan.transpose_kernel)


def to_weights(kernel: jax.Array, groups: int, transpose_kernel: bool) -> jax.Array:
    """(*window, groups, in / groups, out / groups), where tap t lands t · dilation further on."""
    split = kernel.reshape(*kernel.shape[:-1], groups, kernel.shape[-1] // groups)
    if transpose_kernel:
        return jnp.moveaxis(split, -3, -1)
    return jnp.flip(split, range(kernel.ndim - 2)).swapaxes(-3, -2)


def from_weights(weights: jax.Array, transpose_kernel: bool) -> jax.Array:
    if transpose_kernel:
        split = jnp.moveaxis(weights, -1, -3)
    else:
        split = jnp.flip(weights, range(weights.ndim - 3)).swapaxes(-3, -2)
    return lax.collapse(split, split.ndim - 2)


def _suits_lax(x: jax.Array, plan: Convolution, target: Target) -> bool:
    windows = plan.windows
    if not jnp.issubdtype(x.dtype, jnp.floating) or plan.is_split:
        return False  # cuDNN has no others, and lax's kernel gradient would gather the grid.
    if is_symbolic(*(w.length for w in windows)):
        return True
    if target.is_partitioned and 1 < plan.groups < x.shape[-1]:
        return False  # Unless it is depthwise, a convolution with groups can gather a split batch.
    if target.platform != "cpu":
        return len(windows) <= 3
    # On a CPU, lax multiplies every stuffed zero, and is slower still with groups. On a mesh, the
    # partitioner can double its kernel gradient.
    if target.is_partitioned or plan.groups > 1:
        return False
    overlap = math.prod(w.count * w.size / w.length for w in windows)
    return overlap > (_MOST_OVERLAP if any(w.stride > 1 for w in windows) else 4)


def _product(subscripts: str, a: jax.Array, b: jax.Array, plan: Convolution) -> jax.Array:
    wide = accumulator(a.dtype)
    return jnp.einsum(subscripts, a.astype(wide), b.astype(wide), precision=plan.precision)


def _grouped(x: jax.Array, plan: Convolution) -> jax.Array:
    return x.reshape(*x.shape[:-1], plan.groups, x.shape[-1] // plan.groups)


def _flat_taps(weights: jax.Array) -> jax.Array:
    return lax.collapse(weights, 0, weights.ndim - 3)


def _patches(y: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    patches = unfold(y, windows=plan.windows, taps_first=False, target=target)
    return _grouped(lax.collapse(patches, y.ndim - 1, patches.ndim - 1), plan)


def _lax_upsample(x: jax.Array, kernel: jax.Array, plan: Convolution) -> jax.Array:
    windows = plan.windows
    weights = to_weights(kernel, plan.groups, plan.transpose_kernel).swapaxes(-3, -2)
    # XLA calls cuDNN's backward-input kernel only if the convolution reads straight from a flip.
    weights = lax.optimization_barrier(lax.collapse(weights, weights.ndim - 2))
    return _convolve(
        x,
        jnp.flip(weights, range(len(windows))),
        plan,
        window_strides=(1,) * len(windows),
        padding=[(w.extent - 1 - w.before, w.extent - 1 - w.after) for w in windows],
        lhs_dilation=[w.stride for w in windows],
    )


def _lax_downsample(y: jax.Array, weights: jax.Array, plan: Convolution) -> jax.Array:
    return _convolve(
        y,
        from_weights(weights, transpose_kernel=True),
        plan,
        window_strides=[w.stride for w in plan.windows],
        padding=[(w.before, w.after) for w in plan.windows],
    )


def _convolve(x: jax.Array, kernel: jax.Array, plan: Convolution, **geometry: Any) -> jax.Array:
    rank = len(plan.windows)
    batch, item = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    channels_last = (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *item),
        kernel,
        **geometry,
        rhs_dilation=[w.dilation for w in plan.windows],
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (rank + 1, rank, *range(rank)), channels_last
        ),
        feature_group_count=plan.groups,
        precision=plan.precision,
    )
    return y.reshape(*batch, *y.shape[1:])
