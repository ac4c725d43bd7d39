"""A layer of tasks for the tiles of a program, and arrays that are put together from those."""

from __future__ import annotations

import bisect
import collections
import itertools
import operator
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import dask.array as da
import jax
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.read.graph import Shape
from jaxpad.tiling._boxes import Boxes, Indices, Pieces, Row, Run, aligned, every_tile, joined
from jaxpad.tiling._dask.parcel import Parcel
from jaxpad.tiling._devices import Program
from jaxpad.tiling._grids import slices

Key = tuple[Any, ...]
Chunks = Sequence[Sequence[int]]
Slab = tuple[int, int, int]  # A dimension, and where a part of it starts and stops.
Rim = dict[Slab, np.ndarray]
Results = list[np.ndarray]  # Of one tile.
_FAN_IN = 16  # The most results that one task combines.
_THIN = 4  # A part is thin if both its tile and its chunk are this many times as long.


class Part(NamedTuple):
    """Along one dimension, what a block gives to the array that is being put together."""

    block: int
    to: slice
    source: slice
    is_thin: bool = False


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
    finish: Callable[[Indices, Results], Results] | None = None,
) -> Delayed:
    """A task for each tile of that program. Its key is the layer's name and the tile's indices."""
    name, tasks = _new_name("tile"), dict[Any, Any]()
    readers = [_Reader(*operand) for operand in operands]
    # A deep model has hundreds of whole operands, and a tile depends on them as on one.
    whole = [None if reader.boxes.rows else reader.whole() for reader in readers]
    tasks[shared := f"{name}-shared"] = [finish, *whole]
    for indices in every_tile(counts):
        own = [reader.pieces(indices) for reader in readers if reader.boxes.rows]
        tasks[name, *indices] = (partial(_run, number, indices), parcel.key, shared, *own)
    sources = [*(array for array, _ in operands), *(reader.rims for reader in readers)]
    return _handle(name, tasks, [parcel, *sources])


def _run(number: int, indices: Indices, parcel: Parcel, shared: list[Any], *own: Pieces) -> Results:
    (finish, *whole), tiles, rooms = shared, iter(own), parcel.rooms(number)
    arrays = [_in_one(next(tiles), room) if a is None else a for a, room in zip(whole, rooms)]
    results = parcel.run(number, indices, *arrays)
    if finish:
        results = finish(indices, results)
    # A program may hand an operand back, and the next tile would write over it.
    return [y.copy() if any(np.may_share_memory(y, r) for r in rooms) else y for y in results]


class _Reader:
    """A tile takes a thin part of a chunk from its rim, so that the chunk need not travel."""

    def __init__(self, array: da.Array, boxes: Boxes) -> None:
        self.array, self.boxes = array, boxes
        self.parts = list(_parts(boxes, array.chunks))
        self.rims = _rims(array, self.parts)

    def whole(self) -> Key:
        return partial(_put_together, self.boxes.tile, self.boxes.dtype, False), self.pieces(())

    def pieces(self, indices: Indices) -> Key:
        rows = (self.boxes.rows.get(dim) for dim in range(len(self.parts)))
        parts = [own[indices[row.axis] if row else 0] for own, row in zip(self.parts, rows)]
        blocks = itertools.product(*([part.block for part in own] for own in parts))
        are_thin = itertools.product(*([part.is_thin for part in own] for own in parts))
        names = (self.rims.key if any(own) else self.array.name for own in are_thin)
        return (partial(_pieces, parts), *((name, *block) for name, block in zip(names, blocks)))


def _rims(array: da.Array, parts: list[list[list[Part]]]) -> Delayed:
    """For each chunk, the slabs that hold its thin parts."""
    slabs = [[set[Slab]() for _ in own] for own in array.chunks]
    for dim, of_tiles in enumerate(parts):
        for part in itertools.chain(*of_tiles):
            if part.is_thin:
                slabs[dim][part.block].add((dim, part.source.start, part.source.stop))
    name, tasks = _new_name("rim"), {}
    for block in every_tile(array.numblocks):
        if own := [slab for along, index in zip(slabs, block) for slab in along[index]]:
            tasks[name, *block] = (partial(_rim, own), (array.name, *block))
    return _handle(name, tasks, [array])


def _rim(slabs: list[Slab], chunk: Any) -> Rim:
    """It has copies, as a view would keep the chunk."""
    return {(d, a, b): np.array(chunk[slices(chunk.ndim, [(d, a, b - a)])]) for d, a, b in slabs}


def picked(layer: Delayed, counts: Sequence[int], dtypes: Mapping[int, np.dtype]) -> Delayed:
    """The results of each tile at those places, in those types, so that they can travel alone.

    A task depends on its tile and nothing else. Dask may run it wherever any of its inputs is.
    """
    name, pick = _new_name("term"), partial(_pick, dtypes)
    tasks = {(name, *indices): (pick, (layer.key, *indices)) for indices in every_tile(counts)}
    return _handle(name, tasks, [layer])


def _pick(dtypes: Mapping[int, np.dtype], results: Results) -> Results:
    return [results[place].astype(dtype) for place, dtype in dtypes.items()]


