"""`ConvTranspose` as linen and NNX share it. A `layer` is either one: their fields are the same."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.dtypes import as_array, read_dtype
from jaxpad._flax.memory import memory_of
from jaxpad._ops.conv_transpose import conv_transpose
from jaxpad._ops.kernels import read_groups
from jaxpad._ops.stream import continue_upsampling
from jaxpad._plan.arguments import Ints, flag, integer, integers, is_sequence, rank_of
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.limits import check_elements


def read_kernel_size(kernel_size: Ints) -> tuple[int, ...]:
    """As in Flax, a bare int is a 1-D kernel."""
    rank = rank_of("kernel_size", kernel_size) if is_sequence(kernel_size) else 1
    return integers("kernel_size", kernel_size, rank)


def kernel_shape(layer: Any, inputs: int, outputs: int) -> tuple[int, ...]:
    inputs, outputs = integer("in_features", inputs, 1), integer("features", outputs, 1)
    groups = read_groups("feature_group_count", layer.feature_group_count, inputs, "the input")
    read_groups("feature_group_count", groups, outputs, "the output")
    if flag("transpose_kernel", layer.transpose_kernel):
        inputs, outputs = outputs, inputs
    shape = (*read_kernel_size(layer.kernel_size), inputs // groups, outputs)
    check_elements(f"kernel_size {layer.kernel_size}", shape)
    return shape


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


def apply(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, output_size: Ints | None
) -> jax.Array:
    memory = memory_of(layer)
    return (partial(continue_upsampling, memory) if memory else conv_transpose)(
        x,
        kernel,
        strides=layer.strides,
        padding=layer.padding,
        bias=bias,
        output_padding=layer.output_padding,
        output_size=output_size,
        **shared_options(layer),
    )
