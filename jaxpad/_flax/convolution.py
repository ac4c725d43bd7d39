"""The convolutions as linen and NNX share them. A `layer` is either one's: the fields are alike."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad import ragged
from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._arrays.dtypes import read_dtype
from jaxpad._ops.conv import read_conv
from jaxpad._ops.conv_transpose import read_conv_transpose
from jaxpad._ops.convolution import read_factors
from jaxpad._ops.kernels import read_groups
from jaxpad._ops.pad import pad
from jaxpad._ops.sizes import read_sizes
from jaxpad._plan.arguments import (
    PAIRS_ADVICE,
    Ints,
    choice,
    flag,
    integer,
    integers,
    is_sequence,
    pair,
    per_axis,
    rank_of,
    steps,
)
from jaxpad._plan.border import read_modes
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.limits import MAX_LENGTH, check_elements
from jaxpad._plan.window import PADDINGS


def read_kernel_size(kernel_size: Ints) -> tuple[int, ...]:
    """As in Flax, a bare int is a 1-D kernel."""
    rank = rank_of("kernel_size", kernel_size) if is_sequence(kernel_size) else 1
    return integers("kernel_size", kernel_size, rank)


def kernel_shape(layer: Any, inputs: int, outputs: int) -> tuple[int, ...]:
    inputs, outputs = integer("in_features", inputs, 1), integer("features", outputs, 1)
    groups = read_groups("feature_group_count", layer.feature_group_count, inputs, "the input")
    read_groups("feature_group_count", groups, outputs, "the output")
    if flag("transpose_kernel", getattr(layer, "transpose_kernel", False)):
        inputs, outputs = outputs, inputs
    shape = (*read_kernel_size(layer.kernel_size), inputs // groups, outputs)
    check_elements(f"kernel_size {layer.kernel_size}", shape)
    return shape


def kernel_initializer(initializer: Any, strides: Ints | None) -> Any:
    """That of a transposed convolution. `initializers.bilinear` needs to know the strides."""
    with_strides = getattr(initializer, "with_strides", None)
    return with_strides(1 if strides is None else strides) if with_strides else initializer


def check_dtypes(layer: Any) -> None:
    for name in "dtype", "param_dtype":
        if getattr(layer, name) is not None:
            read_dtype(name, getattr(layer, name))


def masked(layer: Any, kernel: jax.Array) -> jax.Array:
    if layer.mask is None:
        return kernel
    mask = as_array("mask", layer.mask)
    if mask.shape != kernel.shape:
        raise ArgumentValueError(
            f"mask has shape {mask.shape} but needs the kernel's, {kernel.shape}"
        )
    with jax.numpy_dtype_promotion("standard"):
        return jnp.multiply(kernel, mask)


def shared_options(layer: Any) -> dict[str, Any]:
    """The fields that the one-shot and the streaming function take under the same name."""
    return {
        "kernel_dilation": 1 if layer.kernel_dilation is None else layer.kernel_dilation,
        "feature_group_count": layer.feature_group_count,
        "transpose_kernel": layer.transpose_kernel,
        "precision": layer.precision,
        "preferred_element_type": layer.preferred_element_type,
        "channels_first": layer.channels_first,
    }


def upsample(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, output_size: Ints | None
) -> jax.Array:
    options = {"bias": bias, "output_padding": layer.output_padding, "output_size": output_size}
    options |= shared_options(layer)
    return read_conv_transpose(x, kernel, layer.strides, layer.padding, **options).run()


def convolve(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, sizes: Sizes | None
) -> Any:
    layout = read_factors(x, kernel, layer.channels_first)[2]
    x, sizes = _stuffed(x, sizes, layout, layer.input_dilation)
    padding, mode, crops = _read_padding(layer, kernel.shape[:-2])
    if any(map(any, crops)) and sizes is None:
        x = pad(x, crops, channels_first=layer.channels_first)
    elif any(map(any, crops)) and sizes is not None:
        x, sizes = ragged.pad(x, sizes, crops, channels_first=layer.channels_first)
    call = read_conv(
        x,
        kernel,
        layer.strides,
        padding,
        bias=bias,
        mode=mode,
        kernel_dilation=layer.kernel_dilation,
        feature_group_count=layer.feature_group_count,
        precision=layer.precision,
        preferred_element_type=getattr(layer, "preferred_element_type", None),
        channels_first=layer.channels_first,
    )
    return call.run() if sizes is None else call.run_on_items(sizes)


def check_plain(layer: Any, sizes: Sizes | None) -> None:
    """A layer with a convolution of the user's own is left to Flax."""
    if sizes is not None or layer.mode != "constant" or layer.channels_first:
        raise ArgumentValueError(
            "a conv_general_dilated of your own cannot take sizes, a mode or channels_first; "
            "leave out one or the other"
        )


def _stuffed(x: jax.Array, sizes: Any, layout: Layout, input_dilation: Ints | None) -> Any:
    """With zeros between the inputs."""
    gaps = dict(zip(layout.axes, steps("input_dilation", input_dilation, layout.rank)))
    if set(gaps.values()) == {1}:
        return x, sizes
    if sizes is not None:
        items = read_sizes(sizes, layout)
        x, sizes = items.spoil(x), items.sizes
        factors = jnp.broadcast_to(jnp.array([*gaps.values()], jnp.int32), sizes.shape)
        sizes = jnp.maximum((sizes - 1) * factors + 1, 0)
    config = [(0, 0, gaps.get(axis, 1) - 1) for axis in range(-x.ndim, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), config), sizes


def _read_padding(layer: Any, sizes: tuple[int, ...]) -> tuple[Any, Any, list[tuple[int, int]]]:
    """Flax also has REFLECT, and negative amounts. Returns the padding, the mode and the crops."""
    padding, rank = layer.padding, len(sizes)
    if isinstance(padding, str) and choice("padding", padding, (*PADDINGS, "REFLECT")) == "REFLECT":
        if set(read_modes(layer.mode, rank)) - {"constant", "reflect"}:
            raise ArgumentValueError(
                f"padding {padding!r} reflects, but mode is {layer.mode!r}; use SAME with a mode"
            )
        dilations = steps("kernel_dilation", layer.kernel_dilation, rank)
        totals = [(size - 1) * dilation for size, dilation in zip(sizes, dilations)]
        return [(n // 2, n - n // 2) for n in totals], "reflect", []
    kept, crops = [], []
    for entry in per_axis("padding", padding, rank, PAIRS_ADVICE):
        sides = (0, 0) if isinstance(entry, str) else pair("padding", entry, padding, -MAX_LENGTH)
        kept.append(entry if isinstance(entry, str) else tuple(max(n, 0) for n in sides))
        crops.append((min(sides[0], 0), min(sides[1], 0)))
    return kept if any(map(any, crops)) else padding, layer.mode, crops
