"""The rules for operations that move elements, such as reshapes, slices, joins and gathers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, keep, part, take
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._program.graph import Fault, Node, Shape
from jaxpad.ragged._reading.item import Item, fitted, ragged_dims


def reshape(item: Item, node: Node, x: jax.Array) -> jax.Array:
    old, new = node.inputs[0].shape, node.shape
    if order := node.params["dimensions"]:
        x, old = x.transpose(order), tuple(old[dim] for dim in order)
    groups = _groups(item, old, new)
    sizes = [math.prod(item.stored(shape)) for shape, _ in groups]
    wanted = [math.prod(item.stored(shape)) for _, shape in groups]
    if all(_keeps_order(a) and _keeps_order(b) for a, b in groups) and sizes == wanted:
        if node.inputs[0] in item.clean:
            item.clean.add(node)
        return x.reshape(item.stored(new))

    # Filler would lie between the item's elements, as between the rows of a flattened picture.
    x = x.reshape(sizes)
    for dim, (was, now) in enumerate(groups):
        if _keeps_order(was) and _keeps_order(now):
            x = fitted(x, with_lengths(x.shape, [(dim, wanted[dim])]))
        else:
            places = _renumbered(arange(wanted[dim]), item.stored(now), item.own(now))
            x = take(x, _renumbered(places, item.own(was), item.stored(was)), dim)
    return x.reshape(item.stored(new))


def _groups(item: Item, old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The runs of dimensions that hold the same elements before and after."""
    edges = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        is_later = i > edges[-1][0] and j > edges[-1][1]
        if is_later and item.formulas.are_equal(math.prod(old[:i]), math.prod(new[:j])):
            edges.append((i, j))
    edges.append((len(old), len(new)))
    return [(old[a:i], new[b:j]) for (a, b), (i, j) in itertools.pairwise(edges)]


def _keeps_order(group: Shape) -> bool:
    """Whether an item's elements come first when the dimensions are flattened."""
    lengths = [length for length in group if is_symbolic(length) or length != 1]
    return not is_symbolic(*lengths[1:])


def _renumbered(flat: jax.Array, old: Sequence[Any], new: Sequence[Any]) -> jax.Array:
    """The same places, in row-major order within another shape."""
    result, stride = jnp.zeros_like(flat), 1
    for was, now in zip(old[:0:-1], new[:0:-1]):
        flat, place = jnp.divmod(flat, jnp.maximum(was, 1))
        result, stride = result + place * stride, stride * now
    return result + flat * stride


def crop(item: Item, node: Node, x: jax.Array) -> jax.Array:
    params, ndim = node.params, len(node.shape)
    if node.name == "split":
        starts = with_lengths([0] * ndim, [(params["axis"], sum(params["sizes"][: node.index]))])
    else:
        starts = params["start_indices"]
    strides = params.get("strides") or [1] * ndim
    for dim, (start, stride, count) in enumerate(zip(starts, strides, item.stored(node.shape))):
        least, most = item.formulas.extremes(start)
        span = (count - 1) * stride + 1
        x = _at_least(x, dim, most + span)
        if least < most:
            x, most = part(x, item.own(start), span, dim), 0
        x = lax.slice_in_dim(x, most, most + span, stride, dim)
    return x


def _at_least(x: jax.Array, dim: int, length: int) -> jax.Array:
    return fitted(x, with_lengths(x.shape, [(dim, max(x.shape[dim], length))]))


def concatenate(item: Item, node: Node, *parts: jax.Array) -> jax.Array:
    dim = node.params["dimension"]
    lengths = [operand.shape[dim] for operand in node.inputs]
    first = next((i for i, length in enumerate(lengths) if is_symbolic(length)), len(parts))
    y = lax.concatenate(parts[: first + 1], dim)
    y, starts = fitted(y, item.stored(node.shape)), itertools.accumulate(lengths, initial=0)
    for start, x in list(zip(starts, parts))[first + 1 :]:  # Each replaces the filler before it.
        places = arange(y.shape[dim]) - item.own(start)
        y = jnp.where(along(places >= 0, dim, y.ndim), take(x, places, dim), y) if x.size else y
    return y


def flip(item: Item, node: Node, x: jax.Array) -> jax.Array:
    for dim in node.params["dimensions"]:
        x = take(x, item.own(node.shape[dim]) - 1 - arange(x.shape[dim]), dim)
    return x


