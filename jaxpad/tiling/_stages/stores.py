"""The arrays that pass between stages, in the host's memory or on disk."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpad._plan.regions import Anywhere
from jaxpad._program.read.graph import Shape
from jaxpad.tiling._grids import slices
from jaxpad.tiling._stages.demands import Piece
from jaxpad.tiling._storage import reserve_bytes

_AT_ONCE = 2**22  # Elements that unpooling holds the indices of.


def allocate(shape: Shape, dtype: Any, folder: Path | None) -> np.ndarray:
    """It holds zeros. A file has no name, so the system frees it however the program ends."""
    if folder is None or math.prod(shape) <= 1:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        reserve_bytes(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.memmap(file, dtype, "r+", shape=shape)


def in_factors(store: Any, piece: Piece) -> Any:
    shape = piece.factors.shape
    return store if tuple(store.shape) == shape else np.asarray(store).reshape(shape)


def read(store: Any, piece: Piece, indices: Sequence[int]) -> np.ndarray:
    """One tile, with zeros outside the grid. `store` is in factors, and need only take slices."""
    factors, runs = piece.factors, []
    for axis, span in piece.spans.items():
        dim, start = factors.dims[axis], int(span.starts[indices[axis]])
        if axis in piece.listed:
            runs.append([(dim, *run) for run in _runs(piece.listed[axis][indices[axis]])])
        else:
            first, end = max(start, 0), min(start + span.length, factors.length(axis))
            runs.append([(dim, first - start, first, end - first)] if first < end else [])

    shape, dtype = factors.of_a_tile(piece.lengths), piece.node.dtype
    tile = None
    for box in itertools.product(*runs):
        part = np.asarray(store[slices(len(shape), [(d, at, n) for d, _, at, n in box])], dtype)
        if part.shape == shape:
            return part
        tile = np.zeros(shape, dtype) if tile is None else tile
        tile[slices(len(shape), [(d, place, n) for d, place, _, n in box])] = part
    return np.zeros(shape, dtype) if tile is None else tile


def _runs(positions: np.ndarray) -> list[tuple[int, int, int]]:
    """For each: its place in the tile, its first position, and its length."""
    positions = positions[positions >= 0]
    edges = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]
    return [(a, int(positions[a]), b - a) for a, b in itertools.pairwise(edges) if b > a]


def unpool(x: Any, indices: Any, regions: Sequence[Anywhere], y: np.ndarray) -> None:
    """An index may point anywhere, so no tile can do this. Of repeated ones, the last counts."""
    first, end = regions[0].axis % y.ndim, regions[-1].axis % y.ndim + 1
    planes = y.reshape(math.prod(y.shape[:first]), -1, math.prod(y.shape[end:]))
    rows = max(_AT_ONCE * x.shape[first] // math.prod(x.shape), 1)
    for start in range(0, x.shape[first], rows):
        box = slices(y.ndim, [(first, start, rows)])
        values, places = (
            np.asarray(array[box]).reshape(len(planes), -1, planes.shape[2])
            for array in (x, indices)
        )
        outer, _, inner = chosen = np.nonzero((places >= 0) & (places < planes.shape[1]))
        planes[outer, places[chosen], inner] = values[chosen]
