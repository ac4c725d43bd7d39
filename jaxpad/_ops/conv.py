"""Convolution."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._ops.convolution import Call, read_call, read_factors
from jaxpad._plan.arguments import Ints, Padding
from jaxpad._plan.border import Modes
from jaxpad._plan.convolution import forward_windows
from jaxpad._plan.errors import also_called, named

lax_names = also_called(
    lhs="x",
    rhs="kernel",
    window_strides="strides",
    rhs_dilation="kernel_dilation",
    lhs_dilation="use conv_transpose, or input_dilation in linen.Conv",
    dimension_numbers="use channels_first, and transpose the kernel to (*window, in, out)",
)


@named
@lax_names
def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Ints | None = 1,
    padding: Padding = "SAME",
    *,
    bias: ArrayLike | None = None,
    mode: Modes = "constant",
    kernel_dilation: Ints | None = 1,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """Multiplies each window of `x` by the kernel, which is not mirrored, and sums the products.

    >>> x, kernel = jnp.array([[1], [2], [3], [4]]), jnp.array([[[1]], [[10]], [[100]]])
    >>> jaxpad.conv(x, kernel, mode="reflect")[:, 0]
    Array([212, 321, 432, 343], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, in).
        kernel: An array of shape (*window, in / groups, out), as in Flax.
        strides: An int or one per axis.
        padding: "SAME", "VALID", "SAME_LOWER", "CAUSAL", "CIRCULAR" or an int; or per axis a
            name, an int or a (before, after) pair. It may be wider than the window.
        bias: An array of shape (out,).
        mode: What the padding holds, as in `pad`; one, or one per axis. The constant is zero.
        kernel_dilation: The distance between the kernel's taps: an int or one per axis.
        feature_group_count: The number of groups that the channels are split into.
        precision: As in `lax.conv`.
        preferred_element_type: The type of the result before the bias is added. By default it
            is the common type of `x` and `kernel`.
        channels_first: Whether `x` is (*batch, in, *spatial). The kernel's layout is the same.
    """
    return read_conv(
        x,
        kernel,
        strides,
        padding,
        bias=bias,
        mode=mode,
        kernel_dilation=kernel_dilation,
        feature_group_count=feature_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        channels_first=channels_first,
    ).run()


def read_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Ints | None,
    padding: Padding,
    *,
    mode: Modes = "constant",
    kernel_dilation: Ints | None = 1,
    channels_first: bool = False,
    **options: Any,
) -> Call:
    x, kernel, layout = read_factors(x, kernel, channels_first)
    windows = forward_windows(layout, kernel.shape[:-2], strides, padding, mode, kernel_dilation)
    return read_call(
        x, kernel, layout, windows, padding, upsamples=False, transposed=True, **options
    )
