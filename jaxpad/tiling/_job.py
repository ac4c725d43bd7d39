"""The choice between tiles with halos, which store nothing, and tiles in stages."""

from __future__ import annotations

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, subjaxprs

from jaxpad._native import library
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.effects import refuse_effects
from jaxpad._program.graph import Fault
from jaxpad._program.structure import Contents
from jaxpad.tiling._halos import Halos
from jaxpad.tiling._stages.on_host import Runner
from jaxpad.tiling._stages.plan import Plan
from jaxpad.tiling._stages.traced import run_traced
from jaxpad.tiling._traces import Traces

WAY_OUT = "keep that axis whole, with None in `tile`, or move the layer out of f"
# Stages take over from halos that multiply the work by more than this,
_MOST_WORK = 1.5
# if the input is worth their compilation, and if what they store is on disk or fits in this much.
_FEWEST_POSITIONS, _MOST_STORED_BYTES = 2**16, 2**31


@dataclass(eq=False)
class Job:
    """Two jobs are equal if they call one jitted function on the same weights, in the same tiles.

    Attributes:
        traces: Of the function, if it takes one array.
        tiles: For each input, its spatial dimensions and the length of a tile on each.
    """

    program: ClosedJaxpr
    traces: Traces | None
    types: tuple[jax.ShapeDtypeStruct, ...]
    tiles: tuple[tuple[tuple[int, int], ...], ...]

    def run(
        self,
        grids: Sequence[Any],
        targets: Sequence[Any],
        folder: Path | None,
        progress: Callable[[Any], Iterable[Any]],
    ) -> None:
        way = (_choose if self._key is None else _kept_choice)(self, folder is not None)
        if isinstance(way, Halos):
            way.run(grids[0], targets, progress)
            return
        _check_layouts(way.plan, targets)
        ticks = iter(progress(range(way.plan.tiles)))
        try:
            way.run(grids, targets, folder, ticks)
        except BaseException as error:
            if folder:  # Its frames hold the maps of the files, and so their room on the disk.
                traceback.clear_frames(error.__traceback__)
            raise
        next(ticks, None)  # A progress bar counts the last tile when it is asked for another.

    def run_traced(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        if halos := self.halos():
            return jax.tree.leaves(halos.run_traced(arrays[0]))
        return run_traced(self.plan(is_traced=True), arrays)

    def halos(self) -> Halos | None:
        if self.traces is None or _crops_in_a_convolution(self.program.jaxpr):
            return None
        try:
            return Halos(self.traces, self.types[0].shape, dict(self.tiles[0]))
        except ArgumentValueError:  # The stages will say so, if they must too.
            return None

    def plan(self, is_traced: bool) -> Plan:
        each = zip(self.types, self.tiles)
        wanted = [[ceil_div(t.shape[dim], n) for dim, n in own] for t, own in each]
        counts = list(map(max, zip(*wanted)))
        dims = [[dim for (dim, _), count in zip(own, counts) if count > 1] for own in self.tiles]
        try:
            refuse_effects(self.program)
            return Plan(self.program, dims, [count for count in counts if count > 1], is_traced)
        except Fault as fault:
            axes = " or ".join(f"axis {dim}" for dim in dims[0])
            raise ArgumentValueError(
                f"f cannot be split on {axes} of its input: {fault}; {fault.way_out or WAY_OUT}"
            ) from None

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
            self.traces is None,
            library.cpu_kernels(),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._key == other._key


def _choose(job: Job, has_a_folder: bool) -> Halos | Runner:
    halos = job.halos()
    if halos is None:
        return Runner(job.plan(is_traced=False))
    positions = math.prod(job.types[0].shape[dim] for dim, _ in job.tiles[0])
    if halos.work > _MOST_WORK and positions >= _FEWEST_POSITIONS:
        with contextlib.suppress(ArgumentValueError):
            plan = job.plan(is_traced=False)
            if has_a_folder or plan.most_stored_bytes() <= _MOST_STORED_BYTES:
                return Runner(plan)
    return halos


_kept_choice = functools.lru_cache(maxsize=2)(_choose)


def _crops_in_a_convolution(jaxpr: Jaxpr) -> bool:
    """Halos would run it as it is written, which XLA gets wrong. Stages crop first."""
    convolutions = (e for e in jaxpr.eqns if e.primitive is lax.conv_general_dilated_p)
    if any(before < 0 for e in convolutions for before, _ in e.params["padding"]):
        return True
    return any(map(_crops_in_a_convolution, subjaxprs(jaxpr)))


def _check_layouts(plan: Plan, targets: Sequence[Any]) -> None:
    for demands in plan.stages:
        for piece in (use.piece for use in demands.outputs if use.piece.node in plan.results):
            target = targets[plan.results.index(piece.node)]
            if piece.factors.shape != piece.node.shape and not isinstance(target, np.ndarray):
                raise ArgumentValueError(
                    f"a result of f of shape {piece.node.shape} has a tiled axis merged with "
                    "another, so out must be a NumPy array; or reshape it outside f"
                )
