"""Transposed convolution and its two gradients, which are closed under differentiation.

Each makes one of the coarse grid, the kernel and the fine grid from the other two.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxpad._arrays.axes import merge_axes
from jaxpad._native import convolution as native
from jaxpad._plan.convolution import Convolution
from jaxpad._primitives.rules import bind, define, in_front, like
from jaxpad._stock import convolution as stock


def upsample(x: jax.Array, kernel: jax.Array, plan: Convolution) -> jax.Array:
    """The operands have one type. Half precision is summed in float32."""
    return bind(_upsample_p, x, kernel, plan=plan)


def _downsample(y: jax.Array, kernel: jax.Array, plan: Convolution) -> jax.Array:
    return bind(_downsample_p, y, kernel, plan=plan)


def _kernel_gradient(x: jax.Array, y: jax.Array, plan: Convolution) -> jax.Array:
    return bind(_kernel_gradient_p, x, y, plan=plan)


def _grid_type(is_fine: bool, grid: Any, kernel: Any, *, plan: Convolution) -> Any:
    return like(grid, plan.grid_shape(grid.shape, kernel.shape, is_fine))


def _kernel_type(x: Any, y: Any, *, plan: Convolution) -> Any:
    return like(x, plan.kernel_shape(x.shape, y.shape))


def _batch(
    primitive: Primitive, mapped: Any, arrays: Sequence[Any], axes: Sequence[Any], plan: Convolution
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return bind(primitive, *arrays, plan=plan), None
    if axes[1] is None and primitive is not _kernel_gradient_p:
        return bind(primitive, jnp.moveaxis(arrays[0], axes[0], 0), arrays[1], plan=plan), 0
    # A kernel for each item makes more groups, which run along the grids' channels and along the
    # kernel's last axis.
    along = [plan.layout(()).channel_axis] * 3
    along[2 if primitive is _kernel_gradient_p else 1] = -1
    items = in_front(mapped, arrays, axes)
    one = jax.eval_shape(
        partial(bind, primitive, plan=plan), *(jnp.zeros_like(a, shape=a.shape[1:]) for a in items)
    )
    axis = along[2] % one.ndim
    shape = (*one.shape[:axis], mapped.size, *one.shape[axis:])
    if mapped.size == 0:
        return jnp.zeros(shape, one.dtype), axis
    merged = [merge_axes(jnp.moveaxis(a, 0, i - 1), [i - 1, i]) for a, i in zip(items, along)]
    result = bind(primitive, *merged, plan=replace(plan, groups=plan.groups * mapped.size))
    return result.reshape(shape), axis


_upsample_p = define("upsample", partial(_grid_type, True), stock.upsample, native.upsample)
_downsample_p = define(
    "downsample", partial(_grid_type, False), stock.downsample, native.downsample
)
_kernel_gradient_p = define(
    "kernel_gradient", _kernel_type, stock.kernel_gradient, native.kernel_gradient
)
for _primitive in _upsample_p, _downsample_p, _kernel_gradient_p:
    batching.fancy_primitive_batchers[_primitive] = partial(_batch, _primitive)

ad.defbilinear(
    _upsample_p,
    lambda y, _, kernel, plan: _downsample(y, kernel, plan),
    lambda y, x, _, plan: _kernel_gradient(x, y, plan),
)
ad.defbilinear(
    _downsample_p,
    lambda x, _, kernel, plan: upsample(x, kernel, plan),
    lambda x, y, _, plan: _kernel_gradient(x, y, plan),
)
ad.defbilinear(
    _kernel_gradient_p,
    lambda kernel, _, y, plan: _downsample(y, kernel, plan),
    lambda kernel, x, _, plan: upsample(x, kernel, plan),
)
