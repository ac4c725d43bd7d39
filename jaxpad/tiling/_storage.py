"""Finds where an array really lies, in memory, in a file or in a store, without reading it.

No library is imported here. An array can only be Zarr's, say, if the user has imported Zarr.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

_MOST_WORK = 10**6  # For NumPy to decide whether two strided arrays share an element.
_ORIGIN = 2**12  # Stands for the start of a file, as NumPy takes no address of 0.


class Place(NamedTuple):
    """`elements` is a view whose addresses count within the `container`. It is never read."""

    container: Hashable
    elements: np.ndarray | None = None  # None for all of it.
    takes_writes: bool = True  # False if a write goes to a copy.


class MappedFile(NamedTuple):
    identity: Hashable
    path: str
    start: int  # The address at which the file's first byte would be.
    is_shared: bool


def overlaps(targets: Iterable[object], sources: Iterable[object]) -> bool:
    """Whether a write to one of the `targets` could change one of the `sources`, or another."""
    taken = [place for source in sources for place in _places(source)]
    for target in targets:
        own = list(_places(target))
        if any(_share(a, b) for a in own if a.takes_writes for b in taken):
            return True
        taken += own
    return False


def reserve(array: object) -> None:
    """A write to a mapped file on a full disk kills the process, but this raises `OSError`."""
    file = _mapped_file(array) if isinstance(array, np.ndarray) and array.size else None
    if isinstance(array, np.ndarray) and file and file.is_shared and os.path.isfile(file.path):
        first, end = byte_bounds(array)
        with open(file.path, "r+b") as opened:
            reserve_bytes(opened.fileno(), first - file.start, end - first)


def reserve_bytes(descriptor: int, start: int, count: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, count)
        return
    for offset in range(start, start + count, step := 2**24):  # macOS has no such call.
        size = min(step, start + count - offset)
        os.pwrite(descriptor, os.pread(descriptor, size, offset).ljust(size, b"\0"), offset)


def _share(a: Place, b: Place) -> bool:
    if a.container != b.container:
        return False
    if a.elements is None or b.elements is None:
        return True
    try:
        return np.shares_memory(a.elements, b.elements, max_work=_MOST_WORK)  # type: ignore[call-arg]
    except np.exceptions.TooHardError:
        return True


def is_of(value: object, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _places(array: Any) -> Iterator[Place]:
    if isinstance(array, np.ndarray):
        yield from _of_numpy(array)
    elif isinstance(array, jax.Array):
        is_numeric = isinstance(array.dtype, np.dtype)
        for shard in array.addressable_shards if is_numeric else ():
            if shard.device.platform == "cpu":  # It may have been given NumPy's own memory.
                yield from _of_numpy(np.asarray(shard.data))
    elif is_of(array, "zarr", "Array"):
        yield Place(_of_zarr(array))
    elif is_of(array, "h5py", "Dataset"):
        yield from _of_hdf5(array)
    elif is_of(array, "h5netcdf", "Variable"):
        yield from _of_hdf5(array._h5ds)
    elif is_of(array, "netCDF4", "Variable"):
        group = array.group()
        yield Place((_file(group.filepath()), f"{group.path.rstrip('/')}/{array.name}"))
    elif is_of(array, "dask.array", "Array"):
        yield from _read_lazily(array, _within(list(array.__dask_graph__().values())))
    elif is_of(array, "xarray.backends", "BackendArray") and hasattr(array, "get_array"):
        yield from _read_lazily(array, [array.get_array()])
    else:  # A wrapper, such as xarray's, lies where the arrays among its attributes do.
        yield Place(id(array))
        attributes = [*gc.get_referents(array), *getattr(array, "__dict__", {}).values()]
        for inner in {id(value): value for value in attributes if _is_an_array(value)}.values():
            yield from _places(inner)


def _read_lazily(array: object, sources: Iterable[object]) -> Iterator[Place]:
    """A write changes the lazy array, and not its sources."""
    yield Place(id(array))
    for source in sources:
        yield from (place._replace(takes_writes=False) for place in _places(source))


def _is_an_array(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and hasattr(value, "dtype") and hasattr(value, "shape")


def _within(tasks: object) -> Iterator[object]:
    """The arrays that Dask's tasks hold, in their arguments or in their functions' closures."""
    waiting, seen = [tasks], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | np.generic):
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            waiting += [value.__closure__, value.__defaults__]
        elif _is_an_array(value):
            yield value
        else:
            waiting += gc.get_referents(value)


def _file(path: str | os.PathLike[str]) -> Hashable:
    """The same for every name of a file or a folder."""
    try:
        status = os.stat(path)
    except OSError:
        return os.fspath(path)
    return status.st_dev, status.st_ino


def _elements(
    offset: int, shape: tuple[int, ...], itemsize: int, strides: tuple[int, ...] | None
) -> np.ndarray:
    interface = {"data": (_ORIGIN + offset, True), "shape": shape, "strides": strides}
    return np.asarray(
        SimpleNamespace(__array_interface__=interface | {"typestr": f"|V{itemsize}", "version": 3})
    )


def _of_numpy(array: np.ndarray) -> Iterator[Place]:
    yield Place("memory", array)
    if array.size and (file := _mapped_file(array)):
        offset = array.ctypes.data - file.start
        elements = _elements(offset, array.shape, array.itemsize, array.strides)
        yield Place(file.identity, elements, file.is_shared)


def _mapped_file(array: np.ndarray) -> MappedFile | None:
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if root.flags.owndata:
        return None
    if os.path.exists("/proc/self/maps"):  # Linux knows every map, whoever made it.
        return _in_the_table_of_maps(array.ctypes.data)
    if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename:
        path = os.fspath(root.filename)
        return MappedFile(_file(path), path, root.ctypes.data - root.offset, root.mode != "c")
    return None


def _in_the_table_of_maps(address: int) -> MappedFile | None:
    pattern = rb"^(\w+)-(\w+) ...(\w) (\w+) (\w+):(\w+) ([1-9]\d*) +(.*)"
    for first, end, kind, offset, *device, inode, name in re.findall(
        pattern, Path("/proc/self/maps").read_bytes(), re.MULTILINE
    ):
        if int(first, 16) <= address < int(end, 16):
            path = os.fsdecode(name)
            unnamed = os.makedev(*(int(number, 16) for number in device)), int(inode)
            identity = _file(path) if os.path.exists(path) else unnamed
            return MappedFile(identity, path, int(first, 16) - int(offset, 16), kind == b"s")
    return None


def _of_zarr(array: Any) -> Hashable:
    store = array.store
    while is_of(store, "zarr.storage", "WrapperStore"):
        store = store._store
    if is_of(store, "zarr.storage", "ZipStore"):
        return _file(store.path), array.path
    folder = getattr(store, "root", None) or getattr(store, "path", None)
    if isinstance(folder, str | os.PathLike):
        return _file(os.path.join(folder, array.path).rstrip("/"))
    # A store's URL names what it wraps, and is the same for a copy that is only for reading.
    return id(store) if isinstance(store, Mapping) else str(store), array.path


def _of_hdf5(dataset: Any) -> Iterator[Place]:
    path = dataset.file.filename
    yield Place(dataset.id)  # Those of two links to one dataset are equal.
    yield Place((_file(path), dataset.name))
    if (offset := dataset.id.get_offset()) is not None:
        yield Place(_file(path), _elements(offset, dataset.shape, dataset.dtype.itemsize, None))
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        other = path if source.file_name == "." else Path(path).parent / source.file_name
        yield Place((_file(other), "/" + source.dset_name.lstrip("/")))
    for name, start, size in dataset.external or ():
        with contextlib.suppress(OSError):
            yield Place(_file(name), _elements(start, (min(size, os.path.getsize(name)),), 1, None))
