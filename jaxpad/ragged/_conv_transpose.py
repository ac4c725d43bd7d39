"""Transposed convolution for ragged batches."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.axes import keep
from jaxpad._arrays.dtypes import as_array
from jaxpad._arrays.items import is_within
from jaxpad._ops.compiled import compiled
from jaxpad._ops.conv_transpose import conv_transpose as dense
from jaxpad._ops.item_pad import pad_items, read_sizes
from jaxpad._ops.kernels import read_kernel
from jaxpad._plan.arguments import Ints, Padding
from jaxpad._plan.border import Border
from jaxpad._plan.convolution import context, transposed_windows, with_context
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.window import read_padding


@named
def conv_transpose(
    x: ArrayLike,
    sizes: ArrayLike,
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
    x, kernel = as_array("x", x), read_kernel("kernel", kernel)
    layout = read_layout(x.shape, kernel.ndim - 2, channels_first, f"kernel {kernel.shape}")
    layout.require_known("a ragged batch")
    sizes, paddings = read_sizes(sizes, layout), read_padding(padding, layout.rank)
    geometry = strides, padding, output_padding, None, kernel_dilation
    windows = transposed_windows(layout, kernel.shape[:-2], *geometry)
    options |= {"kernel_dilation": kernel_dilation, "channels_first": channels_first}
    # An item's output is shorter than the stored one by a stride for each missing input.
    lengths = [
        keep(n > 0, jnp.maximum(w.length - (w.count - n) * w.stride, 0))
        for w, n in zip(windows, jnp.unstack(sizes, axis=-1))
    ]
    if "CIRCULAR" in paddings:
        wraps = [name == "CIRCULAR" for name in paddings]
        borders = (
            Border(w.axis, w.count, *(context(w) if c else (0, 0)), "wrap")
            for w, c in zip(windows, wraps)
        )
        x = pad_items(x, sizes, layout, tuple(borders), np.zeros((), x.dtype))[0]
        windows = tuple(with_context(w) if c else w for w, c in zip(windows, wraps))
        padding = [(w.before, max(w.after, 0)) for w in windows]
        output_padding = [max(-w.after, 0) for w in windows]
    else:
        x = _trimmed(x, sizes, layout=layout)
    y = dense(x, kernel, strides, padding, output_padding=output_padding, **options)
    sizes = jnp.stack(lengths, -1)
    return _trimmed(y, sizes, layout=Layout(y.shape, layout.rank, layout.channels_first)), sizes


@partial(compiled, keeps_split=False)
def _trimmed(x: jax.Array, sizes: jax.Array, *, layout: Layout) -> jax.Array:
    return keep(is_within(sizes, x.shape, layout.axes), x)
