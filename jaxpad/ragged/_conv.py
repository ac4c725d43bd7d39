"""Convolution and its transpose for ragged batches."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import Sizes
from jaxpad._ops import conv as forward
from jaxpad._ops.conv_transpose import lax_names, read_conv_transpose
from jaxpad._plan.arguments import Ints, Padding
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import ArgumentValueError, named


@named
@forward.lax_names
def conv(
    x: ArrayLike,
    sizes: Sizes,
    kernel: ArrayLike,
    strides: Ints | None = 1,
    padding: Padding = "SAME",
    *,
    mode: Modes = "constant",
    kernel_dilation: Ints | None = 1,
    channels_first: bool = False,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.conv` of each item. One that is too short for the window gets size 0.

    It takes the core function's other `options`.
    """
    options |= {"mode": mode, "kernel_dilation": kernel_dilation, "channels_first": channels_first}
    return forward.read_conv(x, kernel, strides, padding, **options).run_on_items(sizes)


@named
@lax_names
def conv_transpose(
    x: ArrayLike,
    sizes: Sizes,
    kernel: ArrayLike,
    strides: Ints | None = 1,
    padding: Padding = "SAME",
    *,
    output_padding: Ints = 0,
    output_size: None = None,
    kernel_dilation: Ints | None = 1,
    channels_first: bool = False,
    **options: Any,
) -> tuple[jax.Array, jax.Array]:
    """`jaxpad.conv_transpose` of each item. One that is cropped away gets size 0.

    It takes the core function's other `options`, but no `output_size`.
    """
    if output_size is not None:
        raise ArgumentValueError(
            f"output_size {output_size!r} cannot hold for items of every size; use output_padding, "
            "and lower the sizes that come back if an item should be shorter"
        )
    options |= {"output_padding": output_padding, "kernel_dilation": kernel_dilation}
    call = read_conv_transpose(
        x, kernel, strides, padding, channels_first=channels_first, **options
    )
    return call.run_on_items(sizes)
