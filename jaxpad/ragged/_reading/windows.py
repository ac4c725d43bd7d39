"""The rules for lax's pads, pools and convolutions."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._accelerate.convolutions import LaxConvolution
from jaxpad._accelerate.swap import Left
from jaxpad._arrays.axes import lay_along
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.filler import check_fill, fill_of
from jaxpad._program.graph import Fault, Node, Slide
from jaxpad.ragged._reading.item import Aligned, Item, ragged_dims


def _padded(
    item: Item, node: Node, x: jax.Array, dim: int, slide: Slide, count: Any, fill: Any
) -> tuple[Aligned, tuple[int, int]]:
    """The operand, and the padding with which it gives all the stored outputs."""
    if slide.spacing > 1 and is_symbolic(slide.before):
        raise Fault("spreads its input out, and pads it by an amount that varies with the item")
    moved = item.aligned(x, dim, node.inputs[0].shape[dim], slide.before, fill)
    span = (item.stored(count) - 1) * slide.stride + item.stored(slide.extent)
    spread = (moved.array.shape[dim] - 1) * slide.spacing + 1
    return moved, (moved.before, span - moved.before - spread)


def pad(item: Item, node: Node, x: jax.Array, fill: Any) -> jax.Array:
    x, config = item.filled(node.inputs[0], x, fill), []
    for dim, (before, _, interior) in enumerate(node.params["padding_config"]):
        slide = Slide(before=before, spacing=interior + 1)
        (x, *_), amounts = _padded(item, node, x, dim, slide, node.shape[dim], fill)
        config.append((*amounts, interior))
    return item.filled(node, item.bind(node, [x, fill], padding_config=tuple(config)))


def pool(item: Item, node: Node, x: jax.Array, *others: Any) -> jax.Array:
    check_fill(node)
    params, fill, padding = node.params, fill_of(node, [x, *others]), []
    x = item.filled(node.inputs[0], x, fill)
    for dim, size in enumerate(params["window_dimensions"]):
        if is_symbolic(size) and not item.formulas.are_equal(size, node.inputs[0].shape[dim]):
            raise Fault("has a window whose size varies with the item, and is not all of it")
        extent = (size - 1) * params["window_dilation"][dim] + 1
        stride = 1 if is_symbolic(size) else params["window_strides"][dim]
        slide = Slide(extent, stride, params["padding"][dim][0], params["base_dilation"][dim])
        (x, *_), amounts = _padded(item, node, x, dim, slide, node.shape[dim], fill)
        padding.append(amounts)
    y = item.filled(node, item.bind(node, [x, *others], padding=tuple(padding)))
    item.clean.add(node)
    return y


def convolution(
    item: Item, node: Node, x: jax.Array, kernel: jax.Array, bias: Any = None
) -> jax.Array:
    """It goes to jaxpad's own, whose kernels skip what lies past the item."""
    params, (source, weights) = node.params, node.inputs[:2]
    ins, taps, outs = params["dimension_numbers"]
    if ragged_dims(weights.shape) or is_symbolic(source.shape[ins[1]]):
        raise Fault("has a kernel whose size varies with the item")
    if is_symbolic(*(before for before, _ in params["padding"])):
        x = item.filled(source, x)
    padding, lengths = [], []
    for i, (dim, tap, out) in enumerate(zip(ins[2:], taps[2:], outs[2:])):
        extent = (kernel.shape[tap] - 1) * params["rhs_dilation"][i] + 1
        stride, spacing = params["window_strides"][i], params["lhs_dilation"][i]
        slide = Slide(extent, stride, params["padding"][i][0], spacing)
        (x, _, length), amounts = _padded(item, node, x, dim, slide, node.shape[out], 0)
        padding.append(amounts)
        lengths.append(length)

    def with_lax(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return item.bind(node, [x, kernel], padding=tuple(padding))

    with contextlib.suppress(Left):
        layer = LaxConvolution(jax.make_jaxpr(with_lax)(x, kernel).eqns[-1])
        if not layer.is_gradient:
            counts = [item.own(node.shape[dim]) for dim in outs[2:]]
            if not is_symbolic(node.shape[outs[0]]):
                item.clean.add(node)
            return layer(x, kernel, bias, lengths=(lengths, counts))
    is_moved = is_symbolic(*(before for before, _ in params["padding"]))
    y = with_lax(x if is_moved else item.filled(source, x), kernel)
    return y if bias is None else y + lay_along(jnp.ravel(bias), y.ndim, outs[1])
