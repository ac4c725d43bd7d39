"""Operations that read or write at indices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import keep
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._program.items import Item, fitted, ragged_dims
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Link, Node, Params, Shape, Track, scalar_behind
from jaxpad._program.rule import Rule, moved, other_dims, rule_of, without
from jaxpad._program.rules.windows import at_least, with_whole_axes

_INDEXES = "indexes the axis"
_DROP = lax.GatherScatterMode.FILL_OR_DROP
_UNSORTED = {"unique_indices": False, "indices_are_sorted": False}
COMBINERS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "dynamic_update_slice": lambda old, new: new,
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-max": jnp.maximum,
    "scatter-min": jnp.minimum,
    "scatter-mul": jnp.multiply,
    "scatter-sub": jnp.subtract,
}
Lasts = dict[int, int]  # For each ragged dimension, the last position at which a slice can start.


class Indexing(Rule):
    """A piece passes through only if its own axis is not indexed."""

    parameters = """
        dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices
        update_consts update_jaxpr"""

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        if "slice_sizes" not in node.params:
            return node.params
        return with_whole_axes(node, "slice_sizes", operands[0])


class Gather(Indexing):
    primitives = "gather"

    def link(self, node: Node, place: int, track: Track) -> Link:
        numbers, dim = node.params["dimension_numbers"], track.dim
        batch = other_dims(len(node.shape), numbers.offset_dims)
        if place == 1 and dim < len(node.inputs[1].shape) - 1:  # A table is looked up.
            return moved(track, batch[dim])
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        if place == 0 and dim in numbers.operand_batching_dims:
            paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(dim)]
            return moved(track, batch[paired])
        is_whole = place == 0 and node.params["slice_sizes"][dim] == node.inputs[0].shape[dim]
        if is_whole and dim not in dropped:
            return moved(track, numbers.offset_dims[without(track, dropped).dim])
        raise Fault(_INDEXES)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, indices), sizes = operands, node.params["slice_sizes"]
        dims = node.params["dimension_numbers"].start_index_map
        lasts = {d: n for d, n in _last_starts(node.inputs[0].shape, sizes).items() if d in dims}
        x, indices = _with_room(item, x, lasts, sizes), _bounded(item, node, indices, dims, lasts)
        if _crosses_lines(node):  # A short row of indices for each axis, and no grid of them.
            for place, dim in enumerate(dims):
                line = jnp.moveaxis(indices[..., place], place, -1)[(0,) * (len(dims) - 1)]
                x = jnp.take(x, line, dim, mode="clip")
            return x
        y = item.bind(node, [x, indices], **_UNSORTED)
        return item.filled(node, y) if node.params["mode"] == _DROP else y  # It fills with NaN.


def _crosses_lines(gather: Node) -> bool:
    """Whether it is `x[..., rows[:, None], columns]` or the like, as PyTorch's upsamplings are."""
    (x, indices), numbers = gather.inputs, gather.params["dimension_numbers"]
    dims, others = numbers.start_index_map, numbers.offset_dims
    return (
        indices.name == "concatenate"
        and gather.params["mode"] != _DROP
        and len(x.shape) == len(gather.shape)
        and len(indices.inputs) == len(indices.shape) - 1 == len(dims)
        and indices.params["dimension"] == len(dims)
        and list(dims) == list(numbers.collapsed_slice_dims) == other_dims(len(x.shape), others)
        and all(gather.shape[dim] == x.shape[dim] for dim in others)
        and all(_varying_dims(column) <= {place} for place, column in enumerate(indices.inputs))
    )


def _varying_dims(node: Node) -> set[int]:
    if node.name == "broadcast_in_dim":
        return {node.params["broadcast_dimensions"][dim] for dim in _varying_dims(node.inputs[0])}
    return {dim for dim, length in enumerate(node.shape) if length != 1}


