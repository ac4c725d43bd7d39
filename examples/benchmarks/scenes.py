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

SHAPE, TILE = (1, 2048, 2048, 1), 256


def lines() -> Iterator[str]:
    yield "| nnU-Net in 2-D, from Zarr to Zarr | seconds |\n| --- | ---: |"
    f = _model()
    for tiles, side in ("100", 10), ("10,000", 100):
        x = da.zeros((1, *[side * TILE] * 2, 1), dtype=np.float32, chunks=TILE)
        seconds = _least_seconds(partial(jaxpad.tiling.apply, f, x, TILE))
        yield f"| building the graph for {tiles} tiles | {seconds:.2f} |"
    with tempfile.TemporaryDirectory() as folder:
        scene = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
        zarr.create_array(f"{folder}/x", data=scene, chunks=(1, TILE, TILE, 1))
        y = jaxpad.tiling.apply(f, da.from_zarr(f"{folder}/x"), TILE)
        out: Any = zarr.create_array(
            f"{folder}/y", shape=y.shape, dtype=y.dtype, chunks=y.chunksize
        )
        # Not in a worker, where Dask's setting of the allocator would slow it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(_eager_seconds, folder).result()
        yield f"| the eager call, on one core | {seconds:.2f} |"
        for count, name in (1, "one worker"), (2, "two workers"):
            with distributed.Client(
                n_workers=count, threads_per_worker=1, dashboard_address=None
            ) as client:
                for core, worker in zip(os.sched_getaffinity(0), client.nthreads()):
                    client.run(_keep_to, core, workers=[worker])
                seconds = _least_seconds(partial(da.store, y, out, lock=False))
                yield f"| {name} | {seconds:.2f} |"


def _model() -> Callable[[Any], Any]:
    row = models.build("nnU-Net", networks.nnunet, (1, 32, 32, 1), training=False)
    return partial(jax.jit(lambda weights, x: row.plain(x, weights)), *row.parameters)  # type: ignore[misc]


def _eager_seconds(folder: str) -> float:
    _keep_to(min(os.sched_getaffinity(0)))
    x, out = (zarr.open_array(f"{folder}/{name}") for name in "xy")
    return _least_seconds(partial(jaxpad.tiling.apply, _model(), x, TILE, out=out))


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
