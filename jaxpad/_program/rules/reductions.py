"""Operations that work along whole axes: reductions, products, running sums, sorts and FFTs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxpad._arrays.dtypes import highest, lowest
from jaxpad._program.items import Item, ragged_dims
from jaxpad._program.read.graph import Fault, Link, Node, Track
from jaxpad._program.rule import MIXES, SUMS, Outside, Rule, moved, other_dims, without

# For each way to combine two values, by NumPy's name: the value that changes no other.
NEUTRAL: dict[str, Callable[[np.dtype], np.ndarray]] = {
    "add": partial(np.zeros, ()),
    "multiply": partial(np.ones, ()),
    "maximum": lowest,
    "minimum": highest,
    "logaddexp": lowest,
    "bitwise_and": lambda dtype: ~np.zeros((), dtype),
    "bitwise_or": partial(np.zeros, ()),
    "bitwise_xor": partial(np.zeros, ()),
}
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "multiply",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "reduce_and": "bitwise_and",
    "reduce_or": "bitwise_or",
    "reduce_xor": "bitwise_xor",
}
_RUNNING = {
    "cumsum": "add",
    "cumprod": "multiply",
    "cummax": "maximum",
    "cummin": "minimum",
    "cumlogsumexp": "logaddexp",
}
_WHOLE = "works on the whole axis at once"


def neutral_value(node: Node, combiner: str) -> np.ndarray:
    return NEUTRAL[combiner](node.inputs[0].dtype)


class Reduction(Rule):
    primitives, parameters = " ".join(_REDUCTIONS), "axes"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if track.dim in node.params["axes"]:
            raise Fault(SUMS)
        return without(track, node.params["axes"])

    def summed_dims(self, node: Node, place: int) -> Sequence[int]:
        return node.params["axes"]

    def combiner(self, node: Node) -> str:
        return _REDUCTIONS[node.name]

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside(neutral_value(node, self.combiner(node)), node.params["axes"])


class Search(Reduction):
    """The index of an extreme, which parts of an axis do not give."""

    primitives, parameters = "argmax argmin", "axes index_dtype"

    def summed_dims(self, node: Node, place: int) -> Sequence[int]:
        return ()

    def combiner(self, node: Node) -> str:
        return "maximum" if node.name == "argmax" else "minimum"


class Moments(Reduction):
    """It keeps the axes that it sums over. Its first operand weighs the others."""

    primitives, masks_items = "jaxpad_moments", True

    def link(self, node: Node, place: int, track: Track) -> Link:
        super().link(node, place, track)
        return moved(track)

    def combiner(self, node: Node) -> str:
        return "add"

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside(0, node.params["axes"])

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        weights = item.filled(node.inputs[0], operands[0], 0, node.params["axes"])
        return item.bind(node, [weights, *operands[1:]])


class Product(Rule):
    primitives = "dot_general"
    parameters, is_cheap = "dimension_numbers precision preferred_element_type", False

    def link(self, node: Node, place: int, track: Track) -> Link:
        summed, batches = node.params["dimension_numbers"]
        if track.dim in summed[place]:
            raise Fault(MIXES)
        if track.dim in batches[place]:
            return moved(track, batches[place].index(track.dim))
        free = [other_dims(len(a.shape), (*s, *b)) for a, s, b in zip(node.inputs, summed, batches)]
        return moved(track, len(batches[0]) + place * len(free[0]) + free[place].index(track.dim))

    def summed_dims(self, node: Node, place: int) -> Sequence[int]:
        return node.params["dimension_numbers"][0][place]

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside(0, self.summed_dims(node, place))


class AlongAxes(Rule):
    """It passes the other axes by, and takes no piece of its own."""

    primitives = "approx_top_k fft reduce sort top_k"
    parameters = """
        aggregate_to_topk axis computation dimension dimensions fft_lengths fft_type is_max_k
        is_stable jaxpr k num_keys recall_target reduction_dimension
        reduction_input_size_override"""

    def axes(self, node: Node) -> Sequence[int]:
        params, ndim = node.params, len(node.inputs[0].shape)
        if node.name == "fft":
            return range(ndim - len(params["fft_lengths"]), ndim)
        names = [name for name in ("axis", "dimension", "reduction_dimension") if name in params]
        return params.get("dimensions", [(params[names[0]] if names else -1) % ndim])

    def link(self, node: Node, place: int, track: Track) -> Link:
        if track.dim in self.axes(node):
            raise Fault(_WHOLE)
        return without(track, self.axes(node)) if node.name == "reduce" else moved(track)

    def can_be_sampled(self, node: Node) -> bool:
        return False

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if set(self.axes(node)) & set(ragged_dims(node.inputs[0].shape)):
            raise Fault(_WHOLE)
        return item.bind(node, operands)


class Running(AlongAxes):
    primitives, parameters = " ".join(_RUNNING), "axis reverse"

    def combiner(self, node: Node) -> str:
        return _RUNNING[node.name]

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside(neutral_value(node, self.combiner(node)), self.axes(node))

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        return item.filled(node, item.bind(node, operands), 0, self.axes(node))
