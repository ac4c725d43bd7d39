"""The public functions, and the choice between tiles with halos and tiles in stages."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.graph import Fault
from jaxpad.tiling import _grids
from jaxpad.tiling._halos import Halos
from jaxpad.tiling._reach import Reach
from jaxpad.tiling._stages.on_host import Runner
from jaxpad.tiling._stages.plan import Plan
from jaxpad.tiling._stages.traced import run_traced
from jaxpad.tiling._traces import Traces

_WAY_OUT = "keep that axis whole, with None in `tile`, or move the layer out of f"
# Stages take over from halos that multiply the work by more than this,
_MOST_WORK = 1.5
# if the input is worth their compilation, and if what they store is on disk or fits in this much.
_FEWEST_POSITIONS, _MOST_STORED_BYTES = 2**16, 2**31


@named
def reach(
    f: Callable[[Any], Any], x: Any, *, rank: int | None = None, channels_first: bool = False
) -> tuple[Reach, ...]:
    """What a tile of `f`'s input needs, for each spatial axis.

    It is an error if an output depends on more than its neighbourhood, as it does through a norm.

    Args:
        f: A JAX function of one array.
        x: That array, or a `jax.ShapeDtypeStruct`, of shape (*batch, *spatial, channels).
        rank: The number of spatial axes. By default there is one batch axis.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    grids, structure = _grids.read_grids(x)
    if structure.num_nodes > 1:
        raise ArgumentValueError("x must be one array; tiling.apply takes several")
    x = _grids.type_of(grids[0])
    traces, dims = Traces(f, x.dtype, _WAY_OUT), _grids.spatial_dims(x, rank, channels_first)
    return tuple(traces.check_longer(x.shape, dim).reach for dim in dims)


