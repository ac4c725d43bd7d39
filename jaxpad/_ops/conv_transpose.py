"""Transposed convolution."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._engine.dispatch import by_platform, compiled
from jaxpad._engine.dtypes import accumulator, as_array, promote
from jaxpad._engine.indexing import along
from jaxpad._geometry.arguments import Ints, Padding, flag, integer
from jaxpad._geometry.border import Border
from jaxpad._geometry.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._geometry.layout import Layout, read_layout
from jaxpad._geometry.limits import check_elements
from jaxpad._geometry.transposed import transposed_windows, with_context
from jaxpad._geometry.window import Window
from jaxpad._ops.kernels import read_groups, read_kernel, to_weights
from jaxpad._ops.pad import copy_borders
from jaxpad._portable import conv_transpose as portable
from jaxpad._tuned import conv_transpose as tuned


@named
def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Ints | None = 1,
    padding: Padding = "SAME",
    *,
    bias: ArrayLike | None = None,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    kernel_dilation: Ints | None = 1,
    feature_group_count: int = 1,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """Upsamples `x` by adding a scaled copy of the kernel to the output for each input.

    >>> kernel = jaxpad.kernel_from_torch(jnp.array([[[1, 10, 100]]]))
    >>> jaxpad.conv_transpose(jnp.array([[1], [2], [3]]), kernel, 2, padding=0)[:, 0]
    Array([  1,  10, 102,  20, 203,  30, 300], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, in).
        kernel: An array of shape (*window, in / groups, out), as in Flax.
        strides: The upsampling factor: an int or one per axis.
        padding: "SAME" or "VALID" (Flax's results), "SAME_LOWER", "CAUSAL" or "CIRCULAR". Or
            the forward convolution's padding, which crops the output as in PyTorch: an int, or
            per axis an int or a (before, after) pair.
        bias: An array of shape (out,).
        output_padding: How much to lengthen the end of each axis; below max(stride, dilation).
        output_size: The output's spatial shape. It takes the place of `output_padding`.
        kernel_dilation: The distance between the kernel's taps: an int or one per axis.
        feature_group_count: The number of groups that the channels are split into.
        transpose_kernel: Whether `kernel` is the forward convolution's, of shape
            (*window, out / groups, in).
        precision: As in `lax.conv_transpose`.
        preferred_element_type: The type of the result before the bias is added. By default it
            is the common type of `x` and `kernel`.
        channels_first: Whether `x` is (*batch, in, *spatial). The kernel's layout is the same.
    """
    x, kernel = as_array("x", x), read_kernel("kernel", kernel)
    layout = read_layout(x.shape, kernel.ndim - 2, channels_first, f"kernel {kernel.shape}")
    transposed = flag("transpose_kernel", transpose_kernel)
    groups = integer("feature_group_count", feature_group_count, minimum=1)
    features = _output_channels(layout, kernel.shape, groups, transposed)
    bias = None if bias is None else as_array("bias", bias)
    if bias is not None and bias.shape != (features,):
        raise ArgumentValueError(
            f"bias has shape {bias.shape} but needs ({features},), an entry per output channel"
        )
    windows = transposed_windows(
        layout, kernel.shape[:-2], strides, padding, output_padding, output_size, kernel_dilation
    )
    check_elements(f"strides {strides}", (*layout.batch, *(w.length for w in windows), features))
    dtype = promote(x.dtype, kernel.dtype)
    if dtype == jnp.bool_:
        raise ArgumentTypeError("x and kernel are both bool; cast one to a number type")
    if preferred_element_type is not None:
        dtype = promote(preferred_element_type)
    return _conv_transpose(
        x,
        kernel,
        bias,
        layout=layout,
        windows=windows,
        circular=isinstance(padding, str) and padding.upper() == "CIRCULAR",
        groups=groups,
        transposed=transposed,
        precision=tuple(precision) if isinstance(precision, list) else precision,
        dtype=dtype,
    )


def _output_channels(layout: Layout, shape: tuple[int, ...], groups: int, transposed: bool) -> int:
    inputs, outputs = shape[-2] * groups, shape[-1]
    if transposed:
        inputs, outputs = outputs, inputs
    if inputs != layout.channels:
        if shape[0] == layout.channels:
            advice = "it looks like a PyTorch weight, see kernel_from_torch"
        elif outputs == layout.channels:
            advice = f"it would fit with transpose_kernel={not transposed}"
        else:
            axes = "out / groups, in" if transposed else "in / groups, out"
            advice = f"it must be (*window, {axes}), and feature_group_count is {groups}"
        raise layout.error(
            f"kernel {shape} does not fit {layout.channels} input channels; {advice}"
        )
    read_groups("feature_group_count", groups, shape[-1], f"kernel {shape}")
    return outputs


@partial(compiled, mixes_channels=True)
def _conv_transpose(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    layout: Layout,
    windows: tuple[Window, ...],
    circular: bool,
    groups: int,
    transposed: bool,
    precision: lax.PrecisionLike,
    dtype: np.dtype,
) -> jax.Array:
    operands = promote(x.dtype, kernel.dtype)
    x = jnp.moveaxis(x, layout.channel_axis, -1).astype(operands)
    weights = to_weights(kernel.astype(operands), groups, transposed=transposed)
    windows = tuple(replace(w, axis=i - layout.rank - 1) for i, w in enumerate(windows))
    if circular:
        x, windows = _wrap_around(x, windows)

    plan: dict[str, Any] = {
        "windows": windows,
        "precision": precision,
        "dtype": promote(operands, dtype),
    }
    if tuned.suits(windows, groups):
        y = by_platform(tuned.conv_transpose, portable.conv_transpose, x, weights, **plan)
    else:  # Within by_platform's branch, XLA would give the CPU a slow kernel gradient.
        y = portable.conv_transpose(x, weights, **plan)

    if bias is not None:
        dtype = promote(dtype, bias.dtype)
        y = y.astype(accumulator(dtype))
        y += along(bias.astype(y.dtype), -1, y.ndim)
    return jnp.moveaxis(y.astype(dtype), -1, layout.channel_axis)


def _wrap_around(x: jax.Array, windows: tuple[Window, ...]) -> tuple[jax.Array, tuple[Window, ...]]:
    """Repeats the periodic input as far as it reaches into one period of the output."""
    extended, amounts = zip(*map(with_context, windows))
    borders = [Border(w.axis, w.count, a, b, "wrap") for w, (a, b) in zip(windows, amounts)]
    return copy_borders(x, borders), extended
