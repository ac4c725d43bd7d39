"""ONNX's Conv and ConvTranspose."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import along
from jaxpad._ops.kernels import forward_kernel, read_kernel
from jaxpad._plan.arguments import Shape, integer, integers, is_sequence, on_host
from jaxpad._plan.layout import Layout
from jaxpad._plan.types import AutoPad
from jaxpad.onnxlike._conventions import (
    Text,
    is_given,
    operator,
    per_axis_or,
    read_auto_pad,
    read_grid,
    read_pads,
)


@operator()
def Conv(
    X: ArrayLike,
    W: ArrayLike,
    B: Any = None,
    *,
    auto_pad: AutoPad | Text = "NOTSET",
    dilations: Shape | None = None,
    group: int = 1,
    kernel_shape: Shape | None = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """`W` is (features, channels / group, *kernel_shape)."""
    (x, layout), weight = read_grid(X), read_kernel("kernel", W)
    rank, name = layout.rank, read_auto_pad(auto_pad, pads)
    if weight.ndim != x.ndim or weight.shape[1] * integer("group", group, 1) != layout.channels:
        raise layout.error(
            f"W {weight.shape} must be (features, channels / group, *kernel_shape), "
            f"and group is {group}"
        )
    _check_window(kernel_shape, weight, layout)
    return jaxpad.conv(
        x,
        forward_kernel(weight),
        per_axis_or(1, "strides", strides, rank),
        read_pads(pads, rank) if name == "NOTSET" else name.removesuffix("_UPPER"),
        bias=B if is_given(B) else None,
        kernel_dilation=per_axis_or(1, "dilations", dilations, rank),
        feature_group_count=group,
        channels_first=True,
    )


@operator()
def ConvTranspose(
    X: ArrayLike,
    W: ArrayLike,
    B: Any = None,
    *,
    auto_pad: AutoPad | Text = "NOTSET",
    dilations: Shape | None = None,
    group: int = 1,
    kernel_shape: Shape | None = None,
    output_padding: Shape | None = None,
    output_shape: Any = None,
    pads: Shape | None = None,
    strides: Shape | None = None,
) -> jax.Array:
    """`output_shape` overrides `pads`. Positions past the full output hold the bias."""
    (x, layout), weight = read_grid(X), read_kernel("kernel", W)
    rank, window, name = layout.rank, weight.shape[2:], read_auto_pad(auto_pad, pads)
    if weight.ndim != x.ndim or len(weight) != layout.channels:
        raise layout.error(f"W {weight.shape} must be (channels, features / group, *kernel_shape)")
    _check_window(kernel_shape, weight, layout)
    steps = per_axis_or(1, "strides", strides, rank)
    gaps = per_axis_or(1, "dilations", dilations, rank)
    extras = per_axis_or(0, "output_padding", output_padding, rank)
    full = [
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(layout.spatial, steps, window, gaps)
    ]

    wanted = [n * s for n, s in zip(layout.spatial, steps)] if name.startswith("SAME") else None
    if is_given(output_shape):
        is_whole = is_sequence(output_shape) and len(output_shape) == x.ndim
        wanted = list(
            integers("output_shape", on_host(output_shape)[2:] if is_whole else output_shape, rank)
        )
    crops = read_pads(pads, rank)
    if wanted:
        totals = [n + extra - length for n, extra, length in zip(full, extras, wanted)]
        starts = [max(total + (name != "SAME_UPPER"), 0) // 2 for total in totals]
        crops = [(start, total - start) for start, total in zip(starts, totals)]
    ends = [after - extra for (_, after), extra in zip(crops, extras)]

    # The core lengthens an axis by less than its stride. Anything more is padded on.
    added = [min(max(-end, 0), s - 1) for end, s in zip(ends, steps)]
    more = [(0, max(-end, 0) - extra) for end, extra in zip(ends, added)]
    y = jaxpad.conv_transpose(
        x,
        forward_kernel(weight),
        steps,
        [(before, max(end, 0)) for (before, _), end in zip(crops, ends)],
        bias=B if is_given(B) else None,
        output_padding=added,
        kernel_dilation=gaps,
        feature_group_count=group,
        transpose_kernel=True,
        channels_first=True,
    )
    if not any(after for _, after in more):
        return y
    inside, y = (jaxpad.pad(a, more, channels_first=True) for a in (jnp.ones_like(y, bool), y))
    bias = as_array("bias", B) if is_given(B) else jnp.zeros(y.shape[1])
    return jnp.where(inside, y, along(bias.astype(y.dtype), 1, y.ndim))


def _check_window(kernel_shape: Shape | None, weight: jax.Array, layout: Layout) -> None:
    window = weight.shape[2:]
    if is_given(kernel_shape) and integers("kernel_shape", kernel_shape, layout.rank) != window:
        raise layout.error(f"kernel_shape {kernel_shape!r} is not that of W, {window}")