def _last_starts(whole: Shape, sizes: Sequence[Any]) -> dict[int, Any]:
    return {d: n - size for d, (n, size) in enumerate(zip(whole, sizes)) if is_symbolic(n, size)}


def _with_room(item: Item, x: jax.Array, last_starts: dict[int, Any], sizes: Sequence[Any]) -> Any:
    """So that XLA moves no slice back, to keep its filler within the array."""
    for dim, last in last_starts.items():
        x = _at_least(x, dim, item.stored(last) + item.stored(sizes[dim]))
    return x


def _clamped(item: Item, starts: Sequence[Any], last_starts: dict[int, Any]) -> list[Any]:
    return [
        jnp.clip(start, 0, jnp.asarray(item.own(last_starts[dim])).astype(jnp.result_type(start)))
        if dim in last_starts
        else start
        for dim, start in enumerate(starts)
    ]


def dynamic_slice(item: Item, node: Node, x: jax.Array, *starts: Any) -> jax.Array:
    lasts = _last_starts(node.inputs[0].shape, node.shape)
    return item.bind(node, [_with_room(item, x, lasts, node.shape), *_clamped(item, starts, lasts)])


def dynamic_update_slice(item: Item, node: Node, x: jax.Array, update: Any, *starts: Any) -> Any:
    sizes = node.inputs[1].shape
    lasts = _last_starts(node.shape, sizes)
    x, clamped = _with_room(item, x, lasts, sizes), _clamped(item, starts, lasts)
    if ragged_dims(sizes):
        is_new = jnp.broadcast_to(item.is_within(sizes, ragged_dims(sizes)), update.shape)
        update = jnp.where(is_new, update, lax.dynamic_slice(x, clamped, update.shape))
    return fitted(item.bind(node, [x, update, *clamped]), item.stored(node.shape))


def _bounded(
    item: Item, node: Node, indices: Any, dims: Sequence[int], lasts: dict[int, Any]
) -> Any:
    """An index past the item is treated as one past the array would be."""
    columns = list(jnp.unstack(jnp.asarray(indices).astype(np.int32), axis=-1))
    for place, dim in enumerate(dims):
        if dim in lasts and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            is_inside = columns[place] <= item.own(lasts[dim])
            columns[place] = keep(is_inside, columns[place], MAX_LENGTH)
        elif dim in lasts:
            columns[place] = jnp.clip(columns[place], 0, item.own(lasts[dim]))
    return jnp.stack(columns, -1) if columns else indices


def gather(item: Item, node: Node, x: jax.Array, indices: Any) -> jax.Array:
    dims, sizes = node.params["dimension_numbers"].start_index_map, node.params["slice_sizes"]
    lasts = {d: n for d, n in _last_starts(node.inputs[0].shape, sizes).items() if d in dims}
    operands = _with_room(item, x, lasts, sizes), _bounded(item, node, indices, dims, lasts)
    y = item.bind(node, operands, unique_indices=False, indices_are_sorted=False)
    is_filled = node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return item.filled(node, y) if is_filled else y  # It fills with NaN.


def scatter(item: Item, node: Node, x: jax.Array, indices: Any, updates: jax.Array) -> jax.Array:
    numbers = node.params["dimension_numbers"]
    dims, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    kept = [d for d in range(x.ndim) if d not in (*dropped, *numbers.operand_batching_dims)]
    windows = (node.inputs[2].shape[dim] for dim in numbers.update_window_dims)
    sizes = with_lengths([1] * x.ndim, zip(kept, windows))
    if any(not item.formulas.are_equal(sizes[d], node.shape[d]) for d in ragged_dims(sizes)):
        raise Fault("writes a part whose length varies with the item", way_out="use jnp.where")
    lasts = _last_starts(node.shape, sizes)
    if node.params["mode"] == lax.GatherScatterMode.CLIP:
        lasts = {dim: node.shape[dim] - sizes[dim] for dim in dims}
    indices = item.filled(node.inputs[1], _bounded(item, node, indices, dims, lasts), MAX_LENGTH)
    mode = lax.GatherScatterMode.FILL_OR_DROP
    changes = {"unique_indices": False, "indices_are_sorted": False}
    return item.bind(node, [x, indices, updates], mode=mode, **changes)
