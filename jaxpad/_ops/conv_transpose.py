"""Transposed convolution."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.axes import along
from jaxpad._arrays.dtypes import accumulator, as_array, promote, read_dtype, read_precision
from jaxpad._ops.compiled import compiled, is_split
from jaxpad._ops.kernels import read_groups, read_kernel
from jaxpad._plan.arguments import Ints, Padding, flag, integer
from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Convolution, context, transposed_windows, with_context
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, also_called, arg, named
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.limits import check_elements
from jaxpad._plan.stream import refuse_stream
from jaxpad._plan.window import read_padding
from jaxpad._primitives.convolution import upsample
from jaxpad._primitives.stencil import stencil


@named
@also_called(
    lhs="x",
    rhs="kernel",
    rhs_dilation="kernel_dilation",
    dimension_numbers="use channels_first, and transpose the kernel to (*window, in, out)",
    use_consistent_padding="numeric padding is always the forward convolution's, as with True",
)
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
            per axis a name, an int or a (before, after) pair.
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
            f"{arg('bias')} has shape {bias.shape} but needs ({features},), "
            "an entry per output channel"
        )
    windows = transposed_windows(
        layout, kernel.shape[:-2], strides, padding, output_padding, output_size, kernel_dilation
    )
    check_elements(
        f"{arg('strides')} {strides}", (*layout.batch, *(w.length for w in windows), features)
    )
    dtype = promote(x.dtype, kernel.dtype)
    if dtype == jnp.bool_:
        raise ArgumentTypeError(
            f"{arg('x')} and {arg('kernel')} are both bool; cast one to a number type"
        )
    if preferred_element_type is not None:
        dtype = read_dtype("preferred_element_type", preferred_element_type)
    time = windows[0]
    if time.before or time.extent > time.stride or time.length != time.count * time.stride:
        refuse_stream("spreads each frame over its neighbours in time")
    plan = Convolution(windows, groups, transposed, read_precision(precision), is_split(x, layout))
    circular = tuple(name == "CIRCULAR" for name in read_padding(padding, layout.rank))
    return _conv_transpose(
        x, kernel, bias, layout=layout, plan=plan, circular=circular, dtype=dtype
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
            advice = f"it must be (*window, {axes}), and {arg('feature_group_count')} is {groups}"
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
    plan: Convolution,
    circular: tuple[bool, ...],
    dtype: np.dtype,
) -> jax.Array:
    operands = promote(x.dtype, kernel.dtype, dtype)
    x = x.astype(operands)
    if any(circular):  # Repeat the periodic input as far as it reaches into one period.
        axes = list(zip(plan.windows, circular))
        x = stencil(
            x, [Border(w.axis, w.count, *(context(w) if c else (0, 0)), "wrap") for w, c in axes]
        )
        plan = replace(plan, windows=tuple(with_context(w) if c else w for w, c in axes))
    y = upsample(x, kernel.astype(operands), plan)
    if bias is None:
        return y.astype(dtype)
    dtype = promote(dtype, bias.dtype)
    y = y.astype(accumulator(dtype))  # The gradient of the bias is a long sum.
    return (y + along(bias.astype(y.dtype), layout.channel_axis, y.ndim)).astype(dtype)
