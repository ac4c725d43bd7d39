"""Pools, lax's and jaxpad's, and the other operations on the taps of windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.axes import all_of, keep
from jaxpad._arrays.dtypes import lowest
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.regions import Anywhere
from jaxpad._program.items import Item
from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute, value_of
from jaxpad._program.read.graph import Fault, Link, Node, Params, Shape, Slide, Track
from jaxpad._program.rule import SUMS, Crossing, Outside, moved, replaced
from jaxpad._program.rules.plans import (
    INDEXES,
    NO_RULE_FOR_ITEMS,
    Planned,
    cropped,
    lengthened,
    placed,
)
from jaxpad._program.rules.reductions import neutral_value
from jaxpad._program.rules.stencils import members
from jaxpad._program.rules.windows import Sliding, padded_for_items

_COMBINERS = {
    "reduce_window_sum": "add",
    "reduce_window_max": "maximum",
    "reduce_window_min": "minimum",
}


class LaxPool(Sliding):
    primitives = f"reduce_window {' '.join(_COMBINERS)}"
    parameters = (
        "base_dilation consts jaxpr padding window_dilation window_dimensions window_strides"
    )

    def slide(self, node: Node, place: int, dim: int) -> Slide:
        p = node.params
        extent = (p["window_dimensions"][dim] - 1) * p["window_dilation"][dim] + 1
        return Slide(
            extent, p["window_strides"][dim], p["padding"][dim][0], p["base_dilation"][dim]
        )

    def outside(self, node: Node, place: int) -> Outside | None:
        if place:
            return None
        combiner = _combiner_of(node)  # XLA counts the initial value once.
        return Outside(neutral_value(node, combiner)) if combiner else Outside(operand=1)

    def can_be_sampled(self, node: Node) -> bool:
        return node.name in _COMBINERS

    def check_movable(self, node: Node, link: Link | None = None) -> None:
        if _combiner_of(node):
            return
        if len(node.inputs) > 2:
            raise Fault("slides over several arrays at once")
        if node.inputs[1].is_known:
            initial = value_of(node.inputs[1])
            with calls.eagerly():
                reducer = node.params["jaxpr"], node.params["consts"]
                if jax.core.eval_jaxpr(*reducer, initial, initial)[0] != initial:
                    raise Fault(
                        f"starts from {initial}, which changes its result",
                        way_out="start from a neutral value, and combine the other with the result",
                    )

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        amounts = self.amounts(node, crossing)
        return params | {"padding": replaced(params["padding"], crossing.dim, amounts)}

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        self.check_movable(node)
        (x, *others), outside = operands, self.outside(node, 0)
        assert outside
        fill, slides = (
            outside.among(operands),
            {dim: self.slide(node, 0, dim) for dim in range(x.ndim)},
        )
        for dim, size in enumerate(node.params["window_dimensions"]):
            if is_symbolic(size):
                if not item.domain.are_equal(size, node.inputs[0].shape[dim]):
                    raise Fault(
                        "has a window whose size varies with the item, and is not all of it"
                    )
                slides[dim] = slides[dim]._replace(stride=1)
        x, padding, spacings, _ = padded_for_items(item, node, x, slides, node.shape, fill)
        y = item.bind(node, [x, *others], padding=padding, base_dilation=spacings)
        y = item.filled(node, y)
        item.clean.add(node)
        return y


def _combiner_of(node: Node) -> str | None:
    if node.name in _COMBINERS:
        return _COMBINERS[node.name]
    names = tuple(equation.primitive.name for equation in node.params["jaxpr"].eqns)
    return "add" if names == ("add",) else "multiply" if names == ("mul",) else None


class OverTaps(Planned):
    """It reads the taps of each window, and finds `fill` in the padding."""

    primitives, holder = "jaxpad_window_norm", "windows"

    def fill(self, node: Node) -> ArrayLike:
        return 0

    def outside(self, node: Node, place: int) -> Outside | None:
        return None if place else Outside(np.asarray(self.fill(node)))

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, *others), regions, fill = operands, self.plans(node.params), self.fill(node)
        x = item.filled(node.inputs[0], x, fill)
        if any(isinstance(plan, Bins) for plan in regions):
            return _maxima_of_bins(item, node, x, fill)
        windows, is_real = [], jnp.ones_like(x, bool)
        for window in regions:
            x, _, stored = placed(item, window, x, fill)
            is_real = placed(item, window, is_real, False)[0] if _gives_taps(node) else is_real
            windows.append(stored)
            if is_symbolic(window.size) and (node.params.get("with_taps") or others):
                raise Fault("numbers the positions of a window whose size varies with the item")
        params = self.with_plans(item.stored(node.params), windows)
        if _gives_taps(node) and is_symbolic(*(window.before for window in regions)):
            return item.filled(node, _winning_taps(node, params, x, is_real))
        return item.filled(node, compute(node, [x, *others], params))


class Maxima(OverTaps):
    primitives, holder, looks_at_the_ends = "jaxpad_window_max", "regions", True

    def fill(self, node: Node) -> ArrayLike:
        return lowest(node.inputs[0].dtype)

    def for_piece(
        self,
        node: Node,
        operands: Sequence[jax.Array],
        shape: Shape,
        crossings: Sequence[Crossing] = (),
    ) -> jax.Array:
        params = self.params_for(node, operands, shape, crossings)
        if not (crossings and _gives_taps(node)):
            return compute(node, operands, params)
        is_real = all_of(crossing.is_real(len(shape)) for crossing in crossings)
        return _winning_taps(node, params, operands[0], is_real)


def _gives_taps(node: Node) -> bool:
    return node.name == "jaxpad_window_max" and node.index == 1


def _winning_taps(node: Node, params: Params, x: jax.Array, is_real: jax.Array) -> jax.Array:
    """Those of a pool over a border that is written out. It can tie, but must never win."""

    def search(index: int, x: jax.Array) -> jax.Array:
        return compute(replace(node, index=index), [x], params)

    first_real = search(1, jnp.broadcast_to(is_real, x.shape))
    return jnp.where(search(0, x) == lowest(x.dtype), first_real, search(1, x))


def _maxima_of_bins(item: Item, node: Node, x: jax.Array, fill: ArrayLike) -> jax.Array:
    if node.name != "jaxpad_window_max" or node.params["with_taps"]:
        raise Fault("numbers the positions of bins that vary with the item")
    for plan in reversed(node.params["regions"]):  # So the first in row-major order wins a tie.
        if not isinstance(plan, Bins):
            plan = Bins(plan.axis, plan.length, plan.count)
        if is_symbolic(plan.count):  # The axis is kept.
            continue
        spread = keep(members(item, plan, x), jnp.expand_dims(x, plan.axis - 1), fill)
        x = jnp.take_along_axis(x, spread.argmax(plan.axis), plan.axis)
    return item.filled(node, x)


class Pick(OverTaps):
    primitives, holder = "jaxpad_pick", "regions"

    def link(self, node: Node, place: int, track: Track) -> Link:
        return moved(track) if place else super().link(node, place, track)


class Unfolding(OverTaps):
    primitives = "jaxpad_unfold"

    def link(self, node: Node, place: int, track: Track) -> Link:
        windows, axis = node.params["windows"], track.dim - len(node.inputs[0].shape)
        follows = axis >= windows[0].axis if node.params["taps_first"] else axis > windows[-1].axis
        return self.along(node, replace(track, dim=track.dim + len(windows) * follows), axis)


class Folding(Planned):
    primitives, holder, is_adjoint = "jaxpad_fold", "windows", True

    def link(self, node: Node, place: int, track: Track) -> Link:
        windows, axis = node.params["windows"], track.dim - len(node.inputs[0].shape)
        first_tap = windows[0].axis - len(windows) * node.params["taps_first"]
        if axis < first_tap:
            return self.along(node, track, axis + len(windows))
        if axis < first_tap + len(windows):
            raise Fault(SUMS)
        return self.along(node, replace(track, dim=track.dim - len(windows)), axis)

    def outside(self, node: Node, place: int) -> Outside | None:
        return Outside()

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        return self.on_grid(node, node.shape, shape)

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        stored, starts = zip(*(lengthened(item, window) for window in node.params["windows"]))
        y = item.bind(node, [item.filled(node.inputs[0], operands[0])], windows=stored)
        return cropped(item, y, node.params["windows"], starts)


class _Scattering(Planned):
    def along(self, node: Node, track: Track, axis: int) -> Link:
        if any(plan.axis == axis for plan in self.plans(node.params)):
            raise Fault(INDEXES)
        return moved(track)


class NormSlopes(_Scattering):
    primitives, holder = "jaxpad_norm_slopes", "windows"


class Placing(_Scattering):
    primitives, holder = "jaxpad_place", "regions"

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if not isinstance(node.params["regions"][0], Anywhere):
            raise Fault(NO_RULE_FOR_ITEMS)
        return item.bind(node, operands)


class LastWriters(_Scattering):
    primitives, holder = "jaxpad_last_writers", "regions"

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        """It renumbers the positions too, from the item's rows to those of the storage."""
        (indices,), lengths = operands, [plan.length for plan in node.params["regions"]]
        is_inside = (indices >= 0) & (indices < functools.reduce(jnp.multiply, item.own(lengths)))
        places = jnp.unravel_index(indices, item.own(lengths))
        flat = jnp.ravel_multi_index(places, item.stored(lengths), mode="clip").astype(np.int32)
        return item.bind(node, [item.filled(node.inputs[0], keep(is_inside, flat, -1), -1)])


class OfItems(Planned):
    """The primitives of `jaxpad.ragged`'s own layers. Their sizes share only the batch."""

    primitives, holder = "jaxpad_item_bands jaxpad_item_max jaxpad_item_stencil", "plans"

    def link(self, node: Node, place: int, track: Track) -> Link:
        axes = [plan.axis % len(node.inputs[0].shape) for plan in node.params["plans"]]
        is_the_batch = node.inputs[place].dtype == "int32" and track.dim == 0
        if not (is_the_batch if place else track.dim not in axes):
            raise Fault("takes the sizes of whole items")
        return moved(track)
