"""Tiles on Dask's workers, each of which has one core. It needs Linux and the extra `scenes`."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import dask.array as da
import distributed
import jax
import numpy as np
import zarr

import jaxpad
from benchmarks import models, networks

SCENES = (4096, 1024), (2048, 256)  # The side of a scene, and that of its tiles.


def lines() -> Iterator[str]:
    yield "| nnU-Net in 2-D, in seconds | the eager call | one worker | two workers |"
    yield "| --- | ---: | ---: | ---: |"
    for side, tile in SCENES:
        cells = (f"{seconds:.1f}" for seconds in _from_zarr_to_zarr(side, tile))
        yield f"| {side} x {side} in tiles of {tile} | {' | '.join(cells)} |"
    yield "\n| tiles | building the graph, s |\n| --- | ---: |"
    f = _model()
    for count in 10, 100:
        x = da.zeros((1, count * 256, count * 256, 1), dtype=np.float32, chunks=256)
        yield f"| {count**2:,} | {_least_seconds(partial(jaxpad.tiling.apply, f, x, 256)):.2f} |"


def _from_zarr_to_zarr(side: int, tile: int) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as folder:
        scene = np.random.default_rng(0).standard_normal((1, side, side, 1), np.float32)
        zarr.create_array(f"{folder}/x", data=scene, chunks=(1, tile, tile, 1))
        y = jaxpad.tiling.apply(_model(), da.from_zarr(f"{folder}/x"), tile)
        out: Any = zarr.create_array(
            f"{folder}/y", shape=y.shape, dtype=y.dtype, chunks=y.chunksize
        )
        # Dask sets this for its workers, and leaves it for every later process.
        os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_eager_seconds, folder, tile).result()
        for count in 1, 2:
            with distributed.Client(
                n_workers=count, threads_per_worker=1, dashboard_address=None
            ) as client:
                for core, worker in zip(os.sched_getaffinity(0), client.nthreads()):
                    client.run(_keep_to, core, workers=[worker])
                yield _least_seconds(partial(da.store, y, out, lock=False))


def _model() -> Callable[[Any], Any]:
    row = models.build("nnU-Net", networks.nnunet, (1, 32, 32, 1), training=False)
    return partial(jax.jit(lambda weights, x: row.plain(x, weights)), *row.parameters)  # type: ignore[misc]


def _eager_seconds(folder: str, tile: int) -> float:
    _keep_to(min(os.sched_getaffinity(0)))
    x, out = (zarr.open_array(f"{folder}/{name}") for name in "xy")
    return _least_seconds(partial(jaxpad.tiling.apply, _model(), x, tile, out=out))


def _keep_to(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])


def _least_seconds(call: Callable[[], Any]) -> float:
    """Of three calls. The first one compiles."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
