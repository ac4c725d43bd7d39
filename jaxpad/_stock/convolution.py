"""The three convolutions. This writes out borders, masks items and chooses a form for the rest."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import lay_along
from jaxpad._arrays.dtypes import accumulator
from jaxpad._arrays.items import trimmed
from jaxpad._arrays.kernels import from_weights, to_weights
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import is_symbolic
from jaxpad._stock import borders, by_lax, by_product, by_taps, meshes
from jaxpad._stock.target import Target

# Patches may be this many times as large as the fine grid.
_MOST_OVERLAP = 16


def _stackable(run: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def stacked(a: Any, b: Any, sizes: Any, bias: Any, plan: Convolution, target: Target) -> Any:
        one: Any = partial(run, plan=replace(plan, stacks=0), target=target)
        for _ in range(plan.stacks):
            one = jax.vmap(one)
        # A CPU has no products in half precision, so it gains nothing by rounding early.
        wide = accumulator(a.dtype) if target.platform == "cpu" else a.dtype
        return one(a.astype(wide), b.astype(wide), sizes, bias).astype(a.dtype)

    return stacked


@_stackable
def conv_transpose(
    x: Any, kernel: Any, sizes: Any, bias: Any, plan: Convolution, target: Target
) -> Any:
    x, weights = _trim(x, sizes, 0, plan), to_weights(kernel, plan.groups, plan.transpose_kernel)
    y = _form("conv_transpose", x, weights.shape, plan, target)(x, weights)
    if plan.inner != plan:
        y = borders.apply_transposed(y, [w.border for w in plan.windows], target)
    return _trim(_add(y, bias, plan), sizes, 1, plan)


@_stackable
def conv(y: Any, kernel: Any, sizes: Any, bias: Any, plan: Convolution, target: Target) -> Any:
    weights = to_weights(kernel, plan.groups, plan.transpose_kernel)
    x = _form("conv", y, weights.shape, plan, target)(_fine(y, sizes, plan, target), weights)
    return _trim(_add(x, bias, plan), sizes, 0, plan)


@_stackable
def conv_kernel_gradient(
    x: Any, y: Any, sizes: Any, _: None, plan: Convolution, target: Target
) -> Any:
    channels = (plan.layout(grid.shape).channels // plan.groups for grid in (x, y))
    shape = (*(w.size for w in plan.windows), plan.groups, *channels)
    form = _form("conv_kernel_gradient", x, shape, plan, target)
    weights = form(_trim(x, sizes, 0, plan), _fine(y, sizes, plan, target))
    return from_weights(weights.reshape(shape), plan.transpose_kernel)


def _trim(grid: jax.Array, sizes: Any, which: int, plan: Convolution) -> jax.Array:
    own = None if sizes is None else sizes[..., which, :]
    return trimmed(grid, own, [w.axis for w in plan.windows])


def _fine(y: jax.Array, sizes: Any, plan: Convolution, target: Target) -> jax.Array:
    y = _trim(y, sizes, 1, plan)
    return y if plan.inner == plan else borders.apply(y, [w.border for w in plan.windows], target)


def _add(grid: jax.Array, bias: jax.Array | None, plan: Convolution) -> jax.Array:
    if bias is None:
        return grid
    # cuDNN takes the bias into its kernel only if it is added in the grid's own type.
    return grid + lay_along(bias.astype(grid.dtype), grid.ndim, plan.layout(()).channel_axis)


def _form(
    direction: str, grid: jax.Array, shape: tuple[int, ...], plan: Convolution, target: Target
) -> Callable[..., jax.Array]:
    """`shape` is that of the weights."""
    module = by_lax if _suits_lax(direction, grid, shape, plan, target) else by_taps
    if plan.is_dense:
        module = by_product
    return partial(getattr(module, direction), plan=plan.inner, target=target)


def _suits_lax(
    direction: str, grid: jax.Array, shape: tuple[int, ...], plan: Convolution, target: Target
) -> bool:
    windows, (groups, coarse, fine) = plan.windows, shape[-3:]
    if not jnp.issubdtype(grid.dtype, jnp.floating) or plan.is_split:
        return False  # cuDNN has no others, and lax's kernel gradient would gather the grid.
    if is_symbolic(*(w.length for w in windows)):
        return True
    if target.is_partitioned and groups > 1 and coarse * fine > 1:
        return False  # Unless it is depthwise, a convolution with groups can gather a split batch.
    is_grouped_gradient = direction == "conv_kernel_gradient" and groups > 1
    is_safe = target.platform != "cpu" and meshes.can_pin(grid, plan, target, is_grouped_gradient)
    if target.is_partitioned and not is_safe:
        return False
    if target.platform != "cpu":
        return len(windows) <= 3
    # The rest was measured on a CPU, where lax is slow with groups and with three axes.
    strides = math.prod(w.stride for w in windows)
    overlap = math.prod(w.count * w.size / w.length for w in windows)
    if direction == "conv":
        return not by_taps.is_short_depthwise(shape)
    if groups > 1:
        return direction == "conv_transpose" and coarse * fine > 1 and strides == 1
    if overlap > _MOST_OVERLAP:
        return (
            direction == "conv_transpose"
            or len(windows) <= 2
            or math.prod(shape[:-3]) > by_taps.FEW
        )
    if direction == "conv_transpose":
        return len(windows) <= 2 and strides <= 8 and max(overlap, strides) > 1
    return len(windows) <= 2 and overlap > 1
