"""Tiles. All have one shape, and the outer ones slide inward, so true edges are edges of tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import integer, is_sequence, on_host, rank_of
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.layout import read_layout, with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad.tiling._gradients import check_derivatives, when_differentiated
from jaxpad.tiling._reach import Analysis, Reach, scale_of
from jaxpad.tiling._traces import Shape, Traces

_WAY_OUT = "keep that axis whole, with None in `tile`, or move the layer out of f"


@named
def reach(
    f: Callable[[Any], Any], x: Any, *, rank: int | None = None, channels_first: bool = False
) -> tuple[Reach, ...]:
    """What a tile of `f`'s input needs, for each spatial axis.

    Args:
        f: A JAX function of one array.
        x: That array, or a `jax.ShapeDtypeStruct`, of shape (*batch, *spatial, channels).
        rank: The number of spatial axes. By default there is one batch axis.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x = _as_grid(x)
    traces, dims = Traces(f, x.dtype, _WAY_OUT), _spatial_dims(x, rank, channels_first)
    return tuple(traces.check_longer(x.shape, dim).reach for dim in dims)


@named
def apply(
    f: Callable[[Any], Any],
    x: Any,
    tile: SupportsIndex | Sequence[SupportsIndex | None] | np.ndarray,
    *,
    out: Any = None,
    progress: Callable[[Any], Iterable[Any]] | None = None,
    channels_first: bool = False,
) -> Any:
    """`f(x)`, computed a tile at a time. Under `grad`, each tile is computed again when needed.

    Args:
        f: A JAX function of one array. It may return a tree of grids.
        x: An array of shape (*batch, *spatial, channels). A memmap is read a tile at a time.
        tile: Per spatial axis, the inputs that one call advances by, before its halo. It is rounded
            up to `Reach.multiple`. None keeps an axis whole.
        out: A NumPy array or memmap, or a tree of them, to fill and return.
        progress: Wraps the range of tiles in an eager run, as `tqdm.tqdm` does.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, tile = _as_grid(x), on_host(tile)
    dims = _spatial_dims(x, rank_of("tile", tile) if is_sequence(tile) else None, channels_first)
    entries: Any = tile if is_sequence(tile) else [tile] * len(dims)
    advances = [None if entry is None else integer("tile", entry, minimum=1) for entry in entries]
    traces = Traces(f, x.dtype, _WAY_OUT)
    (program, types), shape, cuts = traces.program(x.shape), x.shape, []
    for dim, advance in zip(dims, advances):  # Each axis is cut in a tile of those before it.
        if advance is None or advance >= shape[dim]:
            continue
        if cut := _cut(traces, shape, dim, advance):
            cuts.append(cut)
            shape = with_lengths(shape, [(dim, cut.length)])

    probes = x, lax.iota("int32", 1), *program.consts
    if not any(isinstance(a, jax.core.Tracer) for a in probes):
        return _in_python(traces.compiled(shape), x, cuts, types, out, progress or iter)
    if out is not None:
        raise ArgumentValueError("out cannot be filled under jit or grad; use the result instead")
    if not cuts:
        return f(jnp.asarray(x))
    results = _in_a_scan(f, jnp.asarray(x), cuts, types)
    if any(cut.whole.custom_calls for cut in cuts):
        return when_differentiated(
            named(partial(_check_derivatives, traces, cuts), "apply"), results
        )
    return results


def _check_derivatives(traces: Traces, cuts: list[_Cut]) -> None:
    for cut in cuts:
        with traces.explained(cut.dim):
            check_derivatives(cut.whole, cut.tile)


@dataclass(frozen=True)
class _Cut:
    """The tiles along one axis."""

    dim: int
    whole: Analysis
    tile: Analysis
    advance: int
    length: int

    @property
    def count(self) -> int:
        return max(ceil_div(r.length, int(self.advance * scale_of(r))) for r in self.whole.results)

    def start(self, index: Any, xp: Any) -> Any:
        return xp.clip(
            index * self.advance - self.whole.halo()[0], 0, self.whole.length - self.length
        )

    def piece(self, leaf: int, index: Any, xp: Any) -> tuple[int, int, Any, Any]:
        """For one result: its dimension, a piece's length, and its place in the tile and in all."""
        result, multiple = self.whole.results[leaf], self.whole.reach.multiple
        assert result.track
        size, each = int(self.advance * scale_of(result)), int(multiple * scale_of(result))
        place = xp.minimum(index * size, result.length - size)
        return result.track.dim, size, place - self.start(index, xp) // multiple * each, place


def _cut(traces: Traces, shape: Shape, dim: int, advance: int) -> _Cut | None:
    whole = traces.analyse(shape, dim)
    advance += -advance % whole.reach.multiple
    length = whole.tile_length(advance)
    if length >= whole.length:
        traces.check_longer(shape, dim)  # What cannot be tiled is an error at every size.
        return None
    tile = traces.check(whole, shape, dim, length)
    if any(result.track and result.track.outer > 1 for result in tile.results):
        raise ArgumentValueError(
            f"a result of f has axis {dim} merged with another; reshape it outside f"
        )
    return _Cut(dim, whole, tile, advance, length)


