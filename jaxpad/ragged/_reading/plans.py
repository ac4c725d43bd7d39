"""The rules for jaxpad's own primitives, whose plans hold symbolic lengths."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.axes import along, arange, keep, part
from jaxpad._arrays.dtypes import accumulator
from jaxpad._arrays.neighbours import in_pixels
from jaxpad._ops.convolution import Call
from jaxpad._plan.bins import Bins
from jaxpad._plan.border import Border
from jaxpad._plan.fir import Fir
from jaxpad._plan.items import ItemBins
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.regions import Anywhere, Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.window import Window
from jaxpad._primitives.stencil import stencil
from jaxpad._program import plans
from jaxpad._program.evaluate import compute
from jaxpad._program.filler import fill_of
from jaxpad._program.graph import Fault, Node
from jaxpad._program.rebind import gives_taps, winning_taps
from jaxpad.ragged._reading.formulas import lengths_in
from jaxpad.ragged._reading.item import Item
from jaxpad.ragged._reading.resampling import resample


def by_plan(item: Item, node: Node, x: jax.Array, *others: Any) -> Any:
    name = node.name.removeprefix("jaxpad_")
    if name not in _RULES:
        raise Fault("is a gradient or takes sizes of its own, and has no rule for items")
    if not lengths_in(plans.plans_of(node)) and not any(map(lengths_in, _shared(node))):
        return item.bind(node, [x, *others])  # Only its batch is ragged.
    return _RULES[name](item, node, x, *others)


def sample(item: Item, node: Node, positions: jax.Array, grid: jax.Array, *others: Any) -> Any:
    """The positions are turned into pixels first, since their frame is the item's own."""
    plan = node.params["plan"]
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


def _shared(node: Node) -> list[Any]:
    return [operand.shape for operand in node.inputs[1:]] if "conv" in node.name else []


def _stencil(item: Item, node: Node, x: jax.Array) -> jax.Array:
    stencils = node.params["stencils"]
    if not node.params["transposed"]:
        return _apply(item, stencils, node.inputs[0], x)
    result = Node("result", node.shape, node.dtype)
    forward = functools.partial(_apply, item, stencils, result)
    adjoint = jax.vjp(forward, jnp.zeros(item.stored(node.shape), node.dtype))[1]
    return adjoint(item.filled(node.inputs[0], x))[0]


def _apply(item: Item, stencils: Sequence[Any], source: Node, x: jax.Array) -> Any:
    if isinstance(stencils[0], Border):
        return _with_borders(item, stencils, x)
    if isinstance(stencils[0], Resampling):
        return resample(item, stencils, x)
    x = item.filled(source, x)
    if isinstance(stencils[0], Fir):
        return stencil(x, item.stored(stencils))
    y = x.astype(accumulator(x.dtype))
    for plan in stencils:
        regions = plan.regions if isinstance(plan, Mean) else plan
        if isinstance(regions, Bins):
            is_inside = _members(item, regions, y)
            y = keep(is_inside, jnp.expand_dims(y, plan.axis - 1)).sum(plan.axis)
            counts = is_inside.sum(plan.axis).astype(y.dtype)
        else:
            y, _, window = _placed(item, regions, y, 0)
            y, outputs = stencil(y, [window]), arange(window.count)
            counts = item.own(regions).taps_inside(outputs, getattr(plan, "count_pad", False))
            counts = along(counts.astype(y.dtype), plan.axis, y.ndim)
        y = y / jnp.maximum(counts, 1) if isinstance(plan, Mean) else y
    return y.astype(x.dtype)


def _with_borders(item: Item, borders: Sequence[Border], x: jax.Array) -> jax.Array:
    for border in borders:
        if is_symbolic(border.before, border.after) or border.before or border.after:
            x = item.bordered(x, border)
    return x


def _members(item: Item, bins: Bins, x: jax.Array) -> jax.Array:
    """Which positions each bin has, along an axis for the bins before that of the positions."""
    plan, ndim = ItemBins(bins.axis, x.shape[bins.axis], bins.count), x.ndim + 1
    first, taps, _ = plan.ranges(
        item.own(bins.length), along(arange(bins.count), bins.axis - 1, ndim)
    )
    positions = along(arange(plan.length), bins.axis, ndim)
    return (positions >= first) & (positions < first + taps)


def _placed(item: Item, window: Window, x: jax.Array, fill: Any) -> tuple[jax.Array, Any, Window]:
    """The operand, its item's length, and windows over it that give all the stored outputs."""
    x, before, length = item.aligned(x, x.ndim + window.axis, window.length, window.before, fill)
    if is_symbolic(window.size):  # It is the whole item.
        return x, length, Window(window.axis, x.shape[window.axis], x.shape[window.axis])
    stored = replace(window, length=x.shape[window.axis], before=before, after=0)
    return x, length, stored.with_count(item.stored(window.count))


def _sliding(item: Item, node: Node, x: jax.Array, *others: Any) -> Any:
    regions, fill = plans.plans_of(node), fill_of(node, [x])
    x = item.filled(node.inputs[0], x, fill)
    if any(isinstance(plan, Bins) for plan in regions):
        return _maxima_of_bins(item, node, x, fill)
    windows, is_real = [], jnp.ones_like(x, bool)
    for window in regions:
        x, _, stored = _placed(item, window, x, fill)
        is_real = _placed(item, window, is_real, False)[0] if gives_taps(node) else is_real
        windows.append(stored)
        if is_symbolic(window.size) and (node.params.get("with_taps") or others):
            raise Fault("numbers the positions of a window whose size varies with the item")
    params = item.stored(node.params) | {plans.PRIMITIVES[node.name]: tuple(windows)}
    if gives_taps(node) and is_symbolic(*(window.before for window in regions)):
        return item.filled(node, winning_taps(node, params, x, is_real))
    return item.filled(node, compute(node, [x, *others], params))


