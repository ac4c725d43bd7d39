"""Turns a script into a graph. A stage is a layer of it, and its sums are reduced in a tree."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from jaxpad._plan.regions import Anywhere
from jaxpad._program.read.graph import Node, Shape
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
        held.update(_arrays_of(layer, step.counts, step.outputs))
    return [in_shape(node, node.shape) for node in script.plan.results]


def _arrays_of(
    layer: Delayed, counts: Sequence[int], outputs: Sequence[Output]
) -> Iterator[tuple[Node, da.Array]]:
    """Sums over the same axes share their tasks."""
    sums = collections.defaultdict[tuple[int, ...], dict[int, Output]](dict)
    for place, output in enumerate(outputs):
        if output.combiner:
            sums[output.summed_axes][place] = output
        else:
            yield output.node, layers.collected(layer, len(counts), place, output.boxes)
    for axes, own in sums.items():
        dtypes = {place: output.sum_dtype for place, output in own.items()}
        terms = layers.picked(layer, counts, dtypes)
        combiners = [output.combiner for output in own.values() if output.combiner]
        totals = layers.reduced(terms, counts, axes, combiners)
        for place, output in enumerate(own.values()):
            yield output.node, layers.collected(totals, len(counts), place, output.boxes)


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
