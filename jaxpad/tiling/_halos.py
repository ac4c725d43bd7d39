"""Tiles that each run the whole function, with as much more input as it reaches.

All have one shape, and the outer ones slide inward, so true edges are edges of tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.graph import Shape
from jaxpad.tiling._gradients import check_derivatives, narrowed, when_differentiated, widened
from jaxpad.tiling._grids import slices
from jaxpad.tiling._reach import Analysis, scale_of
from jaxpad.tiling._traces import Traces


class Halos:
    """It is an error if the function does not keep to neighbourhoods, at every size alike.

    Attributes:
        work: How many times as many positions the tiles hold as the input.
    """

    def __init__(self, traces: Traces, shape: Shape, advances: dict[int, int]) -> None:
        self.traces, self.types = traces, traces.program(shape)[1]
        self.cuts: list[_Cut] = []
        for dim, advance in advances.items():  # Each axis is cut in a tile of those before it.
            if advance < shape[dim] and (cut := _cut(traces, shape, dim, advance)):
                self.cuts.append(cut)
                shape = with_lengths(shape, [(dim, cut.length)])
        self.shape = shape
        self.work = math.prod(cut.count * cut.length / cut.whole.length for cut in self.cuts)

    @cached_property
    def _compiled(self) -> Callable[[Any], Any]:
        return self.traces.compiled(self.shape)

    def run(self, x: Any, targets: Sequence[Any], progress: Callable[[Any], Iterable[Any]]) -> None:
        run, cuts = self._compiled, self.cuts
        source = np.asarray(x) if isinstance(x, jax.Array) else x
        counts = [cut.count for cut in cuts]
        every_tile = itertools.product(*map(range, counts))
        for _, indices in zip(progress(range(math.prod(counts))), every_tile):
            box = [(cut.dim, cut.start(index, np), cut.length) for cut, index in zip(cuts, indices)]
            tile = np.asarray(source[slices(len(self.shape), box)], self.traces.dtype)
            for leaf, (target, y) in enumerate(zip(targets, jax.tree.leaves(run(tile)))):
                pieces = [cut.piece(leaf, index, np) for cut, index in zip(cuts, indices)]
                in_the_tile = slices(y.ndim, [(dim, at, size) for dim, size, at, _ in pieces])
                in_all = slices(y.ndim, [(dim, at, size) for dim, size, _, at in pieces])
                target[in_all] = np.asarray(y)[in_the_tile]

    def run_traced(self, x: jax.Array) -> Any:
        if not self.cuts:
            return self.traces.f(x)
        results = _in_a_scan(self.traces.program(self.shape)[0], x, self.cuts, self.types)
        if not any(cut.whole.custom_calls for cut in self.cuts):
            return results
        check = named(partial(_check_derivatives, self.traces, self.cuts), "apply")
        return when_differentiated(check, results)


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


def _in_a_scan(program: ClosedJaxpr, x: jax.Array, cuts: list[_Cut], types: Any) -> Any:
    counts, dims = [cut.count for cut in cuts], tuple(cut.dim for cut in cuts)
    shape = with_lengths(x.shape, [(cut.dim, cut.length) for cut in cuts])
    shared = list(map(widened, program.consts))

    @partial(jax.checkpoint, prevent_cse=False)
    def run(starts: jax.Array) -> list[jax.Array]:
        # A gather's gradient is added in place. A slice's would go through an array of zeros.
        numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), dims)
        tile = lax.gather(x, starts, numbers, shape, mode="promise_in_bounds")
        return jax.core.eval_jaxpr(program.jaxpr, list(map(narrowed, shared, program.consts)), tile)

    def step(targets: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
        indices, filled = jnp.unravel_index(number, counts), []
        results = run(jnp.stack([cut.start(index, jnp) for cut, index in zip(cuts, indices)]))
        for leaf, (target, y) in enumerate(zip(targets, results)):
            corner = [jnp.zeros_like(number)] * y.ndim
            for cut, index in zip(cuts, indices):
                dim, size, offset, corner[dim] = cut.piece(leaf, index, jnp)
                y = lax.dynamic_slice_in_dim(y, offset, size, dim, allow_negative_indices=False)
            filled.append(lax.dynamic_update_slice(target, y, corner, allow_negative_indices=False))
        return filled, None

    blank = [jnp.zeros(t.shape, t.dtype) for t in jax.tree.leaves(types)]
    filled = lax.scan(step, blank, jnp.arange(math.prod(counts), dtype="int32"))[0]
    return jax.tree.unflatten(jax.tree.structure(types), filled)
