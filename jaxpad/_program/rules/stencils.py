"""jaxpad's stencils: borders, sums, means, resizes and filters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.bins import Bins
from jaxpad._plan.border import Border
from jaxpad._plan.fir import Fir
from jaxpad._plan.items import ItemBins
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._primitives.stencil import stencil
from jaxpad._program.items import Item
from jaxpad._program.read.graph import Node, Shape
from jaxpad._program.rule import Crossing, Outside
from jaxpad._program.rules.plans import Planned, between, placed, with_borders
from jaxpad._program.rules.resampling import resample


class Stencils(Planned):
    primitives, holder, looks_at_the_ends = "jaxpad_stencil", "stencils", True

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside()

    def idle(self, like: Node, x: Node) -> Node | None:
        borders = [plan for plan in like.params["stencils"] if isinstance(plan, Border)]
        if not borders or len(x.shape) != len(like.shape):
            return None
        stencils = tuple(replace(b, length=x.shape[b.axis], before=0, after=0) for b in borders)
        return replace(like, shape=x.shape, inputs=[x], params=like.params | {"stencils": stencils})

    def for_piece(
        self,
        node: Node,
        operands: Sequence[jax.Array],
        shape: Shape,
        crossings: Sequence[Crossing] = (),
    ) -> jax.Array:
        plans = node.params["stencils"]
        if len(crossings) == len(plans) and all(isinstance(plan, Border) for plan in plans):
            return operands[0]
        y = super().for_piece(node, operands, shape, crossings)
        for crossing in crossings:
            if (share := _share_counted(crossing, y)) is not None:
                y = (y.astype(share.dtype) / jnp.where(share == 0, 1, share)).astype(y.dtype)
        return y

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        stencils = node.params["stencils"]
        if not node.params["transposed"]:
            return _apply(item, stencils, node.inputs[0], x)
        result = Node("result", node.shape, node.dtype)
        forward = functools.partial(_apply, item, stencils, result)
        adjoint = jax.vjp(forward, jnp.zeros(item.stored(node.shape), node.dtype))[1]
        return adjoint(item.filled(node.inputs[0], x))[0]


def _share_counted(crossing: Crossing, y: jax.Array) -> jax.Array | None:
    """For a mean or a resize that leaves out what lies past an end: the share that counts."""
    plan, dtype = crossing.link.window, accumulator(y.dtype)
    if isinstance(plan, Resampling) and crossing.link.mode == "constant":
        weights = between(plan, crossing.inputs, crossing.outputs)
        return stencil(crossing.is_real(y.ndim).astype(jnp.finfo(dtype).dtype), [weights]).astype(
            dtype
        )
    if not isinstance(plan, Mean) or isinstance(window := plan.regions, Bins):
        return None
    outputs = along(arange(len(crossing.outputs)) + crossing.outputs.start, plan.axis, y.ndim)

    def taps_before(bound: jax.Array) -> jax.Array:
        return jnp.clip(ceil_div(bound - window.origins(outputs), window.dilation), 0, window.size)

    start, end = crossing.start, crossing.end
    if plan.count_pad:
        start, end = start - window.before, crossing.padded_end
    return (taps_before(end) - taps_before(start)).astype(dtype) / window.size


def _apply(item: Item, stencils: Sequence[Any], source: Node, x: jax.Array) -> jax.Array:
    if isinstance(stencils[0], Border):
        return with_borders(item, stencils, x)
    if isinstance(stencils[0], Resampling):
        return resample(item, stencils, x)
    x = item.filled(source, x)
    if isinstance(stencils[0], Fir):
        return stencil(x, item.stored(stencils))
    y = x.astype(accumulator(x.dtype))
    for plan in stencils:
        regions = plan.regions if isinstance(plan, Mean) else plan
        if isinstance(regions, Bins):
            is_inside = members(item, regions, y)
            y = keep(is_inside, jnp.expand_dims(y, plan.axis - 1)).sum(plan.axis)
            counts = is_inside.sum(plan.axis).astype(y.dtype)
        else:
            y, _, window = placed(item, regions, y, 0)
            y, outputs = stencil(y, [window]), arange(window.count)
            counts = item.own(regions).taps_inside(outputs, getattr(plan, "count_pad", False))
            counts = along(counts.astype(y.dtype), plan.axis, y.ndim)
        y = y / jnp.maximum(counts, 1) if isinstance(plan, Mean) else y
    return y.astype(x.dtype)


def members(item: Item, bins: Bins, x: jax.Array) -> jax.Array:
    """Which positions each bin has, along an axis for the bins before that of the positions."""
    plan, ndim = ItemBins(bins.axis, x.shape[bins.axis], bins.count), x.ndim + 1
    first, taps, _ = plan.ranges(
        item.own(bins.length), along(arange(bins.count), bins.axis - 1, ndim)
    )
    positions = along(arange(plan.length), bins.axis, ndim)
    return (positions >= first) & (positions < first + taps)
