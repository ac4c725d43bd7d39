"""The arrays that pass between stages, in the host's memory or on disk."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpad._plan.regions import Anywhere
from jaxpad._program.read.graph import Shape
from jaxpad.tiling._grids import slices
from jaxpad.tiling._storage import reserve_bytes

_AT_ONCE = 2**22  # Elements that unpooling holds the indices of.


def allocate(shape: Shape, dtype: Any, folder: Path | None) -> np.ndarray:
    """It holds zeros. A file has no name, so the system frees it however the program ends."""
    if folder is None or math.prod(shape) <= 1:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        reserve_bytes(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.memmap(file, dtype, "r+", shape=shape)


def in_shape(store: Any, shape: Shape) -> Any:
    return store if tuple(store.shape) == shape else np.asarray(store).reshape(shape)


def unpool(x: Any, indices: Any, regions: Sequence[Anywhere], y: np.ndarray) -> None:
    """Of repeated indices, the last counts."""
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
