"""Reading a grid at traced positions."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxpad._arrays.neighbours import in_pixels
from jaxpad._plan.border import Border
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.items import Item
from jaxpad._program.lengths.length import lengths_in
from jaxpad._program.read.graph import Fault, Link, Node, Track
from jaxpad._program.rule import Rule, moved


class Sampler(Rule):
    primitives, parameters = "jaxpad_sample jaxpad_sample_slopes jaxpad_sample_spread", "plan"

    def link(self, node: Node, place: int, track: Track) -> Link:
        """The batch, the channels and the axes of the positions pass; those of the grid do not."""
        plan, is_forward = node.params["plan"], node.name == "jaxpad_sample"
        if track.dim < plan.batch_ndim:
            return moved(track)
        if is_forward and place == 1:
            if track.dim == plan.channel_dim(len(node.inputs[1].shape)):
                return moved(track, plan.channel_dim(len(node.shape)))
        elif is_forward and plan.frame != "moves" and track.dim < len(node.shape) - 1:
            return moved(track, track.dim + plan.channels_first)
        raise Fault("may read any position on the axis")

    def can_be_sampled(self, node: Node) -> bool:
        return False

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        """The positions are turned into pixels first, since their frame is the item's own."""
        (positions, grid, *others), plan = operands, node.params["plan"]
        if node.name != "jaxpad_sample" or others or plan.is_summed:
            raise Fault("is a gradient or sums over boxes, and has no rule for items")
        if not lengths_in([plan]):
            return item.bind(node, [positions, grid])
        if any(is_symbolic(a.length) and a.mode not in ("constant", "edge") for a in plan.axes):
            raise Fault("samples a border that repeats with the item", way_out="use mode 'edge'")
        positions, stored = item.filled(node.inputs[0], positions), item.stored(plan)
        if plan.frame != "moves":
            positions = jnp.stack(in_pixels(positions, item.own(plan.lengths), plan.frame), -1)
            stored = replace(stored, frame="pixels")
        for axis, dim in zip(plan.axes, plan.layout(grid.shape).axes):
            if is_symbolic(axis.length):  # The filler becomes the item's border.
                grid = item.bordered(grid, Border(dim, axis.length, 0, 0, axis.mode))
        return item.bind(node, [positions, grid], plan=stored)