class Scatter(Indexing):
    primitives = "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub"

    def link(self, node: Node, place: int, track: Track) -> Link:
        numbers, updates = node.params["dimension_numbers"], node.inputs[2].shape
        for ours, theirs in zip(window_dims(node), numbers.update_window_dims):
            is_whole = updates[theirs] == node.shape[ours]
            if place != 1 and track.dim == (theirs if place else ours) and is_whole:
                return moved(track, ours)
        batch = other_dims(len(updates), numbers.update_window_dims)
        for ours, i in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
            if track.dim == (ours, i, batch[i])[place]:
                return moved(track, ours)
        raise Fault(_INDEXES)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, indices, updates), numbers = operands, node.params["dimension_numbers"]
        dims = numbers.scatter_dims_to_operand_dims
        windows = (node.inputs[2].shape[dim] for dim in numbers.update_window_dims)
        sizes = with_lengths([1] * x.ndim, zip(window_dims(node), windows))
        if any(not item.domain.are_equal(sizes[d], node.shape[d]) for d in ragged_dims(sizes)):
            return _write_a_part(item, node, x, indices, updates, sizes)
        lasts = _last_starts(node.shape, sizes)
        if node.params["mode"] == lax.GatherScatterMode.CLIP:
            lasts = {dim: node.shape[dim] - sizes[dim] for dim in dims}
        indices = _bounded(item, node, indices, dims, lasts)
        indices = item.filled(node.inputs[1], indices, MAX_LENGTH)
        return item.bind(node, [x, indices, updates], mode=_DROP, **_UNSORTED)


def _write_a_part(
    item: Item, node: Node, x: jax.Array, indices: jax.Array, updates: jax.Array, sizes: Shape
) -> jax.Array:
    """One slice whose length varies with the item, as in `x.at[:, 2:].add(y)`."""
    if indices.ndim > 1:
        raise Fault("writes parts whose length varies with the item", way_out="use jnp.where")
    lasts, source = _last_starts(node.shape, sizes), node.inputs[2]
    indices = _bounded(
        item, node, indices, node.params["dimension_numbers"].scatter_dims_to_operand_dims, lasts
    )
    x = _with_room(item, x, lasts, sizes)
    is_real = item.filled(source, jnp.ones_like(updates, np.int32))
    is_new = lax.scatter_add(
        jnp.zeros_like(x, np.int32), indices, is_real, node.params["dimension_numbers"]
    )
    y = jnp.where(is_new > 0, item.bind(node, [x, indices, updates], mode=_DROP, **_UNSORTED), x)
    return fitted(y, item.stored(node.shape))


def window_dims(scatter: Node) -> list[int]:
    """Those of its first operand that the updates have too."""
    numbers = scatter.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return other_dims(len(scatter.shape), dropped)


