"""Changes to a program that spare an item some passes over its memory. Its results stay."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import jax.numpy as jnp

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.derivatives import nodes_in
from jaxpad._program.items import Item, ragged_dims
from jaxpad._program.lengths.domain import Domain
from jaxpad._program.lengths.length import Length, lengths_in
from jaxpad._program.read.graph import Node, Program, Shape, scalar_behind
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import gathers, moves, pointwise, reductions, windows

# These treat the positions of an axis alike, in whatever order those are stored.
_KEEP_NO_ORDER = (
    pointwise.Pointwise
    | reductions.Product
    | reductions.Reduction
    | moves.Broadcast
    | moves.Squeeze
    | moves.Stack
    | moves.Transpose
)


def fuse(program: Program, domain: Domain) -> None:
    for node in nodes_in(program):
        fused = _with_its_pad(node, domain) or _with_its_bias(node) or _with_its_shift(node)
        if changed := fused or _with_a_narrow_divisor(node):
            vars(node).update(vars(changed))


def _with_its_pad(node: Node, domain: Domain) -> Node | None:
    """For a convolution, the same with the zeros of the pad before it as its own padding."""
    if node.name != "conv_general_dilated" or node.inputs[0].name != "pad":
        return None
    (pad, *others), params = node.inputs, node.params
    (x, fill), config = pad.inputs, pad.params["padding_config"]
    batch, channels, *dims = params["dimension_numbers"].lhs_spec
    amounts = [n for pair in (*config, *params["padding"]) for n in pair]
    is_plain = scalar_behind(fill) == 0 and max(params["lhs_dilation"]) == 1
    is_spatial = not any((*config[batch], *config[channels], *(own[2] for own in config)))
    if not (is_plain and is_spatial) or min(domain.extremes(n)[0] for n in amounts) < 0:
        return None
    padding = ((a + config[d][0], b + config[d][1]) for d, (a, b) in zip(dims, params["padding"]))
    return replace(node, inputs=[x, *others], params=params | {"padding": tuple(padding)})


def _with_its_bias(node: Node) -> Node | None:
    """For an addition, the convolution before it with the bias as a third operand."""
    if node.name != "add" or node.inputs[0].name != "conv_general_dilated":
        return None
    convolution, bias = node.inputs
    if not ragged_dims(convolution.shape):  # It is computed as it was traced.
        return None
    channels = convolution.params["dimension_numbers"].out_spec[1]
    line = with_lengths([1] * len(node.shape), [(channels, convolution.shape[channels])])
    if len(convolution.inputs) > 2 or ragged_dims(bias.shape) or bias.shape != line:
        return None
    return replace(convolution, inputs=[*convolution.inputs, bias], order=node.order)


def _with_its_shift(node: Node) -> Node | None:
    """For the `exp(x - maximum)` of a softmax."""
    if node.name != "exp" or node.inputs[0].name != "sub":
        return None
    x, shift = node.inputs[0].inputs
    is_real = jnp.issubdtype(node.dtype, jnp.floating) and node.dtype.itemsize > 1
    if not (is_real and ragged_dims(node.shape) and x.shape == node.shape and shift.shape):
        return None
    return replace(node, name="shifted_exp", inputs=[x, shift])


def _with_a_narrow_divisor(node: Node) -> Node | None:
    """For a division by a broadcast. Its divisor is then masked before it is spread."""
    if node.name != "div" or node.inputs[1].name != "broadcast_in_dim":
        return None
    x, divisor = node.inputs
    keeps_its_dims = [*divisor.params["broadcast_dimensions"]] == [*range(len(node.shape))]
    fits = keeps_its_dims and x.shape == node.shape
    return replace(node, inputs=[x, divisor.inputs[0]]) if fits else None


def loose_lengths(program: Program, domain: Domain) -> dict[Hashable, Shape]:
    """The merged axes whose filler may stay where it is, between their rows, and their factors.

    That holds if nothing minds the order of their positions, as a norm and attention do not.
    """
    item, nodes = Item(domain, ()), nodes_in(program)
    factors: dict[Hashable, Shape] = {}
    ordered = {n.key for n in lengths_in([end.shape for ends in program for end in ends])}
    ties: list[set[Hashable]] = []  # If one is merged into another, both are loose or neither is.
    for node in nodes:
        lengths = {n.key: n for n in lengths_in([each.shape for each in (node, *node.inputs)])}
        if node.name == "reshape" and not node.params["dimensions"]:
            for merged, apart in _merges(item, node):
                inner = {n.key for n in lengths_in(apart) if factors.get(n.key)}
                ordered.update({n.key for n in lengths_in(apart)} - inner)
                ties.append(inner | {n.key for n in lengths_in(merged)})
                own = _factors(merged, [m for n in apart for m in factors.get(_key(n)) or [n]])
                for length in lengths_in(merged):
                    keys = list(map(_key, factors.setdefault(length.key, own)))
                    is_exact = math.prod(item.stored(own)) == item.stored(length)
                    if not (own and is_exact and keys == list(map(_key, own))):
                        ordered.add(length.key)
        else:
            ordered.update(n.key for n in _in_order(node, list(lengths.values())))
        for a in lengths.values():  # Two formulas of one length must be stored alike.
            if any(a is not b and domain.are_equal(a, b) for b in lengths.values()):
                ordered.add(a.key)
    while broken := [tie for tie in ties if tie & ordered and not tie <= ordered]:
        ordered.update(*broken)
    return {key: own for key, own in factors.items() if key not in ordered}


def _key(length: int) -> Hashable:
    return getattr(length, "key", length)


def _merges(item: Item, reshape: Node) -> Iterator[tuple[list[int], list[int]]]:
    """Each group of dimensions that it changes, on the side where more is merged and the other."""

    def parts(side: list[int]) -> tuple[int, ...]:
        return len(lengths_in(side)), len(side), math.prod(n for n in side if not is_symbolic(n))

    for sides in moves.groups_of(item, reshape.inputs[0].shape, reshape.shape):
        merged, apart = sorted(([n for n in side if n != 1] for side in sides), key=parts)
        if len(merged) > 1 or len(apart) > 1:
            yield merged, apart


def _factors(merged: list[int], apart: list[int]) -> Shape:
    """Those of the last dimension. The others share out the channels, as a norm's groups do."""
    groups, (first, *rest) = merged[:-1], apart
    if groups and (is_symbolic(*groups, first) or first % math.prod(groups)):
        return ()
    factors = tuple(n for n in (first // math.prod(groups), *rest) if n != 1)
    return () if moves.keeps_order(factors) else factors


def _in_order(node: Node, lengths: list[Length]) -> list[Length]:
    """Those of its `lengths` on which it minds the order."""
    rule = rule_of(node)
    if node.name == "custom_call":  # Its derivative has not been read yet.
        return lengths_in([lengths, [n.shape for n in nodes_in(node.params["custom"].body)]])
    if rule.has_programs or node.name == "input":
        return lengths_in([node.params.get("length")])
    if isinstance(rule, windows.Crop | windows.Join | gathers.DynamicSlice):
        pairs = (pair for x in node.inputs for pair in zip(x.shape, node.shape))
        return lengths_in([(a, b) for a, b in pairs if a != b])
    return (
        []
        if isinstance(rule, _KEEP_NO_ORDER) and not isinstance(rule, reductions.Search)
        else lengths
    )
