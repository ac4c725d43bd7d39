"""What all of lax's windows share, and the simplest of them: crops, pads and joins."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, part, take
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.items import Item, fitted
from jaxpad._program.lengths.length import Values
from jaxpad._program.read.graph import Link, Node, Params, Shape, Slide, Track
from jaxpad._program.rule import Crossing, Outside, Rule, replaced

Amounts = tuple[int, int]  # Of padding, before and after.


class Windowed(Rule):
    """Its first operand is read through a window. A piece has no padding of its own."""

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        raise NotImplementedError

    def params_for(
        self, node: Node, operands: Sequence[jax.Array], shape: Shape, crossings: Sequence[Crossing]
    ) -> Params:
        params = self.resized(node, operands, shape)
        for crossing in crossings:
            params = self.moved(node, params, crossing)
        return params

    def for_piece(
        self,
        node: Node,
        operands: Sequence[jax.Array],
        shape: Shape,
        crossings: Sequence[Crossing] = (),
    ) -> jax.Array:
        return self.compute(node, operands, self.params_for(node, operands, shape, crossings))


class Sliding(Windowed):
    """One of lax's, whose windows a `Slide` describes."""

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        raise NotImplementedError

    def link(self, node: Node, place: int, track: Track) -> Link:
        slide = self.slide(node, place, track.dim)
        ratio = Fraction(int(slide.spacing), int(slide.stride))  # They may be NumPy's.
        return Link(track.dim, track.outer, ratio, slide.reach, slide)

    def amounts(self, node: Node, crossing: Crossing) -> Amounts:
        slide, inputs, outputs = (
            self.slide(node, 0, crossing.dim),
            crossing.inputs,
            crossing.outputs,
        )
        before = slide.before + inputs.start * slide.spacing - outputs.start * slide.stride
        return before, _after(slide._replace(before=before), len(inputs), len(outputs))


def _after(slide: Slide, inputs: int, outputs: int) -> int:
    """The padding at the end with which so many inputs give so many outputs."""
    span = (outputs - 1) * slide.stride + slide.extent
    return span - slide.before - ((inputs - 1) * slide.spacing + 1)


class ForItems(NamedTuple):
    """An operand, and for each axis how it gives all the stored outputs."""

    array: jax.Array
    padding: tuple[Amounts, ...]
    spacings: tuple[int, ...]
    lengths: list[Values]  # The item's own in that array.


def padded_for_items(
    item: Item,
    node: Node,
    x: jax.Array,
    slides: dict[int, Slide],
    counts: Sequence[int],
    fill: ArrayLike,
) -> ForItems:
    """There is a count of outputs for each of the `slides`, which are by dimension."""
    slides, lengths = dict(slides), {dim: node.inputs[0].shape[dim] for dim in slides}
    for dim, slide in slides.items():
        if slide.spacing > 1 and is_symbolic(slide.before):  # It can only move once spread out.
            config = replaced([(0, 0, 0)] * x.ndim, dim, (0, 0, slide.spacing - 1))
            x = lax.pad(x, jnp.asarray(fill, x.dtype), config)
            lengths[dim], slides[dim] = (
                (lengths[dim] - 1) * slide.spacing + 1,
                slide._replace(spacing=1),
            )
    x, moves = item.aligned(x, {dim: slide.before for dim, slide in slides.items()}, fill)
    padding = []
    for (dim, slide), count in zip(slides.items(), counts):
        before = item.domain.extremes(slide.before)[0]
        stored = slide._replace(extent=item.stored(slide.extent), before=before)
        padding.append((before, _after(stored, x.shape[dim], item.stored(count))))
    spacings = tuple(slide.spacing for slide in slides.values())
    return ForItems(x, tuple(padding), spacings, [item.own(lengths[d]) + moves[d] for d in slides])


def at_least(x: jax.Array, dim: int, length: int) -> jax.Array:
    return fitted(x, with_lengths(x.shape, [(dim, max(x.shape[dim], length))]))


