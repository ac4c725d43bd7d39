"""Operations that only move elements, and keep every position of an axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import arange, take
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.items import Item, fitted
from jaxpad._program.lengths.length import Values, lengths_in
from jaxpad._program.read.graph import Fault, Link, Node, Params, Shape, Track
from jaxpad._program.rule import Rule, moved, without
from jaxpad._program.rules.reductions import AlongAxes

SCATTERS = "scatters the axis over others"


class Move(Rule):
    only_moves = True

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if node.inputs[0] in item.clean:
            item.clean.add(node)
        return item.bind(node, operands)


class Transpose(Move):
    primitives, parameters = "transpose", "permutation"

    def link(self, node: Node, place: int, track: Track) -> Link:
        return moved(track, node.params["permutation"].index(track.dim))


class Squeeze(Move):
    primitives, parameters = "squeeze", "dimensions"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if track.dim in node.params["dimensions"]:
            raise Fault("takes out one position")
        return without(track, node.params["dimensions"])


class Broadcast(Rule):
    primitives, parameters, only_moves = "broadcast_in_dim", "broadcast_dimensions shape", True

    def link(self, node: Node, place: int, track: Track) -> Link:
        return moved(track, node.params["broadcast_dimensions"][track.dim])

    def idle(self, like: Node, x: Node) -> Node | None:
        if x.shape != like.inputs[0].shape or len(x.shape) != len(like.shape):
            return None
        return replace(like, shape=x.shape, inputs=[x], params=like.params | {"shape": x.shape})

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        return node.params | {"shape": shape}


class Stack(Rule):
    primitives, parameters = "stack", "axis"

    def link(self, node: Node, place: int, track: Track) -> Link:
        return moved(track, track.dim + (node.params["axis"] <= track.dim))


class Unstack(Move):
    primitives, parameters = "unstack", "axis"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if node.params["axis"] == track.dim:
            raise Fault("steps along the axis, as a recurrence does")
        return without(track, [node.params["axis"]])


class Repeat(Rule):
    primitives, parameters, only_moves = "tile", "reps", True

    def link(self, node: Node, place: int, track: Track) -> Link:
        return Link(track.dim, track.outer * node.params["reps"][track.dim])

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x,), source, repeats = operands, node.inputs[0].shape, node.params["reps"]
        if not lengths_in([(n, k) for n, k in zip(source, repeats) if k != 1]):
            return item.bind(node, operands)
        for dim, length in enumerate(item.own(source)):
            x = jnp.take(x, arange(item.stored(node.shape[dim])) % length, dim)
        return x


class Flip(AlongAxes):
    primitives, parameters = "rev", "dimensions"

    def can_be_sampled(self, node: Node) -> bool:
        return True

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        for dim in node.params["dimensions"]:
            x = take(x, item.own(node.shape[dim]) - 1 - arange(x.shape[dim]), dim)
        return x


def after_reshape(track: Track, old: Sequence[int], new: Sequence[int]) -> Track:
    """In row-major order, the axis stays behind as many elements as it was."""
    ahead = math.prod(old[: track.dim]) * track.outer
    dim = next((d for d in range(len(new)) if math.prod(new[: d + 1]) > ahead), None)
    if dim is None or ahead % math.prod(new[:dim]):
        raise Fault(SCATTERS)
    return Track(dim, outer=ahead // math.prod(new[:dim]))


class Reshape(Rule):
    primitives, parameters, only_moves = "reshape", "dimensions new_sizes", True

    def link(self, node: Node, place: int, track: Track) -> Link:
        old, new = node.inputs[0].shape, node.shape
        if order := node.params["dimensions"]:  # It transposes first.
            old, track = tuple(old[d] for d in order), replace(track, dim=order.index(track.dim))
        after = after_reshape(track, old, new)
        if new[after.dim] % after.outer:
            raise Fault(SCATTERS)
        was, now = math.prod(old[track.dim + 1 :]), math.prod(new[after.dim + 1 :])
        return Link(
            after.dim,
            after.outer,
            Fraction(was, now),
            lambda first, last: (first * now // was, ((last + 1) * now - 1) // was),
        )

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        return node.params | {"new_sizes": shape}

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x,) = operands
        old, new = node.inputs[0].shape, node.shape
        if order := node.params["dimensions"]:
            x, old = x.transpose(order), tuple(old[dim] for dim in order)
        groups = groups_of(item, old, new)
        sizes = [math.prod(item.stored(shape)) for shape, _ in groups]
        wanted = [math.prod(item.stored(shape)) for _, shape in groups]
        stays = [
            (keeps_order(a) and keeps_order(b))
            or any(n.key in item.loose for n in lengths_in([a, b]))
            for a, b in groups
        ]
        if all(stays) and sizes == wanted:
            if node.inputs[0] in item.clean:
                item.clean.add(node)
            return x.reshape(item.stored(new))

        # Filler would lie between the item's elements, as between the rows of a flattened picture.
        x = x.reshape(sizes)
        for dim, (was, now) in enumerate(groups):
            if stays[dim]:
                x = fitted(x, with_lengths(x.shape, [(dim, wanted[dim])]))
            else:
                places = _renumbered(arange(wanted[dim]), item.stored(now), item.own(now))
                x = take(x, _renumbered(places, item.own(was), item.stored(was)), dim)
        return x.reshape(item.stored(new))


def groups_of(item: Item, old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The runs of dimensions that hold the same elements before and after."""
    edges = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        is_later = i > edges[-1][0] and j > edges[-1][1]
        if is_later and item.domain.are_equal(math.prod(old[:i]), math.prod(new[:j])):
            edges.append((i, j))
    edges.append((len(old), len(new)))
    return [(old[a:i], new[b:j]) for (a, b), (i, j) in itertools.pairwise(edges)]


def keeps_order(group: Shape) -> bool:
    """Whether an item's elements come first when the dimensions are flattened."""
    lengths = [length for length in group if is_symbolic(length) or length != 1]
    return not is_symbolic(*lengths[1:])


def _renumbered(flat: jax.Array, old: Sequence[Values], new: Sequence[Values]) -> jax.Array:
    """The same places, in row-major order within another shape."""
    result, stride = jnp.zeros_like(flat), 1
    for was, now in zip(old[:0:-1], new[:0:-1]):
        flat, place = jnp.divmod(flat, jnp.maximum(was, 1))
        result, stride = result + place * stride, stride * now
    return result + flat * stride
