"""Convolutions, lax's and jaxpad's. For items, both go to the kernels that skip the filler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxpad._accelerate.convolutions import LaxConvolution
from jaxpad._accelerate.swap import Left
from jaxpad._arrays.axes import along, lay_along
from jaxpad._ops.convolution import Call
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.stencil import Stencil
from jaxpad._plan.window import Window
from jaxpad._program.items import Item, ragged_dims
from jaxpad._program.read.graph import Fault, Link, Node, Params, Slide, Track
from jaxpad._program.rule import MIXES, SUMS, Crossing, Outside, Rule, moved, replaced
from jaxpad._program.rules.plans import (
    NO_RULE_FOR_ITEMS,
    Planned,
    cropped,
    lengthened,
    placed,
    with_borders,
)
from jaxpad._program.rules.windows import Sliding, padded_for_items


class LaxConv(Sliding):
    primitives, is_cheap, masks_items = "conv_general_dilated", False, True
    parameters = """
        batch_group_count dimension_numbers feature_group_count lhs_dilation padding precision
        preferred_element_type rhs_dilation window_strides"""

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        p = node.params
        inputs, kernel, _ = p["dimension_numbers"]
        i = inputs.index(dim) - 2
        extent = (node.inputs[1].shape[kernel[i + 2]] - 1) * p["rhs_dilation"][i] + 1
        return Slide(extent, p["window_strides"][i], p["padding"][i][0], p["lhs_dilation"][i])

    def link(self, node: Node, place: int, track: Track) -> Link:
        inputs, _, outputs = node.params["dimension_numbers"]
        role = inputs.index(track.dim)
        if place or role == 1 or (role == 0 and node.params["batch_group_count"] > 1):
            raise Fault(MIXES)
        return replace(
            super().link(node, place, track) if role else moved(track), dim=outputs[role]
        )

    def outside(self, node: Node, place: int) -> Outside | None:
        return None if place else Outside()

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        i = params["dimension_numbers"].lhs_spec.index(crossing.dim) - 2
        return params | {"padding": replaced(params["padding"], i, self.amounts(node, crossing))}

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        """A third operand is a bias, which the kernels then add."""
        (x, kernel, *bias), (source, weights) = operands, node.inputs[:2]
        ins, _, outs = node.params["dimension_numbers"]
        is_plain = not ragged_dims([*weights.shape, source.shape[ins[1]]])
        moves = is_symbolic(*(before for before, _ in node.params["padding"]))
        is_masked = not is_plain or (moves and max(node.params["lhs_dilation"]) > 1)
        x, kernel = item.filled(source, x) if is_masked else x, item.filled(weights, kernel)
        slides = {dim: self.slide(node, 0, dim) for dim in ins[2:]}
        counts = [node.shape[dim] for dim in outs[2:]]
        x, padding, spacings, lengths = padded_for_items(item, node, x, slides, counts, 0)

        def with_lax(x: jax.Array, kernel: jax.Array) -> jax.Array:
            return item.bind(node, [x, kernel], padding=padding, lhs_dilation=spacings)

        with contextlib.suppress(Left):
            layer = LaxConvolution(jax.make_jaxpr(with_lax)(x, kernel).eqns[-1])
            if is_plain and not layer.is_gradient:
                if not is_symbolic(node.shape[outs[0]]):
                    item.clean.add(node)
                return layer(
                    x, kernel, bias[0] if bias else None, lengths=(lengths, item.own(counts))
                )
        if not is_masked:
            x = padded_for_items(item, node, item.filled(source, operands[0]), slides, counts, 0)[0]
        y = with_lax(x, kernel)
        return y + lay_along(jnp.ravel(bias[0]), y.ndim, outs[1]) if bias else y


class Forward(Planned):
    primitives, holder = "jaxpad_conv", "plan"

    def plans(self, params: Params) -> Sequence[Window]:
        return params["plan"].windows

    def with_plans(self, params: Params, plans: Sequence[Stencil]) -> Params:
        return params | {"plan": replace(params["plan"], windows=tuple(plans))}

    def link(self, node: Node, place: int, track: Track) -> Link:
        plan: Convolution = node.params["plan"]
        axis = track.dim - len(node.inputs[place].shape)
        if place == 0 and axis != plan.layout(()).channel_axis:
            if plan.is_ragged and any(window.axis == axis for window in plan.windows):
                raise Fault("takes the sizes of whole items")
            return self.along(node, track, axis)
        is_of_sizes = plan.is_ragged and node.inputs[place].dtype == "int32" and track.dim == 0
        if not (place and (track.dim < plan.stacks or is_of_sizes)):
            raise Fault(SUMS)
        return moved(track)

    def outside(self, node: Node, place: int) -> Outside | None:
        return None if place else Outside()

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if any(ragged_dims(operand.shape) for operand in node.inputs[1:]):
            raise Fault("has a kernel that varies with the item")
        return super().for_item(item, node, *operands)

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        plan, (x, kernel, bias) = _plain_plan(node), _with_bias(*operands)
        x = with_borders(item, [window.border for window in plan.windows], x)
        windows, fine = plan.inner.windows, []
        if is_symbolic(*(window.before for window in windows)):
            shape = with_lengths(node.inputs[0].shape, ((w.axis, w.length) for w in windows))
            x = item.filled(Node("border", shape, x.dtype), x)
        stored = []
        for window in windows:
            x, length, own = placed(item, window, x, 0)
            fine.append(length)
            stored.append(own)
        call = Call(x, kernel, bias, replace(plan, windows=tuple(stored)), (), False, x.dtype)
        return call.run_within([item.own(window.count) for window in windows], fine)


class Transposed(Forward):
    primitives, is_adjoint = "jaxpad_conv_transpose", True

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        plan, (x, kernel, bias) = _plain_plan(node), _with_bias(*operands)
        windows = plan.inner.windows
        stored, starts = zip(*(lengthened(item, window) for window in windows))
        fine = [
            item.own(w.length) + (0 if start is None else start)
            for w, start in zip(windows, starts)
        ]
        has_borders = any(window.mode != "constant" for window in plan.windows)
        fused = None if has_borders else bias
        call = Call(x, kernel, fused, replace(plan, windows=stored), (), True, x.dtype)
        y = cropped(
            item, call.run_within([item.own(w.count) for w in windows], fine), windows, starts
        )
        if not has_borders:
            return y
        extend = functools.partial(with_borders, item, [window.border for window in plan.windows])
        (y,) = jax.vjp(extend, jnp.zeros(item.stored(node.shape), y.dtype))[1](y)
        return y if bias is None else y + along(bias, plan.layout(()).channel_axis, y.ndim)


def _with_bias(
    x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    return x, kernel, bias


def _plain_plan(node: Node) -> Convolution:
    plan = node.params["plan"]
    if plan.is_ragged or plan.stacks:
        raise Fault("has sizes of its own, or a kernel that varies with a batch")
    return plan.as_a_part()


class Gradients(Rule):
    """Those of a kernel and of a bias."""

    primitives, parameters = "jaxpad_channel_sums jaxpad_conv_kernel_gradient", None

    def link(self, node: Node, place: int, track: Track) -> Link:
        raise Fault(SUMS)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        raise Fault(NO_RULE_FOR_ITEMS)