def with_whole_axes(node: Node, name: str, x: jax.Array) -> Params:
    """Where the parameter `name` has a whole axis of the first operand, it gets that of `x`."""
    lengths = zip(node.params[name], node.inputs[0].shape, x.shape)
    return node.params | {
        name: tuple(now if entry == was else entry for entry, was, now in lengths)
    }


class Crop(Sliding):
    primitives, parameters, only_moves = "slice", "limit_indices start_indices strides", True

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        strides = node.params["strides"]
        return Slide(1, strides[dim] if strides else 1, -node.params["start_indices"][dim])

    def idle(self, like: Node, x: Node) -> Node | None:
        if len(x.shape) != len(like.shape) or set(like.params["strides"] or [1]) != {1}:
            return None
        box = {"start_indices": (0,) * len(x.shape), "limit_indices": x.shape}
        return replace(like, shape=x.shape, inputs=[x], params=like.params | box)

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        slides = (self.slide(node, 0, dim) for dim in range(len(shape)))
        limits = ((count - 1) * s.stride + 1 - s.before for s, count in zip(slides, shape))
        return node.params | {"limit_indices": tuple(limits)}

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        return params | {
            "start_indices": replaced(params["start_indices"], crossing.dim, 0),
            "limit_indices": replaced(params["limit_indices"], crossing.dim, len(crossing.inputs)),
        }

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        for dim, count in enumerate(item.stored(node.shape)):
            slide = self.slide(node, 0, dim)
            least, most = item.domain.extremes(-slide.before)
            span = (count - 1) * slide.stride + 1
            x = at_least(x, dim, most + span)
            if least < most:
                x, most = part(x, item.own(-slide.before), span, dim), 0
            x = lax.slice_in_dim(x, most, most + span, slide.stride, dim)
        return x


class LaxPad(Sliding):
    primitives, parameters = "pad", "padding_config"

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        before, _, interior = node.params["padding_config"][dim]
        return Slide(before=before, spacing=interior + 1)

    def outside(self, node: Node, place: int) -> Outside | None:
        return None if place else Outside(operand=1)

    def idle(self, like: Node, x: Node) -> Node | None:
        params = {"padding_config": ((0, 0, 0),) * len(x.shape)}
        return replace(like, shape=x.shape, inputs=[x, like.inputs[1]], params=params)

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        config, dim = params["padding_config"], crossing.dim
        entry = *self.amounts(node, crossing), config[dim][2]
        return params | {"padding_config": replaced(config, dim, entry)}

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        x, fill = operands
        slides = {dim: self.slide(node, 0, dim) for dim in range(x.ndim)}
        x, padding, spacings, _ = padded_for_items(item, node, x, slides, node.shape, fill)
        config = [(*amounts, spacing - 1) for amounts, spacing in zip(padding, spacings)]
        return item.filled(node, item.bind(node, [x, fill], padding_config=tuple(config)))


class Join(Sliding):
    primitives, parameters = "concatenate", "dimension"

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        earlier = node.inputs[:place] if dim == node.params["dimension"] else []
        return Slide(before=sum(operand.shape[dim] for operand in earlier))

    def for_item(self, item: Item, node: Node, *parts: jax.Array) -> jax.Array:
        dim = node.params["dimension"]
        lengths = [operand.shape[dim] for operand in node.inputs]
        first = next((i for i, length in enumerate(lengths) if is_symbolic(length)), len(parts))
        y = lax.concatenate(parts[: first + 1], dim)
        y, starts = fitted(y, item.stored(node.shape)), itertools.accumulate(lengths, initial=0)
        # Each replaces the filler before it.
        for start, x in list(zip(starts, parts))[first + 1 :]:
            places = arange(y.shape[dim]) - item.own(start)
            if x.size:
                y = jnp.where(along(places >= 0, dim, y.ndim), take(x, places, dim), y)
        return y
