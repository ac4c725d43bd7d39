"""The three convolutions as products with patches. Weights are laid out by `to_weights`."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import along, arange, pad_axes
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.convolution import Convolution, context, with_context
from jaxpad._plan.window import Window
from jaxpad._stock.patches import fold, unfold
from jaxpad._stock.taps import padded, read_tap
from jaxpad._stock.target import Target

FEW = 64  # One CPU takes up to this many taps one at a time, and so needs no patches.


def is_short_depthwise(shape: tuple[int, ...]) -> bool:
    return shape[-3] > 1 and shape[-2:] == (1, 1) and math.prod(shape[:-3]) <= FEW


def conv_transpose(
    x: jax.Array, weights: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    is_strided = any(w.stride > 1 for w in plan.windows)
    if target.is_one_cpu and is_short_depthwise(weights.shape) and not is_strided:
        back = replace(plan, windows=tuple(map(_mirrored, plan.windows)))
        return conv(x, jnp.flip(weights, range(len(plan.windows))), back, target)
    axis, plan = plan.layout(()).channel_axis, plan.channels_last
    # As in lax, every output meets all of its taps, with zeros past the ends of `x`.
    x = pad_axes(jnp.moveaxis(x, axis, -1), 0, {w.axis: context(w) for w in plan.windows})
    patches = _product("...gi,tgio->...tgo", _grouped(x, plan), _flat_taps(weights), plan)
    patches = patches.reshape(*x.shape[:-1], *weights.shape[:-3], plan.groups * weights.shape[-1])
    windows = [with_context(w) for w in plan.windows]
    y = fold(patches, windows=windows, taps_first=False, target=target)
    return jnp.moveaxis(y.astype(x.dtype), -1, axis)


def conv(y: jax.Array, weights: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    axis = plan.layout(()).channel_axis
    if target.is_one_cpu and is_short_depthwise(weights.shape):
        scales = (along(w[:, 0, 0], axis, y.ndim) for w in _flat_taps(weights))
        return functools.reduce(jnp.add, map(jnp.multiply, _each_tap(y, plan), scales))
    plan = plan.channels_last
    patches = _patches(jnp.moveaxis(y, axis, -1), plan, target)
    x = _product("...tgo,tgio->...gi", patches, _flat_taps(weights), plan)
    return jnp.moveaxis(lax.collapse(x, x.ndim - 2).astype(y.dtype), -1, axis)


def conv_kernel_gradient(
    x: jax.Array, y: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    x, y = (jnp.moveaxis(grid, plan.layout(()).channel_axis, -1) for grid in (x, y))
    x, plan = _grouped(x, plan), plan.channels_last
    sizes = [w.size for w in plan.windows]
    if not target.is_one_cpu or math.prod(sizes) > FEW:
        return _product("...gi,...tgo->tgio", x, _patches(y, plan, target), plan).astype(x.dtype)
    for w in plan.windows:
        y = padded(y, w, 0)

    def one_tap(number: jax.Array) -> jax.Array:
        tap = y
        for w, index in zip(plan.windows, jnp.unravel_index(number, sizes)):
            tap = lax.dynamic_slice_in_dim(tap, index * w.dilation, w.span - w.extent + 1, w.axis)
            tap = lax.slice_in_dim(tap, 0, None, w.stride, w.axis)
        if plan.groups == y.shape[-1] > 1:
            return (x * tap[..., None]).sum(range(x.ndim - 2), dtype=x.dtype)
        return _product("...gi,...go->gio", x, _grouped(tap, plan), plan)

    # Outside a loop, XLA would hold every tap's copy of the grid at once.
    return lax.map(one_tap, arange(math.prod(sizes))).astype(x.dtype)


def _mirrored(w: Window) -> Window:
    """At stride 1, the window that leads from the outputs of `w` back to its inputs."""
    return replace(w, length=w.count, before=w.extent - 1 - w.before).with_count(w.length)


def _each_tap(y: jax.Array, plan: Convolution) -> Iterator[jax.Array]:
    for tap in itertools.product(*(range(w.size) for w in plan.windows)):
        yield read_tap(y, plan.windows, tap, 0)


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