def _maxima_of_bins(item: Item, node: Node, x: jax.Array, lowest: Any) -> jax.Array:
    if node.name != "jaxpad_window_max" or node.params["with_taps"]:
        raise Fault("numbers the positions of bins that vary with the item")
    for plan in reversed(node.params["regions"]):  # So the first in row-major order wins a tie.
        if not isinstance(plan, Bins):
            plan = Bins(plan.axis, plan.length, plan.count)
        if is_symbolic(plan.count):  # The axis is kept.
            continue
        spread = keep(_members(item, plan, x), jnp.expand_dims(x, plan.axis - 1), lowest)
        x = jnp.take_along_axis(x, spread.argmax(plan.axis), plan.axis)
    return item.filled(node, x)


def _lengthened(item: Item, window: Window) -> tuple[Window, Any]:
    """For an adjoint: windows with the least padding, and where in their grid an item starts."""
    least, most = item.formulas.extremes(window.before)
    stored = replace(
        window, length=item.stored(window.length) + most - least, before=least, after=0
    )
    start = item.own(window.before) - least if least < most else None
    return stored.with_count(item.stored(window.count)), start


def _cropped(item: Item, y: jax.Array, windows: Sequence[Window], starts: Sequence[Any]) -> Any:
    for window, start in zip(windows, starts):
        if start is not None:
            y = part(y, start, item.stored(window.length), y.ndim + window.axis)
    return y


def _fold(item: Item, node: Node, x: jax.Array) -> jax.Array:
    stored, starts = zip(*(_lengthened(item, window) for window in node.params["windows"]))
    y = item.bind(node, [item.filled(node.inputs[0], x)], windows=stored)
    return _cropped(item, y, node.params["windows"], starts)


def _conv(item: Item, node: Node, x: jax.Array, kernel: jax.Array, bias: Any = None) -> jax.Array:
    plan = _plain_plan(node)
    x = _with_borders(item, [window.border for window in plan.windows], x)
    windows, fine = plan.inner.windows, []
    if is_symbolic(*(window.before for window in windows)):
        shape = with_lengths(node.inputs[0].shape, ((w.axis, w.length) for w in windows))
        x = item.filled(Node("border", shape, x.dtype), x)
    stored = []
    for window in windows:
        x, length, own = _placed(item, window, x, 0)
        fine.append(length)
        stored.append(own)
    call = Call(x, kernel, bias, replace(plan, windows=tuple(stored)), (), False, x.dtype)
    return call.run_within([item.own(window.count) for window in windows], fine)


def _conv_transpose(
    item: Item, node: Node, x: jax.Array, kernel: jax.Array, bias: Any = None
) -> Any:
    plan = _plain_plan(node)
    windows = plan.inner.windows
    stored, starts = zip(*(_lengthened(item, window) for window in windows))
    fine = [
        item.own(w.length) + (0 if start is None else start) for w, start in zip(windows, starts)
    ]
    has_borders = any(window.mode != "constant" for window in plan.windows)
    fused = None if has_borders else bias
    call = Call(x, kernel, fused, replace(plan, windows=stored), (), True, x.dtype)
    y = _cropped(item, call.run_within([item.own(w.count) for w in windows], fine), windows, starts)
    if not has_borders:
        return y
    extend = functools.partial(_with_borders, item, [window.border for window in plan.windows])
    (y,) = jax.vjp(extend, jnp.zeros(item.stored(node.shape), y.dtype))[1](y)
    return y if bias is None else y + along(bias, plan.layout(()).channel_axis, y.ndim)


def _plain_plan(node: Node) -> Any:
    plan = node.params["plan"]
    if plan.is_ragged or plan.stacks or any(map(lengths_in, _shared(node))):
        raise Fault("has sizes of its own, or a kernel that varies with the item or with a batch")
    return plan.as_a_part()


def _last_writers(item: Item, node: Node, indices: jax.Array) -> jax.Array:
    """It renumbers the positions too, from the item's rows to those of the storage."""
    lengths = [plan.length for plan in node.params["regions"]]
    is_inside = (indices >= 0) & (indices < functools.reduce(jnp.multiply, item.own(lengths)))
    places = jnp.unravel_index(indices, item.own(lengths))
    flat = jnp.ravel_multi_index(places, item.stored(lengths), mode="clip").astype(np.int32)
    return item.bind(node, [item.filled(node.inputs[0], keep(is_inside, flat, -1), -1)])


def _place(item: Item, node: Node, x: jax.Array, numbers: jax.Array) -> jax.Array:
    if not isinstance(node.params["regions"][0], Anywhere):
        raise Fault("is a gradient, and has no rule for items")
    return item.bind(node, [x, numbers])


_RULES: dict[str, Any] = {
    "stencil": _stencil,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "window_max": _sliding,
    "window_norm": _sliding,
    "pick": _sliding,
    "unfold": _sliding,
    "fold": _fold,
    "last_writers": _last_writers,
    "place": _place,
}
