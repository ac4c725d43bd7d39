"""Tiles never write over what they read, wherever that lies, and they survive a full disk."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

import jax
import numpy as np
import pytest

from jaxpad import tiling
from jaxpad.tiling import _storage
from jaxpad.tiling._stages import stores
from tests.programs import conv
from tests.support import ROOT, assert_close, normal

X = normal((1, 64, 2))
zarr, h5py, dask, xarray = map(pytest.importorskip, ["zarr", "h5py", "dask.array", "xarray"])


class Arrays:
    """Each method makes an `x` that holds X, and an `out`, from the same storage or not."""

    def __init__(self, folder, same):
        self.folder, self.same, self.files = folder, same, []
        self.other = "x" if same else "y"

    def memmap(self, name="x", mode="r+"):
        if not (self.folder / name).exists():
            X.tofile(self.folder / name)
        return np.memmap(self.folder / name, "f", mode, shape=X.shape)

    def zarr(self, name="x", store=None):
        group = zarr.open_group(self.folder / "a.zarr" if store is None else store)
        if name not in group:
            group.create_array(name, data=X, dimension_names=list("btc"))
        return group[name]

    def hdf5(self, name="x"):
        self.files.append(file := h5py.File(self.folder / "a.h5", "a"))
        return file[name] if name in file else file.create_dataset(name, data=X)

    def memmaps(self):
        return self.memmap(mode="r"), self.memmap(self.other)

    def a_link_to_the_file(self):
        x, _ = self.memmap(), self.memmap(self.other)
        os.link(self.folder / self.other, self.folder / "link")
        return np.asarray(x)[::-1], self.memmap("link")

    def parts_of_one_file(self):
        np.stack([X, X]).tofile(self.folder / "x")
        offset = X.nbytes - 4 * self.same
        return self.memmap(), np.memmap(self.folder / "x", "f", "r+", offset, X.shape)

    def interleaved_channels(self):
        np.concatenate([X, X], -1).tofile(self.folder / "x")
        x, out = (np.memmap(self.folder / "x", "f", "r+", shape=(1, 64, 4)) for _ in "xy")
        return x[..., :2], out[..., 1:3] if self.same else out[..., 2:]

    def a_copy_on_write(self):
        x, out = self.memmap(mode="c"), self.memmap(mode="r+" if self.same else "c")
        return x, out

    def maps_of_a_nameless_file(self):
        self.files += [first := tempfile.TemporaryFile(), second := tempfile.TemporaryFile()]  # noqa: SIM115
        for file in first, second:
            X.tofile(file)
        maps = (mmap.mmap(file.fileno(), 0) for file in (first, first if self.same else second))
        return [np.frombuffer(each, "f").reshape(X.shape) for each in maps]

    def views_in_memory(self):
        both = np.concatenate([X, X], -1)
        return both[..., :2], both[..., 1:3] if self.same else both[..., 2:]

    def a_jax_array_on_numpys_memory(self):
        memory = np.frombuffer(mmap.mmap(-1, X.nbytes), "f").reshape(X.shape)
        memory[...] = X
        return jax.device_put(memory, jax.devices("cpu")[0]), memory if self.same else X.copy()

    def zarr_opened_twice(self):
        self.zarr(), self.zarr(self.other)
        return zarr.open_array(self.folder / "a.zarr/x", mode="r"), self.zarr(self.other)

    def zarr_in_memory(self):
        first, second = zarr.storage.MemoryStore(), zarr.storage.MemoryStore()
        self.zarr(store=first)
        x = zarr.open_array(first, path="x", mode="r")
        return x, self.zarr(store=first if self.same else second)

    def hdf5_opened_twice(self):
        return self.hdf5(), self.hdf5(self.other)

    def a_map_of_an_hdf5_dataset(self):
        x, out = self.hdf5(), self.hdf5(self.other)
        x.file.flush()
        return np.memmap(self.folder / "a.h5", "f", "r", x.id.get_offset(), X.shape), out

    def a_virtual_hdf5_dataset(self):
        layout = h5py.VirtualLayout(X.shape, "f")
        layout[...] = h5py.VirtualSource(self.hdf5())
        return self.files[0].create_virtual_dataset("view", layout), self.hdf5(self.other)

    def dask_over_zarr(self):
        return dask.from_zarr(self.zarr()).rechunk(8) + 0, self.zarr(self.other)

    def dask_over_hdf5_inline(self):
        return dask.from_array(self.hdf5(), 16, inline_array=True), self.hdf5(self.other)

    def dask_over_a_closure(self):
        x = self.memmap()
        return dask.map_blocks(lambda: x[...], chunks=X.shape, meta=X[:0]), self.memmap(self.other)

    def xarray_over_memmaps(self):
        x, out = self.memmaps()
        x = xarray.DataArray(x, {"t": np.arange(64)}, list("btc"))
        return x, x.copy(deep=False, data=out)

    def xarray_over_zarr(self, chunks=None):
        self.zarr(), self.zarr(self.other)
        x = xarray.open_zarr(self.folder / "a.zarr", chunks=chunks, consolidated=False)["x"]
        return x, self.zarr(self.other)

    def xarray_over_dask_over_zarr(self):
        return self.xarray_over_zarr({})

    def xarray_over_hdf5(self):
        self.hdf5(), self.hdf5(self.other)
        options = {"engine": "h5netcdf", "phony_dims": "sort"}
        self.files.append(dataset := xarray.open_dataset(self.folder / "a.h5", **options))
        return dataset["x"], self.hdf5(self.other)


PAIRS = [name for name in vars(Arrays) if name[0] != "_" and name not in ("memmap", "zarr", "hdf5")]


@pytest.fixture(params=PAIRS)
def pair(request, tmp_path, same):
    if request.param == "maps_of_a_nameless_file" and sys.platform != "linux":
        pytest.skip("only Linux says which file a map is of")
    arrays = Arrays(tmp_path, same)
    yield getattr(arrays, request.param)()
    for file in reversed(arrays.files):
        file.close()


@pytest.mark.parametrize("same", [True])
def test_an_out_that_overlaps_x_is_refused_before_any_write(pair):
    x, out = pair
    for run in tiling.apply, tiling.blend:
        with pytest.raises(ValueError, match="out overlaps x"):
            run(conv, x, [16], out=out)
    assert np.array_equal(np.asarray(x), X)


@pytest.mark.parametrize("same", [False])
def test_two_different_arrays_are_never_refused(pair):
    x, out = pair
    for run in tiling.apply, tiling.blend:
        assert run(conv, x, [32], out=out) is out
        assert_close(np.asarray(out), run(conv, X, [32]))
    assert np.array_equal(np.asarray(x), X)


@pytest.mark.parametrize("wrap", [xarray.DataArray, dask.from_array])
def test_a_result_with_other_channels(wrap):
    f, out = partial(conv, kernel=normal((3, 2, 5))), wrap(np.zeros((1, 64, 5), "f"))
    assert_close(np.asarray(tiling.apply(f, wrap(X), [16], out=out)), f(X))


def test_memmaps_are_known_by_their_files_names_without_linuxs_table(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda path: not str(path).startswith("/proc"))
    for same in True, False:
        x, out = Arrays(tmp_path, same).interleaved_channels()
        assert _storage.overlaps([out], [x]) == same


def test_out_may_overlap_neither_a_constant_of_f_nor_itself():
    out = X.copy()
    for f in lambda x: x * out, jax.jit(lambda x: x * out):
        with pytest.raises(ValueError, match="out overlaps an array that f closes over"):
            tiling.apply(f, X, [16], out=out)
    with pytest.raises(ValueError, match="two arrays of out overlap"):
        tiling.apply(lambda x: (x, -x), X, [16], out=(out, out[:, ::-1]))


@pytest.mark.parametrize("has_the_call", [True, False])
def test_room_on_the_disk_is_taken_before_the_first_write(has_the_call, tmp_path, monkeypatch):
    if not has_the_call:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    out = np.memmap(tmp_path / "out", "f", "w+", shape=2**18)
    out[5] = 7
    _storage.reserve(out)
    assert 512 * (tmp_path / "out").stat().st_blocks >= out.nbytes and out.sum() == 7

    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(OSError, match="full"):
        stores.allocate((100,), "f", tmp_path)


FILLS_THE_DISK = """
import errno, os, shutil, sys, numpy as np, jax.numpy as jnp
from jaxpad import tiling
folder, x = sys.argv[1], np.ones((1, 200_000, 1), "f")
def f(x):
    for _ in range(3):
        x = jnp.sin(x)[:, ::-1] + x
    return x
try:
    tiling.apply(f, x, [50_000], scratch=folder)
except OSError as error:
    print(error.errno == errno.ENOSPC, shutil.disk_usage(folder).used)
out = np.memmap(f"{folder}/y", "f", "w+", shape=(1, 200_000, 2))
try:
    tiling.apply(jnp.sin, x.repeat(2, 2), [50_000], out=out)
except OSError as error:
    print(error.errno == errno.ENOSPC)
"""


@pytest.mark.slow
def test_a_disk_that_really_fills_up(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0"'
    if not shutil.which("unshare") or subprocess.call([*private, mount, tmp_path]):
        pytest.skip("a small file system cannot be made here")
    command = [*private, f'{mount} && "$1" -c "$2" "$0"', tmp_path, sys.executable, FILLS_THE_DISK]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == ["True", "0", "True"]
