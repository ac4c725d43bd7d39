"""The three convolutions as products with patches. Weights are laid out by `to_weights`."""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import along, pad_axes
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.convolution import Convolution, context, with_context
from jaxpad._stock.patches import fold, unfold
from jaxpad._stock.taps import read_tap
from jaxpad._stock.target import Target

FEW = 64  # One CPU takes up to this many taps one at a time, and so needs no patches.


def is_short_depthwise(shape: tuple[int, ...]) -> bool:
    return shape[-3] > 1 and shape[-2:] == (1, 1) and math.prod(shape[:-3]) <= FEW


def upsample(x: jax.Array, weights: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    axis, plan = plan.layout(()).channel_axis, plan.channels_last
    # As in lax, every output meets all of its taps, with zeros past the ends of `x`.
    x = pad_axes(jnp.moveaxis(x, axis, -1), 0, {w.axis: context(w) for w in plan.windows})
    patches = _product("...gi,tgio->...tgo", _grouped(x, plan), _flat_taps(weights), plan)
    patches = patches.reshape(*x.shape[:-1], *weights.shape[:-3], plan.groups * weights.shape[-1])
    windows = [with_context(w) for w in plan.windows]
    y = fold(patches, windows=windows, taps_first=False, target=target)
    return jnp.moveaxis(y.astype(x.dtype), -1, axis)


def downsample(y: jax.Array, weights: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    axis = plan.layout(()).channel_axis
    if target.is_one_cpu and is_short_depthwise(weights.shape):
        scales = (along(w[:, 0, 0], axis, y.ndim) for w in _flat_taps(weights))
        return functools.reduce(jnp.add, map(jnp.multiply, _each_tap(y, plan), scales))
    plan = plan.channels_last
    patches = _patches(jnp.moveaxis(y, axis, -1), plan, target)
    x = _product("...tgo,tgio->...gi", patches, _flat_taps(weights), plan)
    return jnp.moveaxis(lax.collapse(x, x.ndim - 2).astype(y.dtype), -1, axis)


def kernel_gradient(x: jax.Array, y: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    x, y = (jnp.moveaxis(grid, plan.layout(()).channel_axis, -1) for grid in (x, y))
    x, plan = _grouped(x, plan), plan.channels_last
    if not target.is_one_cpu or math.prod(w.size for w in plan.windows) > FEW:
        return _product("...gi,...tgo->tgio", x, _patches(y, plan, target), plan).astype(x.dtype)
    taps = (_grouped(tap, plan) for tap in _each_tap(y, plan))
    if plan.groups == y.shape[-1] > 1:
        sums = [(x * tap).sum(range(x.ndim - 2), dtype=x.dtype) for tap in taps]
    else:
        sums = [_product("...gi,...go->gio", x, tap, plan) for tap in taps]
    return jnp.stack(sums).astype(x.dtype)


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
