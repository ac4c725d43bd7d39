"""Walks the taps backwards: each input collects from the few outputs that read it.

So an adjoint only reads, as a forward pass does. For windows that takes pads and slices alone,
which a mesh serves with halos.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import arange, keep, merge_axes, pad_axes, take
from jaxpad._arrays.regions import origins, tap_number
from jaxpad._plan.bins import Bins
from jaxpad._plan.lengths import ceil_div, certainly, is_symbolic
from jaxpad._plan.regions import Regions
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window
from jaxpad._stock.taps import Index, combine_all, is_inside, read_tap


class Layer(NamedTuple):
    """For each input of an axis, at most one of the outputs that read it.

    The inputs are laid out as (blocks, phases), and the outputs depend only on the block.
    """

    fetch: Callable[[jax.Array], jax.Array]  # From an array over the outputs to one over blocks.
    tap: jax.Array  # By which tap the output reads the input.
    exists: jax.Array


class Readers:
    """The layers of an axis. Between them they list each reader of each input once."""

    def __init__(self, regions: Regions) -> None:
        self.shifts: Sequence[int]
        if isinstance(regions, Bins):
            self.blocks, self.phases, self.shifts = regions.length, 1, range(regions.inverse.size)
        elif regions.count == 1:  # The stride does not matter, and one block takes one layer.
            self.blocks, self.phases, self.shifts = 1, regions.length, [0]
        else:
            self.blocks, self.phases = ceil_div(regions.length, regions.stride), regions.stride
            self.shifts = _shifts(regions)
        self.regions = regions

    def layer(self, index: Index) -> Layer:
        r = self.regions
        if isinstance(r, Bins):
            outputs = origins(r.inverse) + index
            tap = arange(r.length) - take(origins(r), outputs, 0)
            exists = is_inside(r.inverse, outputs)
            return Layer(lambda y: take(y, outputs, r.axis), tap[:, None], exists[:, None])

        is_static = isinstance(index, int)
        shift: Index = self.shifts[index] if is_static else jnp.array(self.shifts, "int32")[index]
        is_small = not is_symbolic(self.phases, r.before) and self.phases <= 4096
        phases: Any = np.arange(self.phases, dtype=np.int32) if is_small else arange(self.phases)
        distance = phases + shift * r.stride + r.before
        tap = distance // r.dilation if r.dilation > 1 else distance
        exists = (tap * r.dilation == distance) & (tap >= 0) & (tap < r.size)

        def fetch(y: jax.Array) -> jax.Array:
            shifted = Window(r.axis, r.count, 1, before=shift if is_static else 0)
            return read_tap(y, [shifted.with_count(self.blocks)], [0 if is_static else -shift], 0)

        return Layer(fetch, tap[None], exists[None])


def _shifts(window: Window) -> Sequence[int]:
    """Window `w` has taps in the blocks `w + shift`."""
    if is_symbolic(window.before):  # Padding is narrower than the window.
        reach = ceil_div(window.extent, window.stride)
        return range(-reach, reach)
    first, last = (position // window.stride for position in window.reach(0, 0))
    if window.dilation <= window.stride:
        return range(first, last + 1)
    return [(t * window.dilation - window.before) // window.stride for t in range(window.size)]


def depth(regions: Sequence[Regions]) -> int:
    """The number of layers over all axes."""
    return math.prod(len(Readers(r).shifts) for r in regions)


def spread(
    y: jax.Array,
    regions: Sequence[Regions],
    limit: float,
    winners: jax.Array | None = None,
    weights: Callable[..., jax.Array] | None = None,
) -> jax.Array:
    """Adds each output onto all of its taps, or onto the one that `winners` numbers.

    `weights(fetch, reads)` gives a layer's factors, for inputs laid out by `split_phases`.
    """
    readers = [Readers(r) for r in regions]
    phase_axes = [y.ndim + r.axis + i + 1 for i, r in enumerate(regions)]

    def term(*indices: Index) -> jax.Array:
        layers = [reader.layer(index) for reader, index in zip(readers, indices)]

        def fetch(array: jax.Array) -> jax.Array:
            array = functools.reduce(lambda a, layer: layer.fetch(a), layers, array)
            return jnp.expand_dims(array, phase_axes)

        def turned(grid: jax.Array, axis: int) -> jax.Array:
            return grid.reshape((1,) * (axis - 1) + grid.shape + (1,) * (ndim - axis - 1))

        ndim = y.ndim + len(regions)
        exists = [turned(layer.exists, axis) for layer, axis in zip(layers, phase_axes)]
        chosen = functools.reduce(operator.and_, exists)
        if winners is not None:
            taps = [turned(layer.tap, axis) for layer, axis in zip(layers, phase_axes)]
            chosen = chosen & (fetch(winners) == tap_number(regions, taps).astype(winners.dtype))
        values = keep(chosen, fetch(y))
        return values * weights(fetch, chosen) if weights else values

    total = combine_all(jnp.add, term, [len(reader.shifts) for reader in readers], limit)
    if _is_uneven(y, readers):
        for i, r in enumerate(regions):
            total = interleave(total, r.axis - len(regions) + i + 1, r.length)
        return total
    return join_phases(total, readers, result_shape(y.shape, regions, transposed=True))


def _is_uneven(x: jax.Array, readers: Iterable[Readers]) -> bool:
    """Whether a mesh that divides the outputs evenly may not divide the blocks so."""
    mesh = jax.typeof(x).sharding.mesh
    may_be_split = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    return may_be_split and any(r.blocks != r.regions.count for r in readers)


def interleave(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Merges an axis of phases into the axis of blocks before it, and keeps `length` positions.

    A reshape would gather the blocks, unless they divide evenly among the devices.
    """
    phases = x.shape[axis]
    if not certainly(lambda: phases <= 8):
        return lax.slice_in_dim(merge_axes(x, [axis - 1, axis]), 0, length, axis=axis)
    parts = []
    for phase, part in enumerate(jnp.unstack(x, axis=axis)):
        gaps = [
            (phase, phases - 1 - phase, phases - 1) if a == axis else (0, 0, 0)
            for a in range(1 - x.ndim, 0)
        ]
        parts.append(lax.pad(part, jnp.zeros((), x.dtype), gaps))
    return lax.slice_in_dim(functools.reduce(jnp.add, parts), 0, length, axis=axis)


def split_phases(x: jax.Array, regions: Sequence[Regions]) -> jax.Array:
    """Each axis becomes two, of blocks and of phases."""
    readers = {r.axis: Readers(r) for r in regions}
    ends = {axis: (0, r.blocks * r.phases - x.shape[axis]) for axis, r in readers.items()}
    x = pad_axes(x, 0, ends)
    if _is_uneven(x, readers.values()) and certainly(
        lambda: max(r.phases for r in readers.values()) <= 8
    ):
        for i, (axis, r) in enumerate(reversed(readers.items())):
            parts = [
                lax.slice_in_dim(x, phase, None, r.phases, axis - i) for phase in range(r.phases)
            ]
            x = jnp.stack(parts, axis - i)
        return x
    shape = [
        (readers[axis].blocks, readers[axis].phases) if axis in readers else (x.shape[axis],)
        for axis in range(-x.ndim, 0)
    ]
    return x.reshape([n for lengths in shape for n in lengths])


def join_phases(x: jax.Array, readers: Sequence[Readers], shape: Sequence[int]) -> jax.Array:
    whole = list(shape)
    for reader in readers:
        whole[reader.regions.axis] = reader.blocks * reader.phases
    return lax.slice(x.reshape(whole), (0,) * len(shape), shape)
