"""Turns a script into a graph. A stage is a layer of it, and its sums are reduced in a tree."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from jaxpad._plan.regions import Anywhere
from jaxpad._program.read.graph import Node, Shape
from jaxpad.tiling._boxes import Boxes, Row
from jaxpad.tiling._dask import layers
from jaxpad.tiling._stages import stores
from jaxpad.tiling._stages.script import Output, Script, Unpooling


def lazy_results(script: Script, arrays: Sequence[Any]) -> list[da.Array]:
    passes = list(script.passes)
    parcel = layers.sent([each.program for each in passes])
    given = dict(zip(script.plan.arguments, arrays)) | {n: n.value for n in script.constants}
    held = {node: layers.as_dask(array) for node, array in given.items()}

    def in_shape(node: Node, shape: Shape) -> da.Array:
        """A grid is held in the factors that it was made in, as merging them moves its chunks."""
        array = held[node]
        return array if array.shape == shape else array.reshape(node.shape).reshape(shape)

    for step in script.steps:
        if isinstance(step, Unpooling):
            x, indices = (in_shape(node, node.shape) for node in step.reads)
            held[step.makes[0]] = _unpooled(step.makes[0], x, indices)
            continue
        operands = [(in_shape(node, boxes.grid), boxes) for node, boxes in step.operands]
        layer = layers.tile_layer(parcel, passes.index(step), step.counts, operands)
        for place, output in enumerate(step.outputs):
            held[output.node] = _array_of(layer, step.counts, place, output)
    return [in_shape(node, node.shape) for node in script.plan.results]


def _array_of(layer: Delayed, counts: Sequence[int], place: int, output: Output) -> da.Array:
    boxes, summed = output.boxes, output.summed_axes
    if not output.combiner:
        return layers.collected(layer, len(counts), place, boxes)
    # The tiles' sums are stacked along new dimensions in front.
    lengths, front = tuple(counts[axis] for axis in summed), tuple(range(len(summed)))
    rows = {dim: Row.of_spans(axis, range(n), 1, n) for dim, axis, n in zip(front, summed, lengths)}
    rows |= {len(front) + dim: row for dim, row in boxes.rows.items()}
    stacked = Boxes(lengths + boxes.grid, (1,) * len(front) + boxes.tile, output.sum_dtype, rows)
    sums = layers.collected(layer, len(counts), place, stacked)
    reduce = partial(_reduce, output.combiner)
    return da.reduction(sums, reduce, reduce, front, dtype=sums.dtype).astype(boxes.dtype)


def _reduce(combiner: np.ufunc, sums: np.ndarray, axis: Shape, keepdims: bool) -> np.ndarray:
    return combiner.reduce(sums, axis, sums.dtype, keepdims=keepdims)


def _unpooled(node: Node, x: da.Array, indices: da.Array) -> da.Array:
    """A task has one channel of one item, all over the grid."""
    regions = node.params["regions"]
    dims = [region.axis % x.ndim for region in regions]
    shape = tuple(n if dim in dims else 1 for dim, n in enumerate(node.shape))
    x, indices = (a.rechunk([-1 if d in dims else 1 for d in range(a.ndim)]) for a in (x, indices))
    chunks, meta = da.core.normalize_chunks(shape, node.shape), np.empty([0] * x.ndim, node.dtype)
    return da.map_blocks(partial(_unpool, regions, shape), x, indices, chunks=chunks, meta=meta)


def _unpool(
    regions: Sequence[Anywhere], shape: Shape, x: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    y = np.zeros(shape, x.dtype)
    stores.unpool(x, indices, regions, y)
    return y
