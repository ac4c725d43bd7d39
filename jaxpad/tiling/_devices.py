"""Runs one program on every tile, on the devices of this process."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxpad._accelerate.rewrite import accelerated_jaxpr
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._program.read.structure import compiled
from jaxpad.tiling._boxes import Boxes, Indices, aligned, every_tile

Device = Any  # JAX's, or None for its default one.
IN_FLIGHT = 2  # The tiles that a device holds: the one that it computes, and the next or the last.


def _put(array: Any, device: Device) -> jax.Array:
    is_there = device is None and isinstance(array, jax.Array)
    return array if is_there else jax.device_put(array, device)


def _type_on(place: jax.sharding.Sharding | None, array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place, weak_type=array.weak_type)


class Program:
    """It takes a tile's indices and its operands. Programs that are alike are compiled once."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.jaxpr, self.jitted = jaxpr, compiled(jaxpr, accelerated_jaxpr)

    @classmethod
    def of(cls, function: Callable[..., Any], axes: int, operands: Sequence[Boxes]) -> Program:
        types = [jax.ShapeDtypeStruct(boxes.tile, boxes.dtype) for boxes in operands]
        return cls(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((axes,), np.int32), *types))

    def __reduce__(self) -> tuple[type[Program], tuple[ClosedJaxpr]]:
        return Program, (self.jaxpr,)

    def on(self, device: Device) -> Callable[..., Sequence[jax.Array]]:
        constants = [_put(constant, device) for constant in self.jaxpr.consts]

        def run(indices: Indices, *arrays: Any) -> Sequence[jax.Array]:
            operands = [np.array(indices, np.int32), *arrays]
            if device:  # Otherwise `jit` takes them there itself, which is quicker.
                operands = jax.device_put(operands, device)
            return self.jitted(constants, *operands)

        return run

    def lowered(self, device: Device) -> jax.stages.Lowered:
        """Once it has been compiled, a run on that device compiles nothing."""
        place = device and jax.device_put(0, device).sharding
        constants = [_type_on(place, jax.typeof(constant)) for constant in self.jaxpr.consts]
        operands = [_type_on(place, each) for each in self.jaxpr.in_avals]
        return self.jitted.lower(constants, *operands)  # type: ignore[attr-defined]

    def temporary_bytes(self, device: Device) -> int:
        analysis: Any = self.lowered(device).compile().memory_analysis()
        return analysis.temp_size_in_bytes


def compile_together(programs: Iterable[Program], device: Device) -> None:
    """This thread lowers them, since JAX's settings are its own, while others compile."""
    jobs: dict[object, Future[jax.stages.Compiled]] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for program in programs:
            if program.jitted not in jobs:
                jobs[program.jitted] = pool.submit(program.lowered(device).compile)
    for job in jobs.values():
        job.result()


class Operand(NamedTuple):
    store: Any
    boxes: Boxes

    def on(self, device: Device) -> Callable[[Indices], Any]:
        """What every tile takes whole goes to the device once."""
        store, boxes = self
        if not boxes.rows:
            whole = store if isinstance(store, jax.Array) else np.asarray(store, boxes.dtype)
            whole = _put(whole, device)
            return lambda _: whole
        if isinstance(store, jax.Array) or tuple(store.shape) != boxes.grid:
            store = np.asarray(store).reshape(boxes.grid)
        # Fresh pages cost more than the copy. A tile is written before its room is used again.
        rooms = itertools.cycle([aligned(boxes.tile, boxes.dtype) for _ in range(IN_FLIGHT)])
        return lambda indices: boxes.read(store, indices, next(rooms))


def run_tiles(
    program: Program,
    counts: Sequence[int],
    operands: Sequence[Operand],
    write: Callable[[Indices, list[np.ndarray]], None],
    devices: Sequence[Device],
    ticks: Iterator[object],
) -> None:
    """It takes a tick before each tile, and writes the tiles in their order.

    JAX returns before a device has finished. So this one thread reads and writes while the devices
    compute, and no store needs to be safe for threads.
    """
    workers = [(program.on(d), [operand.on(d) for operand in operands]) for d in devices]
    running = collections.deque[tuple[Indices, Sequence[jax.Array]]]()

    def write_the_oldest() -> None:
        indices, results = running.popleft()
        write(indices, list(map(np.asarray, results)))

    for indices, (run, readers) in zip(every_tile(counts), itertools.cycle(workers)):
        next(ticks, None)
        running.append((indices, run(indices, *(read(indices) for read in readers))))
        if len(running) > (IN_FLIGHT - 1) * len(devices):
            write_the_oldest()
    while running:
        write_the_oldest()


def read_devices(devices: Any) -> list[Device]:
    if devices is None or isinstance(devices, jax.Device):
        return [devices]
    given = np.ravel(np.asarray(devices, object)).tolist()
    if not given or not all(isinstance(device, jax.Device) for device in given):
        raise ArgumentTypeError(
            f"devices must be some of JAX's, as jax.local_devices() gives them; got {devices!r}"
        )
    for device in given:
        if device.process_index != jax.process_index():
            raise ArgumentValueError(
                f"devices has {device}, which is another process's; take jax.local_devices()"
            )
    return list(dict.fromkeys(given))
