"""ONNX's pools."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_positions
from jaxpad._plan.arguments import Shape, flag, integers
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import MAX_INDEX
from jaxpad._plan.types import AutoPad, maybe_indexed
from jaxpad.onnxlike._conventions import (
    Text,
    is_given,
    operator,
    per_axis_or,
    read_auto_pad,
    read_grid,
    read_pads,
)


def _geometry(
    layout: Layout,
    kernel_shape: Shape,
    auto_pad: Text,
    ceil_mode: int,
    dilations: Any,
    pads: Any,
    strides: Any,
) -> dict[str, Any]:
    name = read_auto_pad(auto_pad, pads)
    return {
        "window_shape": integers("kernel_shape", kernel_shape, layout.rank),
        "strides": per_axis_or(1, "strides", strides, layout.rank),
        "padding": read_pads(pads, layout.rank)
        if name == "NOTSET"
        else name.removesuffix("_UPPER"),
        "window_dilation": per_axis_or(1, "dilations", dilations, layout.rank),
        # With auto_pad, the specification gives the same length in both modes.
        "ceil_mode": flag("ceil_mode", ceil_mode) and name == "NOTSET",
        "channels_first": True,
    }


@maybe_indexed
@operator()
def MaxPool(
    X: ArrayLike,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad | Text = "NOTSET",
    ceil_mode: int = 0,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    storage_order: int = 0,
    strides: Shape | None = None,
    return_indices: bool = False,
) -> Any:
    """With `return_indices` it gives both outputs. Indices count through the whole array."""
    x, layout = read_grid(X)
    geometry = _geometry(layout, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    is_column_major = flag("storage_order", storage_order)
    if not flag("return_indices", return_indices):
        return jaxpad.max_pool(x, **geometry)
    dtype = jax.dtypes.canonicalize_dtype(jnp.int64)
    if dtype == jnp.int32 and isinstance(x.size, int) and x.size > MAX_INDEX:
        raise layout.error("indices into the whole array do not fit int32; enable jax_enable_x64")
    y, indices = jaxpad.max_pool_with_indices(x, **geometry)
    if is_column_major:
        place = jnp.unravel_index(indices, layout.spatial)
        indices = jnp.ravel_multi_index(place, layout.spatial, mode="clip", order="F")
    planes = jnp.arange(math.prod(x.shape[:2]), dtype=dtype).reshape(
        layout.resized([1] * layout.rank)
    )
    return y, indices.astype(dtype) + planes * math.prod(layout.spatial)


@operator()
def AveragePool(
    X: ArrayLike,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad | Text = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """By default, padding does not count in the divisor."""
    x, layout = read_grid(X)
    geometry = _geometry(layout, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    return jaxpad.avg_pool(x, **geometry, count_include_pad=count_include_pad)  # type: ignore[arg-type]


@operator()
def LpPool(
    X: ArrayLike,
    *,
    kernel_shape: Shape,
    auto_pad: AutoPad | Text = "NOTSET",
    ceil_mode: int = 0,
    dilations: Shape | None = None,
    p: float = 2,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """The p-norm of each window."""
    x, layout = read_grid(X)
    geometry = _geometry(layout, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    return jaxpad.lp_pool(x, **geometry, p=p)


@operator()
def GlobalAveragePool(X: ArrayLike) -> jax.Array:
    """The mean of each channel."""
    x, layout = read_grid(X)
    return jaxpad.adaptive_avg_pool(x, [1] * layout.rank, channels_first=True)


@operator()
def GlobalMaxPool(X: ArrayLike) -> jax.Array:
    """The maximum of each channel."""
    x, layout = read_grid(X)
    return jaxpad.adaptive_max_pool(x, [1] * layout.rank, channels_first=True)


@operator()
def GlobalLpPool(X: ArrayLike, *, p: float = 2) -> jax.Array:
    """The p-norm of each channel."""
    x, layout = read_grid(X)
    return jaxpad.lp_pool(x, layout.spatial, p=p, channels_first=True)


@operator(output_size="output_shape")
def MaxUnpool(
    X: ArrayLike,
    I: ArrayLike,  # noqa: E741
    output_shape: Shape | None = None,
    *,
    kernel_shape: Shape,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """`I` counts through the whole output, as the indices of `MaxPool` do through its input."""
    (x, layout), indices = read_grid(X), as_positions("indices", I)
    if indices.shape != x.shape:
        raise layout.error(f"I has shape {indices.shape} but needs the shape of X")
    if is_given(output_shape):
        shape = integers("output_shape", output_shape, x.ndim)
        if shape[:2] != x.shape[:2]:
            raise ArgumentValueError(
                f"output_shape {shape} must start with {x.shape[:2]}, as X does"
            )
    else:
        sizes = integers("kernel_shape", kernel_shape, layout.rank)
        steps = per_axis_or(1, "strides", strides, layout.rank)
        amounts = read_pads(pads, layout.rank)
        lengths = [
            (n - 1) * s + k - sum(p) for n, s, k, p in zip(layout.spatial, steps, sizes, amounts)
        ]
        shape = layout.resized(integers("output_shape", lengths, layout.rank))
    flat = jaxpad.max_unpool(x.reshape(-1, 1), indices.reshape(-1, 1), [math.prod(shape)])
    return flat.reshape(shape)
