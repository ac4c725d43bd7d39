"""Reads the arguments of `apply`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsIndex

import jax
import numpy as np

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._program.meshes import with_marks_of
from jaxpad._program.read.calls import constants_in
from jaxpad.tiling import _grids
from jaxpad.tiling._budget import read_memory
from jaxpad.tiling._devices import read_devices
from jaxpad.tiling._format_2 import with_halos
from jaxpad.tiling._job import Job


@named
def apply(
    f: Callable[[Any], Any],
    x: Any,
    tile: SupportsIndex | Sequence[SupportsIndex | None] | np.ndarray | None = None,
    *,
    memory: SupportsIndex | float | str | None = None,
    devices: Sequence[Any] | None = None,
    out: Any = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: Callable[[Any], Iterable[Any]] | None = None,
    channels_first: bool = False,
) -> Any:
    """`f(x)`, computed a tile at a time. Under `grad`, each tile is computed again when needed.

    Args:
        f: A JAX function of `x`. It may return a tree of arrays, which need not be grids.
        x: An array of shape (*batch, *spatial, channels), or a tree of them at any resolutions. A
            memmap, a Zarr array or an HDF5 dataset is read a tile at a time. A Dask array gives a
            lazy Dask array, unless there is an `out`.
        tile: Per spatial axis, about how many positions of the largest input a tile has, before
            its halo. None keeps an axis whole.
        memory: In place of `tile`, the bytes that a device may use, as an int or as "2GB".
        devices: Local devices that share the tiles of an eager call. None is the default device.
        out: An array of any of those kinds, or a tree of them, to fill and return.
        scratch: A folder for the grids that pass between stages. Without it they stay in memory.
        progress: Wraps the range of tiles in an eager run, as `tqdm.tqdm` does.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of x, got {type(f).__name__}")
    if (tile is None) == (memory is None):
        raise ArgumentTypeError(
            f"give either tile or memory, got tile={tile!r} and memory={memory!r}; tile says how "
            'long the tiles are, and memory="2GB" leaves that to jaxpad'
        )
    budget, workers = None if memory is None else read_memory(memory), read_devices(devices)
    grids, structure = _grids.read_grids(x)
    types, folder = list(map(_grids.type_of, grids)), _read_folder(scratch)
    all_lengths = [_grids.read_lengths("tile", tile, t, channels_first) for t in types]
    if len(set(map(len, all_lengths))) > 1:
        shapes = ", ".join(str(t.shape) for t in types)
        raise ArgumentValueError(
            f"x has grids of the shapes {shapes}; give tile an entry for each spatial axis, and "
            "close over whatever is not a grid"
        )

    f = with_marks_of(jax.tree.unflatten(structure, grids), f)
    program, results = jax.make_jaxpr(f, return_shape=True)(jax.tree.unflatten(structure, types))
    if not program.out_avals:
        raise ArgumentValueError("f returns no arrays; it must return one, or a tree of them")
    tiles = tuple(tuple(own.items()) for own in all_lengths)
    job = Job(program, tuple(types), tiles, budget, tuple(workers))

    if _grids.is_tracing(*grids, *program.consts):
        _grids.refuse_when_traced(out=out, memory=memory, devices=devices)
        arrays, leaves = list(map(_grids.as_traced, grids)), None
        if resuming_format_2.value and structure.num_nodes == 1:
            with contextlib.suppress(ArgumentValueError):
                leaves = with_halos(lambda x: jax.tree.leaves(f(x)), arrays[0], all_lengths[0])
        leaves = leaves or job.run_traced(arrays)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)
    if _grids.is_lazy(grids, out):
        from jaxpad.tiling._dask.stages import lazy_results

        _grids.refuse_when_lazy(devices=devices, scratch=scratch, progress=progress)
        # A local function stores no grids, so a part of its result reads only what that needs.
        lazy = lazy_results(replace(job, is_lazy=True).script(room=0), grids)
        return jax.tree.unflatten(jax.tree.structure(results), lazy)
    targets = _grids.targets_for(out, results, grids, constants_in(program))
    is_on_a_mesh = jax.sharding.get_abstract_mesh().explicit_axes  # A tile is on one device.
    with jax.set_mesh(None) if is_on_a_mesh else contextlib.nullcontext():
        job.run(grids, targets, folder, progress or iter)
    return _grids.result_of(out, targets, results)


def _read_folder(scratch: Any) -> Path | None:
    if scratch is None:
        return None
    if not isinstance(scratch, str | os.PathLike):
        raise ArgumentTypeError(f"scratch must be the path of a folder, got {scratch!r}")
    if not Path(scratch).is_dir():
        raise ArgumentValueError(f"scratch {str(scratch)!r} is not a folder; create it first")
    return Path(scratch)
