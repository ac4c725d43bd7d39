"""Tiles on Dask's workers, each of which has one core. It needs Linux and the extra `scenes`."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import dask.array as da
import distributed
import jax
import numpy as np
import zarr

import jaxpad
from benchmarks import models, networks

# A name, a network, the shape of a scene, and the side of its tiles.
SCENES = (
    ("DnCNN", "dncnn", (1, 2048, 2048, 1), 512),
    ("ESRGAN", "esrgan", (1, 1024, 1024, 3), 256),
    ("nnU-Net", "nnunet", (1, 4096, 4096, 1), 1024),
    ("nnU-Net", "nnunet", (1, 2048, 2048, 1), 256),
)
_TURNS = 3


def lines() -> Iterator[str]:
    yield "| scene | eager, s | one worker, over eager | gain of two workers | of two eager calls |"
    yield "| --- | ---: | ---: | ---: | ---: |"
    for name, network, shape, tile in SCENES:
        eager, one, two, both = _from_zarr_to_zarr(network, shape, tile).T
        figures = eager, one / eager, one / two, 2 * eager / both
        cells = " | ".join(f"{np.median(turns):.2f}" for turns in figures)
        yield f"| {name}, {' x '.join(map(str, shape[1:-1]))} in tiles of {tile} | {cells} |"
    yield "\n| tiles | building the graph, s |\n| --- | ---: |"
    for count in 10, 100:
        x = da.zeros((1, count * 256, count * 256, 1), dtype=np.float32, chunks=256)
        build = partial(jaxpad.tiling.apply, _model("nnunet", x.shape), x, 256)
        yield f"| {count**2:,} | {np.median(_in_turns([build])):.2f} |"


def _from_zarr_to_zarr(network: str, shape: tuple[int, ...], tile: int) -> np.ndarray:
    """For the eager call, one worker, two workers, and an eager call on each of two cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        scene = np.random.default_rng(0).standard_normal(shape, np.float32)
        zarr.create_array(f"{folder}/x", data=scene, chunks=(1, tile, tile, shape[-1]))
        y = jaxpad.tiling.apply(_model(network, shape), da.from_zarr(f"{folder}/x"), tile)
        outs: list[Any] = [
            zarr.create_array(f"{folder}/{core}", shape=y.shape, dtype=y.dtype, chunks=y.chunksize)
            for core in cores
        ]
        # Dask sets this for its workers, and leaves it for every later process.
        os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
        processes = [stack.enter_context(_process_on(core)) for core in cores]
        clients = [stack.enter_context(_cluster_on(cores[:count])) for count in (1, 2)]

        def eagerly(count: int) -> None:
            call = partial(_eager, network, zarr.open_array(f"{folder}/x"), tile)
            for job in [each.submit(call, out) for each, out in zip(processes[:count], outs)]:
                job.result()

        on_dask = [partial(da.store, y, outs[0], lock=False, scheduler=c) for c in clients]
        return _in_turns([partial(eagerly, 1), *on_dask, partial(eagerly, 2)])


@cache
def _model(network: str, shape: tuple[int, ...]) -> Callable[[Any], Any]:
    small = tuple(min(n, 32) for n in shape)
    row = models.build(network, getattr(networks, network), small, training=False)
    return partial(jax.jit(lambda weights, x: row.plain(x, weights)), *row.parameters)  # type: ignore[misc]


def _eager(network: str, x: Any, tile: int, out: Any) -> None:
    jaxpad.tiling.apply(_model(network, x.shape), x, tile, out=out)


def _process_on(core: int) -> ProcessPoolExecutor:
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(_keep_to, core).result()
    return process


def _cluster_on(cores: Sequence[int]) -> distributed.Client:
    client = distributed.Client(n_workers=len(cores), threads_per_worker=1, dashboard_address=":0")
    for core, worker in zip(cores, client.nthreads()):
        client.run(_keep_to, core, workers=[worker])
    return client


def _keep_to(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])


def _in_turns(calls: Sequence[Callable[[], Any]]) -> np.ndarray:
    """Their seconds, in a row for each turn. A turn before those compiles them."""
    seconds = np.zeros((1 + _TURNS, len(calls)))
    for turn, number in np.ndindex(seconds.shape):
        start = time.perf_counter()
        calls[number]()
        seconds[turn, number] = time.perf_counter() - start
    return seconds[1:]