@named
def apply(
    f: Callable[[Any], Any],
    x: Any,
    tile: SupportsIndex | Sequence[SupportsIndex | None] | np.ndarray,
    *,
    out: Any = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: Callable[[Any], Iterable[Any]] | None = None,
    channels_first: bool = False,
) -> Any:
    """`f(x)`, computed a tile at a time. Under `grad`, each tile is computed again when needed.

    Args:
        f: A JAX function of `x`. It may return a tree of arrays, which need not be grids.
        x: An array of shape (*batch, *spatial, channels), or a tree of them at any resolutions. A
            memmap, a Zarr array or an HDF5 dataset is read a tile at a time.
        tile: Per spatial axis, about how many positions of the largest input a tile has, before
            its halo. None keeps an axis whole.
        out: An array of any of those kinds, or a tree of them, to fill and return.
        scratch: A folder for the grids that pass between stages. Without it they stay in memory.
        progress: Wraps the range of tiles in an eager run, as `tqdm.tqdm` does.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of x, got {type(f).__name__}")
    grids, structure = _grids.read_grids(x)
    types, folder = list(map(_grids.type_of, grids)), _read_folder(scratch)
    all_lengths = [_grids.read_lengths("tile", tile, t, channels_first) for t in types]
    counts = _count_tiles(types, all_lengths)
    dims = [[dim for dim, count in zip(own, counts) if count > 1] for own in all_lengths]
    counts = [count for count in counts if count > 1]

    halos = None
    if structure.num_nodes == 1:
        traces = Traces(f, types[0].dtype, _WAY_OUT)
        program, results = traces.program(types[0].shape)
        with contextlib.suppress(ArgumentValueError):  # Stages will say so too, if they must.
            halos = Halos(traces, types[0].shape, all_lengths[0])
    else:
        trace = jax.make_jaxpr(lambda x: f(x), return_shape=True)
        program, results = trace(jax.tree.unflatten(structure, types))
    if not program.out_avals:
        raise ArgumentValueError("f returns no arrays; it must return one, or a tree of them")

    if _grids.is_tracing(*grids, *program.consts):
        _grids.refuse_out(out)
        arrays = list(map(_grids.as_traced, grids))
        if halos:
            return halos.run_traced(arrays[0])
        staged = run_traced(_plan(program, dims, counts, is_traced=True), arrays)
        return jax.tree.unflatten(jax.tree.structure(results), staged)

    targets, progress = _grids.targets_for(out, results, grids), progress or iter
    if halos and not (runner := _cheaper_stages(halos, program, dims, counts, folder)):
        halos.run(grids[0], targets, progress)
        return _grids.result_of(out, targets, results)
    runner = runner if halos else _runner(program, dims, counts)
    assert runner
    _check_layouts(runner.plan, targets)
    ticks = iter(progress(range(runner.plan.tiles)))
    runner.run(grids, targets, folder, ticks)
    next(ticks, None)  # A progress bar counts the last tile when it is asked for another.
    return _grids.result_of(out, targets, results)


def _read_folder(scratch: Any) -> Path | None:
    if scratch is None:
        return None
    if not isinstance(scratch, str | os.PathLike):
        raise ArgumentTypeError(f"scratch must be the path of a folder, got {scratch!r}")
    if not Path(scratch).is_dir():
        raise ArgumentValueError(f"scratch {str(scratch)!r} is not a folder; create it first")
    return Path(scratch)


def _count_tiles(types: Sequence[Any], all_lengths: list[dict[int, int]]) -> list[int]:
    """On each spatial axis of the input that is longest there."""
    if len(set(map(len, all_lengths))) > 1:
        shapes = ", ".join(str(t.shape) for t in types)
        raise ArgumentValueError(
            f"x has grids of the shapes {shapes}; give tile an entry for each spatial axis, and "
            "close over whatever is not a grid"
        )
    each = [[ceil_div(t.shape[d], n) for d, n in own.items()] for t, own in zip(types, all_lengths)]
    return list(map(max, zip(*each)))


def _plan(program: ClosedJaxpr, dims: Any, counts: Any, is_traced: bool) -> Plan:
    try:
        return Plan(program, dims, list(counts), is_traced)
    except Fault as fault:
        axes = " or ".join(f"axis {dim}" for dim in dims[0])
        raise ArgumentValueError(
            f"f cannot be split on {axes} of its input: {fault}; {fault.way_out or _WAY_OUT}"
        ) from None


class _JittedCall:
    """A program that is one call of a jitted function. JAX gives the same one for the next call."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self.program, jaxpr = program, program.jaxpr
        places = {v: i for i, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        self.key = None
        is_one_call = [equation.primitive.name for equation in jaxpr.eqns] == ["jit"]
        if is_one_call and all(isinstance(array, jax.Array) for array in program.consts):
            (call,) = jaxpr.eqns
            operands = [repr(v) if hasattr(v, "val") else places[v] for v in call.invars]
            if list(call.outvars) == list(jaxpr.outvars):
                identities = map(id, (call.params["jaxpr"], *program.consts))
                self.key = (*identities, *operands, *program.in_avals)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _JittedCall) and self.key == other.key


def _runner(program: ClosedJaxpr, dims: Any, counts: Any) -> Runner:
    call = _JittedCall(program)
    if call.key is None:
        return Runner(_plan(program, dims, counts, is_traced=False))
    return _kept_runner(call, tuple(map(tuple, dims)), tuple(counts))


@functools.lru_cache(maxsize=2)
def _kept_runner(call: _JittedCall, dims: Any, counts: Any) -> Runner:
    return Runner(_plan(call.program, dims, counts, is_traced=False))


def _cheaper_stages(
    halos: Halos, program: ClosedJaxpr, dims: Any, counts: Any, folder: Path | None
) -> Runner | None:
    shape = program.in_avals[0].shape  # type: ignore[attr-defined]
    positions = math.prod(shape[dim] for dim in dims[0])
    if halos.work <= _MOST_WORK or positions < _FEWEST_POSITIONS:
        return None
    try:
        runner = _runner(program, dims, counts)
    except ArgumentValueError:
        return None
    return runner if folder or runner.plan.most_stored_bytes() <= _MOST_STORED_BYTES else None


def _check_layouts(plan: Plan, targets: Sequence[Any]) -> None:
    for demands in plan.stages:
        for piece in (use.piece for use in demands.outputs if use.piece.node in plan.results):
            target = targets[plan.results.index(piece.node)]
            if piece.factors.shape != piece.node.shape and not isinstance(target, np.ndarray):
                raise ArgumentValueError(
                    f"a result of f of shape {piece.node.shape} has a tiled axis merged with "
                    "another, so out must be a NumPy array; or reshape it outside f"
                )