def written_box(node: Node) -> tuple[Node, list[tuple[int, int]]] | None:
    """If it writes one box at a known place: the updates, and how far that is from each end."""
    if node.name == "dynamic_update_slice":
        _, updates, *indices = node.inputs
        dims, sizes = range(len(node.shape)), updates.shape
    else:
        (_, *indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
        dims = numbers.scatter_dims_to_operand_dims
        sizes = with_lengths([1] * len(node.shape), zip(window_dims(node), updates.shape))
    if not all(index.is_known and len(index.shape) < 2 for index in indices):
        return None
    known = np.concatenate([value_of(index).ravel() for index in indices]).tolist()
    starts = with_lengths([0] * len(sizes), zip(dims, known))
    widths = [(start, n - start - size) for start, n, size in zip(starts, node.shape, sizes)]
    return (updates, widths) if np.min(widths) >= 0 else None


def as_a_slice(node: Node) -> Callable[[jax.Array], jax.Array] | None:
    """If any axis has a symbolic length, JAX spells `x[..., 2:5]` as a gather at one place."""
    if node.name != "gather" or len(node.inputs[1].shape) != 1 or not node.inputs[1].is_known:
        return None
    (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
    dims, sizes = numbers.start_index_map, node.params["slice_sizes"]
    if is_symbolic(*(n for dim in dims for n in (x.shape[dim], sizes[dim]))):
        return None
    starts = with_lengths([0] * len(sizes), zip(dims, value_of(indices).tolist()))
    limits = [start + size for start, size in zip(starts, sizes)]
    if not all(starts[dim] >= 0 and limits[dim] <= x.shape[dim] for dim in dims):
        return None
    return lambda x: lax.squeeze(lax.slice(x, starts, limits), numbers.collapsed_slice_dims)


def with_batch_axes(node: Node, add: Callable[[Node], Node]) -> Node:
    """An axis that is indexed by its own positions, as in `put_along_axis`, is a batch axis."""
    if not isinstance(rule_of(node), Gather | Scatter):
        return node
    (x, indices, *updates), numbers = node.inputs, node.params["dimension_numbers"]
    window, dropped, indexed, *batches = numbers
    if indices.name != "concatenate" or indices.is_known or any(batches):
        return node
    columns = dict(zip(indexed, indices.inputs)) if len(indices.inputs) == len(indexed) else {}
    pairs: dict[int, int] = {}
    for (dim, column), own in itertools.product(sorted(columns.items()), range(len(x.shape))):
        is_free = dim in dropped and own not in pairs.values() and own < len(indices.shape) - 1
        if is_free and column.shape[own] == x.shape[dim] and _counts_along(column, own):
            pairs[dim] = own
    rest = {dim: column for dim, column in columns.items() if dim not in pairs}
    if not (pairs and rest):
        return node
    shape = (*indices.shape[:-1], len(rest))
    indices = add(replace(indices, shape=shape, inputs=list(rest.values())))
    kept = tuple(dim for dim in dropped if dim not in pairs)
    numbers = type(numbers)(window, kept, tuple(rest), tuple(pairs), tuple(pairs.values()))
    params = node.params | _UNSORTED | {"dimension_numbers": numbers}
    return replace(node, inputs=[x, indices, *updates], params=params)


def _counts_along(node: Node, dim: int) -> bool:
    if node.name == "iota" or not node.inputs:
        return node.name == "iota" and node.params["dimension"] == dim
    x = node.inputs[0]
    if node.name == "broadcast_in_dim" and dim in (dims := node.params["broadcast_dimensions"]):
        return x.shape[dims.index(dim)] == node.shape[dim] and _counts_along(x, dims.index(dim))
    if node.name == "select_n" and x.name == "lt":  # jnp wraps the negative ones.
        is_a_wrap = x.inputs[0] is node.inputs[1] and scalar_behind(x.inputs[1]) == 0
        return is_a_wrap and _counts_along(node.inputs[1], dim)
    return node.name == "convert_element_type" and node.dtype == "int32" and _counts_along(x, dim)


class DynamicSlice(Indexing):
    primitives = "dynamic_slice"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if node.shape[track.dim] != node.inputs[0].shape[track.dim]:
            raise Fault(_INDEXES)
        return moved(track)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, *starts), lasts = operands, _last_starts(node.inputs[0].shape, node.shape)
        x = _with_room(item, x, lasts, node.shape)
        return item.bind(node, [x, *_clamped(item, starts, lasts)])


class DynamicUpdate(Indexing):
    primitives = "dynamic_update_slice"

    def link(self, node: Node, place: int, track: Track) -> Link:
        if node.inputs[1].shape[track.dim] != node.shape[track.dim]:
            raise Fault(_INDEXES)
        return moved(track)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        (x, update, *starts), sizes = operands, node.inputs[1].shape
        lasts = _last_starts(node.shape, sizes)
        x, clamped = _with_room(item, x, lasts, sizes), _clamped(item, starts, lasts)
        if ragged_dims(sizes):
            is_new = jnp.broadcast_to(item.is_within(sizes, ragged_dims(sizes)), update.shape)
            update = jnp.where(is_new, update, lax.dynamic_slice(x, clamped, update.shape))
        return fitted(item.bind(node, [x, update, *clamped]), item.stored(node.shape))


def _last_starts(whole: Shape, sizes: Shape) -> Lasts:
    return {d: n - size for d, (n, size) in enumerate(zip(whole, sizes)) if is_symbolic(n, size)}


def _with_room(item: Item, x: jax.Array, lasts: Lasts, sizes: Shape) -> jax.Array:
    """So that XLA moves no slice back, to keep its filler within the array."""
    for dim, last in lasts.items():
        x = at_least(x, dim, item.stored(last) + item.stored(sizes[dim]))
    return x


def _clamped(item: Item, starts: Sequence[jax.Array], lasts: Lasts) -> list[jax.Array]:
    return [
        jnp.clip(start, 0, jnp.asarray(item.own(lasts[dim])).astype(jnp.result_type(start)))
        if dim in lasts
        else start
        for dim, start in enumerate(starts)
    ]


def _bounded(
    item: Item, node: Node, indices: jax.Array, dims: Sequence[int], lasts: Lasts
) -> jax.Array:
    """An index past the item is treated as one past the array would be."""
    columns = list(jnp.unstack(jnp.asarray(indices).astype(np.int32), axis=-1))
    for place, dim in enumerate(dims):
        if dim in lasts and node.params["mode"] == _DROP:
            is_inside = columns[place] <= item.own(lasts[dim])
            columns[place] = keep(is_inside, columns[place], MAX_LENGTH)
        elif dim in lasts:
            columns[place] = jnp.clip(columns[place], 0, item.own(lasts[dim]))
    return jnp.stack(columns, -1) if columns else indices
