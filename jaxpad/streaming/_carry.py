"""Causal 1-D transposed convolution, one chunk at a time.

The carry holds the few past input frames that still reach the coming outputs. Each output is
therefore the same sum of the same products as with `padding="CAUSAL"` on the whole signal.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import pad_axes
from jaxpad._arrays.dtypes import accumulator, promote, read_dtype
from jaxpad._ops.compiled import compiled
from jaxpad._ops.conv_transpose import read_conv_transpose
from jaxpad._ops.kernels import read_kernel
from jaxpad._plan.arguments import Ints, flag, integer, integers, is_sequence
from jaxpad._plan.convolution import context
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.limits import check_elements, check_lengths
from jaxpad._plan.window import Window


@named
def initial_carry(
    kernel: ArrayLike,
    batch_shape: Ints,
    *,
    stride: Ints,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    dtype: DTypeLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """The carry before the first chunk: silence.

    Args:
        kernel: An array of shape (window, in / groups, out).
        batch_shape: The chunks' batch axes; () if they have none.
        stride, kernel_dilation, feature_group_count, channels_first: As for `conv_transpose`.
        dtype: A type that can hold the chunks. By default it is the kernel's, and float32 for
            half precision.
    """
    kernel = read_kernel("kernel", kernel)
    frames = context(_read_window(kernel, stride, kernel_dilation))[0]
    channels = kernel.shape[1] * integer("feature_group_count", feature_group_count, minimum=1)
    entries: Any = batch_shape if is_sequence(batch_shape) else [batch_shape]
    batch: list[Any] = [
        n if jax.export.is_symbolic_dim(n) else integer("batch_shape", n, minimum=0)
        for n in entries
    ]
    item = (channels, frames) if flag("channels_first", channels_first) else (frames, channels)
    check_elements(f"batch_shape {batch_shape}", (*batch, *item))
    dtype = accumulator(kernel.dtype) if dtype is None else read_dtype("dtype", dtype)
    return jnp.zeros((*batch, *item), dtype)


@named
def conv_transpose(
    carry: ArrayLike,
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    stride: Ints,
    bias: ArrayLike | None = None,
    kernel_dilation: Ints = 1,
    feature_group_count: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Upsamples the next chunk. Returns the new carry, and `stride` outputs for each frame.

    >>> kernel = jaxpad.kernel_from_torch(jnp.array([[[1, 10, 100, 1000]]]))
    >>> carry = jaxpad.streaming.initial_carry(kernel, (), stride=2)
    >>> for frame in jnp.array([[[1]], [[2]]]):
    ...     carry, y = jaxpad.streaming.conv_transpose(carry, frame, kernel, stride=2)
    ...     print(y[:, 0])
    [ 1 10]
    [ 102 1020]

    Args:
        carry: From `initial_carry`, or from the call for the chunk before.
        x: A chunk of shape (*batch, frames, in), with any number of frames.
        kernel: An array of shape (window, in / groups, out).
        stride: The upsampling factor. The other arguments are as in `jaxpad.conv_transpose`.
    """
    carry, x, kernel = as_array("carry", carry), as_array("x", x), read_kernel("kernel", kernel)
    window = _read_window(kernel, stride, kernel_dilation)
    layout = read_layout(x.shape, 1, channels_first, f"kernel {kernel.shape}")
    (axis,), (frames,), history = layout.axes, layout.spatial, context(window)[0]
    if carry.shape != layout.resized([history]):
        raise layout.error(
            f"carry has shape {carry.shape} but this chunk needs {layout.resized([history])}; "
            "call initial_carry with the same kernel, batch shape, stride, dilation and groups"
        )

    # An empty chunk gets a frame, so that the result has a shape and a type to report.
    chunk = x if frames else pad_axes(x, 0, {axis: (0, 1)})
    signal = _prepend(chunk, carry, layout=layout)
    call = read_conv_transpose(
        chunk,
        kernel,
        window.stride,
        "CAUSAL",
        bias=bias,
        kernel_dilation=window.dilation,
        feature_group_count=feature_group_count,
        transpose_kernel=transpose_kernel,
        precision=precision,
        preferred_element_type=preferred_element_type,
        channels_first=channels_first,
    )
    (time,) = call.plan.windows  # It keeps its outputs, and reads the carry too.
    time = replace(time, before=history * time.stride).with_count(time.count + history)
    y = replace(call, x=signal, plan=replace(call.plan, windows=(time,))).run()
    newest = lax.slice_in_dim(signal, frames, frames + history, axis=axis)
    y = y if frames else lax.slice_in_dim(y, 0, 0, axis=axis)
    return newest.astype(promote(carry.dtype, x.dtype)), y


@compiled(keeps_split=False)
def _prepend(x: jax.Array, carry: jax.Array, *, layout: Layout) -> jax.Array:
    return jnp.concatenate([carry.astype(x.dtype), x], layout.axes[0])


def _read_window(kernel: jax.Array, stride: Ints, kernel_dilation: Ints) -> Window:
    if kernel.ndim != 3:
        raise ArgumentValueError(
            f"kernel {kernel.shape} must be (window, in / groups, out): streams have one axis"
        )
    (step,) = integers("stride", stride, 1)
    (dilation,) = integers("kernel_dilation", kernel_dilation, 1)
    window = Window(-2, 0, kernel.shape[0], step, dilation)
    check_lengths(f"kernel {kernel.shape} with kernel_dilation {dilation}", window.extent)
    return window
