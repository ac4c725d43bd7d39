"""Chooses the plan for a function's tiles, and runs it."""

from __future__ import annotations

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._native import library
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.derivatives import Arrays, differentiated_as
from jaxpad._program.errors import explained
from jaxpad._program.meshes import must_be_passed, on_any_mesh
from jaxpad._program.read.graph import Fault, Track
from jaxpad._program.read.structure import Contents
from jaxpad.tiling._budget import within_budget
from jaxpad.tiling._devices import Device, compile_together
from jaxpad.tiling._stages.flows import Flows
from jaxpad.tiling._stages.on_host import run_on_host
from jaxpad.tiling._stages.plan import Plan
from jaxpad.tiling._stages.rewriting import is_being_read
from jaxpad.tiling._stages.script import Script
from jaxpad.tiling._stages.traced import run_traced

# Grids are stored between stages where halos would multiply the work by more than this. A local
# function stores none, though, unless they are on disk or fit in this much, in an eager call that
# is large enough to be worth their compilation.
_MOST_WORK = 1.35
_FEWEST_POSITIONS, _MOST_STORED_BYTES = 2**16, 2**31
# Bytes. On Dask, stages with such tiles keep them, so that each stays on the worker that made it.
_AMPLE_FOR_A_TASK = 2**23


def explained_for(dims: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    return explained(
        f"f cannot be split on {' or '.join(f'axis {dim}' for dim in dims)} of its input",
        "keep that axis whole, with None in `tile`, or move the layer out of f",
    )


@dataclass(eq=False)
class Job:
    """Two jobs are equal if they call one jitted function on the same weights, in the same tiles.

    Attributes:
        tiles: For each input, its spatial dimensions and the length of a tile on each.
        memory: A budget of bytes on the first of the `devices`, which then decides those lengths.
        is_lazy: Whether Dask runs it.
    """

    program: ClosedJaxpr
    types: tuple[jax.ShapeDtypeStruct, ...]
    tiles: tuple[tuple[tuple[int, int], ...], ...]
    memory: int | None = None
    devices: tuple[Device, ...] = (None,)
    is_lazy: bool = False

    def __post_init__(self) -> None:
        each = zip(self.types, self.tiles)
        wanted = [[ceil_div(t.shape[dim], n) for dim, n in own] for t, own in each]
        counts = list(map(max, zip(*wanted)))
        self._counts = [count for count in counts if count > 1]
        self._dims = [[dim for (dim, _), n in zip(own, counts) if n > 1] for own in self.tiles]

    def run(
        self,
        grids: Sequence[Any],
        targets: Sequence[Any],
        folder: Path | None,
        progress: Callable[[range], Iterable[object]],
    ) -> None:
        script = self.script(math.inf if folder else _MOST_STORED_BYTES)
        _check_layouts(script, targets)
        ticks = iter(progress(range(script.plan.tiles)))
        try:
            run_on_host(script, grids, targets, folder, self.devices, ticks)
        except BaseException as error:
            if folder:  # Its frames hold the maps of the files, and so their room on the disk.
                traceback.clear_frames(error.__traceback__)
            raise
        next(ticks, None)  # A progress bar counts the last tile when it is asked for another.

    def script(self, room: float) -> Script:
        """A jitted function keeps its script, so that a later call has nothing to trace."""
        return (_script if self._key is None else _kept_script)(self, room)

    def in_tiles(self, counts: Sequence[int]) -> Job:
        """With so many along each spatial axis."""
        tiles = tuple(
            tuple((dim, max(ceil_div(t.shape[dim], n), 1)) for (dim, _), n in zip(own, counts))
            for t, own in zip(self.types, self.tiles)
        )
        return replace(self, tiles=tiles, memory=None)

    def run_traced(self, arrays: Arrays) -> Arrays:
        constants = self.program.consts
        places = [i for i, value in enumerate(constants) if must_be_passed(value)]

        def run(is_differentiated: bool, arrays: Arrays, passed: Arrays) -> Arrays:
            given = dict(zip(places, passed))
            own = [given.get(i, value) for i, value in enumerate(constants)]
            plan = self.plan(ClosedJaxpr(self.program.jaxpr, own), is_differentiated, room=0)
            with explained_for(self._dims[0]):
                return run_traced(plan, arrays)

        careful, plain = (
            named(functools.partial(on_any_mesh, functools.partial(run, flag)), "apply")
            for flag in (True, False)
        )
        passed = [constants[i] for i in places]
        if is_being_read():  # A stream could not follow a custom derivative.
            return careful(arrays, passed)
        return differentiated_as(careful, plain, arrays, passed)

    def plan(self, program: ClosedJaxpr, is_differentiated: bool, room: float) -> Plan:
        """A local function may store grids of up to `room` bytes."""
        cuts = [{axis: Track(dim) for axis, dim in enumerate(own)} for own in self._dims]
        local = None
        if resuming_format_2.value:
            return Plan(program, cuts, Flows(self._counts, is_differentiated, stores_freely=True))
        with contextlib.suppress(Fault):
            lean = Plan(program, cuts, Flows(self._counts, is_differentiated, stores_freely=False))
            if lean.stores_no_grids and lean.work <= _MOST_WORK:
                return lean
            local = lean if lean.is_local else None
        positions = math.prod(self.types[0].shape[dim] for dim, _ in self.tiles[0])
        if local and (not room or positions < _FEWEST_POSITIONS):
            return local.without_vain_cuts()
        with explained_for(self._dims[0]):
            ample = _AMPLE_FOR_A_TASK if self.is_lazy else math.inf
            flows = Flows(self._counts, is_differentiated, stores_freely=True, ample_bytes=ample)
            plan = Plan(program, cuts, flows)
            is_too_large = plan.most_stored_bytes() > room
        return local.without_vain_cuts() if local and is_too_large else plan

    @functools.cached_property
    def _key(self) -> tuple[Any, ...] | None:
        """JAX gives a jitted function the same inner program each time, and no array can change."""
        jaxpr, constants = self.program.jaxpr, self.program.consts
        if [equation.primitive.name for equation in jaxpr.eqns] != ["jit"]:
            return None
        (call,) = jaxpr.eqns
        if call.outvars != jaxpr.outvars or not all(isinstance(a, jax.Array) for a in constants):
            return None
        variables = [*jaxpr.constvars, *jaxpr.invars]
        operands = (
            Contents(v.val) if isinstance(v, Literal) else variables.index(v) for v in call.invars
        )
        identities = map(id, (call.params["jaxpr"], *constants))
        return (
            *identities,
            *operands,
            self.types,
            self.tiles,
            self.is_lazy,
            self.memory,
            self.memory and self.devices[0],
            library.cpu_kernels(),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._key == other._key


def _script(job: Job, room: float) -> Script:
    if job.memory is None:
        script = Script(job.plan(job.program, False, room))
        if not job.is_lazy:
            compile_together((step.program for step in script.passes), job.devices[0])
        return script

    def plan_for(counts: Sequence[int]) -> Plan:
        return job.in_tiles(counts).plan(job.program, False, room)

    lengths = [max(n for _, n in along) for along in zip(*job.tiles)]
    return within_budget(plan_for, lengths, job.memory, job.devices[0])


_kept_script = functools.lru_cache(maxsize=2)(_script)


def _check_layouts(script: Script, targets: Sequence[Any]) -> None:
    final = dict(zip(script.plan.results, targets))
    for node, boxes, *_ in (output for each in script.passes for output in each.outputs):
        if node in final and boxes.grid != node.shape and not isinstance(final[node], np.ndarray):
            raise ArgumentValueError(
                f"a result of f of shape {node.shape} has a tiled axis merged with another, so "
                "out must be a NumPy array; or reshape it outside f"
            )