def _in_python(run: Any, x: Any, cuts: list[_Cut], types: Any, out: Any, progress: Any) -> Any:
    targets = (
        jax.tree.map(lambda t: np.empty(t.shape, t.dtype), types)
        if out is None
        else _checked(out, types, x)
    )
    source, counts = np.asarray(x), [cut.count for cut in cuts]
    every_tile = itertools.product(*map(range, counts))
    for _, indices in zip(progress(range(math.prod(counts))), every_tile):
        box = [(cut.dim, cut.start(index, np), cut.length) for cut, index in zip(cuts, indices)]
        results = jax.tree.leaves(run(source[_slices(source.ndim, box)]))
        for leaf, (target, y) in enumerate(zip(jax.tree.leaves(targets), results)):
            pieces = [cut.piece(leaf, index, np) for cut, index in zip(cuts, indices)]
            in_the_tile = _slices(y.ndim, [(dim, offset, size) for dim, size, offset, _ in pieces])
            in_all = _slices(y.ndim, [(dim, place, size) for dim, size, _, place in pieces])
            target[in_all] = np.asarray(y)[in_the_tile]
    return jax.device_put(targets) if out is None else out


def _slices(ndim: int, ranges: Iterable[tuple[int, Any, int]]) -> tuple[slice, ...]:
    given = {dim: slice(start, start + size) for dim, start, size in ranges}
    return tuple(given.get(dim, slice(None)) for dim in range(ndim))


def _in_a_scan(f: Callable[[Any], Any], x: jax.Array, cuts: list[_Cut], types: Any) -> Any:
    counts, dims = [cut.count for cut in cuts], tuple(cut.dim for cut in cuts)
    shape = with_lengths(x.shape, [(cut.dim, cut.length) for cut in cuts])

    @partial(jax.checkpoint, prevent_cse=False)
    def run(starts: jax.Array) -> list[jax.Array]:
        # A gather's gradient is added in place. A slice's would go through an array of zeros.
        numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), dims)
        return jax.tree.leaves(f(lax.gather(x, starts, numbers, shape, mode="promise_in_bounds")))

    def step(targets: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
        indices, filled = jnp.unravel_index(number, counts), []
        results = run(jnp.stack([cut.start(index, jnp) for cut, index in zip(cuts, indices)]))
        for leaf, (target, y) in enumerate(zip(targets, results)):
            corner = [jnp.zeros_like(number)] * y.ndim
            for cut, index in zip(cuts, indices):
                dim, size, offset, corner[dim] = cut.piece(leaf, index, jnp)
                y = lax.dynamic_slice_in_dim(y, offset, size, dim)
            filled.append(lax.dynamic_update_slice(target, y, corner))
        return filled, None

    blank = [jnp.zeros(t.shape, t.dtype) for t in jax.tree.leaves(types)]
    filled = lax.scan(step, blank, jnp.arange(math.prod(counts), dtype="int32"))[0]
    return jax.tree.unflatten(jax.tree.structure(types), filled)


def _checked(out: Any, types: Any, x: Any) -> Any:
    arrays, wanted = jax.tree.leaves(out), jax.tree.leaves(types)
    if not all(isinstance(a, np.ndarray) and a.flags.writeable for a in arrays):
        raise ArgumentTypeError(
            f"out must be a writable NumPy array or memmap, got {type(out).__name__}"
        )
    fits = len(arrays) == len(wanted) and all(
        a.shape == t.shape and np.can_cast(t.dtype, a.dtype) for a, t in zip(arrays, wanted)
    )
    if not fits:
        given, needed = (
            ", ".join(f"{a.dtype}{list(a.shape)}" for a in side) for side in (arrays, wanted)
        )
        raise ArgumentValueError(
            f"out holds {given}, but f gives {needed}; cast within f if need be"
        )
    if isinstance(x, np.ndarray) and any(np.may_share_memory(a, x) for a in arrays):
        raise ArgumentValueError("out overlaps x, which later tiles still read; give another array")
    return out


def _as_grid(x: Any) -> Any:
    return x if isinstance(x, np.ndarray | jax.ShapeDtypeStruct) else as_array("x", x)


def _spatial_dims(x: Any, rank: int | None, channels_first: bool) -> list[int]:
    rank = max(len(x.shape) - 2, 1) if rank is None else integer("rank", rank, minimum=1)
    if len(x.shape) <= rank:
        raise ArgumentValueError(
            f"x of shape {x.shape} needs a channel axis beside {rank} spatial ones; add one, and "
            "count neither the batch nor the channels"
        )
    # Only a tile is ever an operand, so the limit on an axis does not apply.
    axes = read_layout((1,) * len(x.shape), rank, channels_first, "the tile").axes
    return [axis % len(x.shape) for axis in axes]
