"""Transposed convolution."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._ops.convolution import Call, read_call, read_factors
from jaxpad._plan.arguments import Ints, Padding, flag
from jaxpad._plan.convolution import transposed_windows
from jaxpad._plan.errors import also_called, named

lax_names = also_called(
    lhs="x",
    rhs="kernel",
    rhs_dilation="kernel_dilation",
    dimension_numbers="use channels_first, and transpose the kernel to (*window, in, out)",
    use_consistent_padding="numeric padding is always the forward convolution's, as with True",
)


@named
@lax_names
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
    return read_conv_transpose(
        x,
        kernel,
        strides,
        padding,
        bias=bias,
        output_padding=output_padding,
        output_size=output_size,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        transpose_kernel=transpose_kernel,
        precision=precision,
        preferred_element_type=preferred_element_type,
        channels_first=channels_first,
    ).run()


def read_conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Ints | None,
    padding: Padding,
    *,
    output_padding: Ints = 0,
    output_size: Ints | None = None,
    kernel_dilation: Ints | None = 1,
    transpose_kernel: bool = False,
    channels_first: bool = False,
    **options: Any,
) -> Call:
    x, kernel, layout = read_factors(x, kernel, channels_first)
    windows = transposed_windows(
        layout, kernel.shape[:-2], strides, padding, output_padding, output_size, kernel_dilation
    )
    transposed = flag("transpose_kernel", transpose_kernel)
    return read_call(
        x, kernel, layout, windows, padding, upsamples=True, transposed=transposed, **options
    )