def reduced(
    layer: Delayed, counts: Sequence[int], axes: Sequence[int], combiners: Sequence[np.ufunc]
) -> Delayed:
    """Each result of the tiles, combined along `axes` in a tree. One tile is left on those."""
    step = max(int(_FAN_IN ** (1 / len(axes))), 2)
    steps = [step if axis in axes else 1 for axis in range(len(counts))]
    while any(counts[axis] > 1 for axis in axes):
        name, groups = _new_name("sum"), collections.defaultdict(list)
        for indices in every_tile(counts):
            groups[name, *map(operator.floordiv, indices, steps)].append((layer.key, *indices))
        tasks = {key: (partial(_combine, combiners), *group) for key, group in groups.items()}
        layer, counts = _handle(name, tasks, [layer]), list(map(ceil_div, counts, steps))
    return layer


def _combine(combiners: Sequence[np.ufunc], *tiles: Results) -> Results:
    return [reduce(combiner, terms) for combiner, terms in zip(combiners, zip(*tiles))]


def collected(layer: Delayed, axes: int, place: int, boxes: Boxes, adds: bool = False) -> da.Array:
    """The grid of the tiles' results at `place`, in chunks of their size. Overlaps need `adds`."""
    lengths = with_lengths(boxes.tile, [(dim, row.longest) for dim, row in boxes.rows.items()])
    chunks = da.core.normalize_chunks(tuple(max(n, 1) for n in lengths), boxes.grid)
    given: list[list[list[Part]]] = [[[] for _ in own] for own in chunks]
    for dim, of_tiles in enumerate(_parts(boxes, chunks)):
        for tile, of_the_tile in enumerate(of_tiles):
            for chunk, in_the_tile, in_the_chunk, _ in of_the_tile:
                given[dim][chunk].append(Part(tile, in_the_chunk, in_the_tile))

    def taken(blocks: Sequence[Part]) -> Key:
        numbers = {row.axis: blocks[dim].block for dim, row in boxes.rows.items()}
        return take, (layer.key, *(numbers.get(axis, 0) for axis in range(axes)))

    name, tasks, take = _new_name("chunk"), {}, partial(_result, place, boxes.tile)
    for chunk_indices in every_tile(list(map(len, chunks))):
        parts = [own[index] for own, index in zip(given, chunk_indices)]
        shape = tuple(own[index] for own, index in zip(chunks, chunk_indices))
        pieces = (partial(_pieces, parts), *map(taken, itertools.product(*parts)))
        tasks[name, *chunk_indices] = (partial(_put_together, shape, boxes.dtype, adds), pieces)
    graph = _handle(name, tasks, [layer]).dask
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), boxes.dtype))


def _result(place: int, shape: Shape, results: list[np.ndarray]) -> np.ndarray:
    return results[place].reshape(shape)


def _parts(boxes: Boxes, chunks: Chunks) -> Iterator[list[list[Part]]]:
    """For each dimension and each tile along it, what each chunk gives to the tile."""
    for dim, lengths in enumerate(chunks):
        edges = [0, *itertools.accumulate(lengths)]
        row = boxes.rows.get(dim) or Row(0, [[Run(0, 0, edges[-1])]])
        yield [
            [part for run in runs for part in _split(run, edges, boxes.tile[dim])]
            for runs in row.runs
        ]


def _split(run: Run, edges: list[int], tile: int) -> Iterator[Part]:
    end, shift = run.first + run.length, run.place - run.first
    for chunk in range(bisect.bisect_right(edges, run.first) - 1, bisect.bisect_left(edges, end)):
        start = edges[chunk]
        low, high = max(run.first, start), min(end, edges[chunk + 1])
        if low < high:
            is_thin = _THIN * (high - low) <= min(tile, edges[chunk + 1] - start)
            source = slice(low - start, high - start)
            yield Part(chunk, slice(low + shift, high + shift), source, is_thin)


def _piece(block: Any, parts: Sequence[Part]) -> np.ndarray:
    """If a part is thin, the block is a rim."""
    source = [part.source for part in parts]
    dim = next((dim for dim, part in enumerate(parts) if part.is_thin), None)
    if dim is not None:
        block, source[dim] = block[dim, source[dim].start, source[dim].stop], slice(None)
    return np.asarray(block)[*source, ...]


def _pieces(parts: list[list[Part]], *blocks: Any) -> Pieces:
    return [
        (tuple(part.to for part in own), _piece(block, own))
        for own, block in zip(itertools.product(*parts), blocks)
    ]


def _in_one(pieces: Pieces, room: np.ndarray) -> np.ndarray:
    """A piece that is the whole array needs no copy."""
    is_whole = [(piece.shape, piece.dtype) for _, piece in pieces] == [(room.shape, room.dtype)]
    return pieces[0][1] if is_whole else joined(pieces, room)


def _put_together(shape: Shape, dtype: np.dtype, adds: bool, pieces: Pieces) -> np.ndarray:
    if not adds or len(pieces) == 1:
        return _in_one(pieces, aligned(shape, dtype))
    total = np.zeros(shape, dtype)
    for box, piece in pieces:
        total[box] += piece
    return total


def _new_name(kind: str) -> str:
    return f"jaxpad-{kind}-{uuid.uuid4().hex}"


def _handle(name: str, tasks: Mapping[Any, Any], dependencies: Sequence[Any]) -> Delayed:
    return Delayed(name, HighLevelGraph.from_collections(name, tasks, dependencies), layer=name)
