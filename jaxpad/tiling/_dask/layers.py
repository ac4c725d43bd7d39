"""A layer of tasks for the tiles of a program, and arrays that are put together from those."""

from __future__ import annotations

import bisect
import itertools
import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import jax
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from jaxpad._program.read.graph import Shape
from jaxpad.tiling._boxes import Boxes, Indices, Row, Run, every_tile, joined
from jaxpad.tiling._dask.parcel import Parcel
from jaxpad.tiling._devices import Program

Key = tuple[Any, ...]
Chunks = Sequence[Sequence[int]]


class Part(NamedTuple):
    """Along one dimension, what a block gives to the array that is being put together."""

    block: int
    to: slice
    source: slice


def as_dask(grid: Any) -> da.Array:
    if isinstance(grid, da.Array):
        return grid
    is_in_memory = isinstance(grid, jax.Array | np.ndarray)
    return da.from_array(np.asarray(grid) if is_in_memory else grid, name=False)


def sent(programs: Sequence[Program]) -> Delayed:
    name = _new_name("programs")
    return _handle(name, {name: Parcel.of(programs)}, [])


def tile_layer(
    parcel: Delayed,
    number: int,
    counts: Sequence[int],
    operands: Sequence[tuple[da.Array, Boxes]],
) -> Delayed:
    """A task for each tile of that program. Its key is the layer's name and the tile's indices."""
    name, tasks = _new_name("tile"), dict[Any, Any]()
    readers = [_Reader(*operand) for operand in operands]
    # A deep model has hundreds of whole operands, and a tile depends on them as on one.
    tasks[shared := f"{name}-shared"] = [None if r.boxes.rows else r.task(()) for r in readers]
    for indices in every_tile(counts):
        own = [reader.task(indices) for reader in readers if reader.boxes.rows]
        tasks[name, *indices] = (partial(_run, number, indices), parcel.key, shared, *own)
    return _handle(name, tasks, [parcel, *(array for array, _ in operands)])


def _run(
    number: int, indices: Indices, parcel: Parcel, shared: list[Any], *own: np.ndarray
) -> list[np.ndarray]:
    tiles = iter(own)
    return parcel.run(number, indices, *(next(tiles) if a is None else a for a in shared))


class _Reader:
    def __init__(self, array: da.Array, boxes: Boxes) -> None:
        self.name, self.boxes = array.name, boxes
        self.parts = list(_parts(boxes, array.chunks))

    def task(self, indices: Indices) -> Key:
        rows = (self.boxes.rows.get(dim) for dim in range(len(self.parts)))
        parts = [own[indices[row.axis] if row else 0] for own, row in zip(self.parts, rows)]
        blocks = itertools.product(*([part.block for part in own] for own in parts))
        put_together = partial(_put_together, self.boxes.tile, self.boxes.dtype, parts, False)
        return (put_together, *((self.name, *block) for block in blocks))


def mapped(
    layer: Delayed, counts: Sequence[int], function: Callable[[Indices, Any], list[np.ndarray]]
) -> Delayed:
    """Other results for each tile, from its indices and its results."""
    name = _new_name("term")
    tasks: dict[Any, Any] = {(shared := f"{name}-function"): function}
    for indices in every_tile(counts):
        tasks[name, *indices] = (operator.call, shared, indices, (layer.key, *indices))
    return _handle(name, tasks, [layer])


def collected(layer: Delayed, axes: int, place: int, boxes: Boxes, adds: bool = False) -> da.Array:
    """The grid of the tiles' results at `place`, in chunks of their size. Overlaps need `adds`."""
    chunks = da.core.normalize_chunks(tuple(max(n, 1) for n in boxes.tile), boxes.grid)
    given: list[list[list[Part]]] = [[[] for _ in own] for own in chunks]
    for dim, of_tiles in enumerate(_parts(boxes, chunks)):
        for tile, of_the_tile in enumerate(of_tiles):
            for chunk, in_the_tile, in_the_chunk in of_the_tile:
                given[dim][chunk].append(Part(tile, in_the_chunk, in_the_tile))

    def taken(blocks: Sequence[Part]) -> Key:
        numbers = {row.axis: blocks[dim].block for dim, row in boxes.rows.items()}
        return take, (layer.key, *(numbers.get(axis, 0) for axis in range(axes)))

    name, tasks, take = _new_name("chunk"), {}, partial(_result, place, boxes.tile)
    for chunk_indices in every_tile(list(map(len, chunks))):
        parts = [own[index] for own, index in zip(given, chunk_indices)]
        shape = tuple(own[index] for own, index in zip(chunks, chunk_indices))
        put_together = partial(_put_together, shape, boxes.dtype, parts, adds)
        tasks[name, *chunk_indices] = (put_together, *map(taken, itertools.product(*parts)))
    graph = _handle(name, tasks, [layer]).dask
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), boxes.dtype))


def _result(place: int, shape: Shape, results: list[np.ndarray]) -> np.ndarray:
    return results[place].reshape(shape)


def _parts(boxes: Boxes, chunks: Chunks) -> Iterator[list[list[Part]]]:
    """For each dimension and each tile along it, what each chunk gives to the tile."""
    for dim, lengths in enumerate(chunks):
        edges = [0, *itertools.accumulate(lengths)]
        row = boxes.rows.get(dim) or Row(0, [[Run(0, 0, edges[-1])]])
        yield [[part for run in runs for part in _split(run, edges)] for runs in row.runs]


def _split(run: Run, edges: list[int]) -> Iterator[Part]:
    end, shift = run.first + run.length, run.place - run.first
    for chunk in range(bisect.bisect_right(edges, run.first) - 1, bisect.bisect_left(edges, end)):
        start = edges[chunk]
        low, high = max(run.first, start), min(end, edges[chunk + 1])
        if low < high:
            yield Part(chunk, slice(low + shift, high + shift), slice(low - start, high - start))


def _put_together(
    shape: Shape, dtype: np.dtype, parts: list[list[Part]], adds: bool, *blocks: Any
) -> np.ndarray:
    pieces = [
        (tuple(part.to for part in own), np.asarray(block)[*(part.source for part in own), ...])
        for own, block in zip(itertools.product(*parts), blocks)
    ]
    if [(piece.shape, piece.dtype) for _, piece in pieces] == [(shape, dtype)]:
        return pieces[0][1]
    if not adds:
        return joined(shape, dtype, pieces)
    total = np.zeros(shape, dtype)
    for box, piece in pieces:
        total[box] += piece
    return total


def _new_name(kind: str) -> str:
    return f"jaxpad-{kind}-{uuid.uuid4().hex}"


def _handle(name: str, tasks: Mapping[Any, Any], dependencies: Sequence[Any]) -> Delayed:
    return Delayed(name, HighLevelGraph.from_collections(name, tasks, dependencies), layer=name)
