"""Two ways to walk the taps of a pool, both of which XLA fuses into a single loop.

Both directions only read: outputs collect from their taps, and inputs collect from the few
outputs that read them. Scatters, which autodiff would derive, run serially on CPU.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.indexing import all_of, along, grid, pad_axes, take
from jaxpad._engine.positions import Index, readers, tap_positions
from jaxpad._geometry.bins import Cells
from jaxpad._geometry.layout import with_lengths
from jaxpad._geometry.window import Window

# Up to this many taps, one pass over all axes beats one pass per axis.
JOINT_TAPS = 9
# Past this many terms a loop replaces straight-line code, which bounds the compile time.
UNROLLED_TERMS = 32
# From this many channels on, a gather copies rows that are long enough to vectorise.
WIDE_ROW = 8

Combine = Callable[[jax.Array, jax.Array], jax.Array]
CellsT = TypeVar("CellsT", bound=Cells)


def fold(combine: Combine, term: Callable[..., jax.Array], counts: Sequence[int]) -> jax.Array:
    """Combines `term(*index)` over every index below `counts`, in row-major order."""
    if math.prod(counts) <= UNROLLED_TERMS:
        indices = itertools.product(*map(range, counts))
        return functools.reduce(combine, itertools.starmap(term, indices))

    def step(total: jax.Array, flat: jax.Array) -> tuple[jax.Array, None]:
        return combine(total, term(*jnp.unravel_index(flat, counts))), None

    rest = jnp.arange(1, math.prod(counts), dtype=jnp.int32)
    return lax.scan(step, term(*(0 for _ in counts)), rest, unroll=4)[0]


@dataclass(frozen=True)
class Taps(ABC, Generic[CellsT]):
    """One pass of a pool over neighbouring axes. Taps are numbered in row-major order."""

    cells: tuple[CellsT, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(cells.size for cells in self.cells)

    def number(self, taps: Sequence[Any]) -> Any:
        return sum(tap * math.prod(self.sizes[i + 1 :]) for i, tap in enumerate(taps))

    def inside(self, taps: Sequence[Index], ndim: int) -> Any:
        """Which outputs find a real input at these taps."""
        return all_of(
            along(tap_positions(cells, tap)[1], cells.axis, ndim)
            for cells, tap in zip(self.cells, taps)
            if not (isinstance(cells, Window) and cells.stays_inside)
        )

    @abstractmethod
    def reader(self, x: jax.Array, fill: ArrayLike) -> Callable[..., jax.Array]:
        """A function from a tap per axis to what each output sees there, `fill` if outside."""

    @abstractmethod
    def spread(self, y: jax.Array, winners: jax.Array | None = None) -> jax.Array:
        """Adds each output onto all of its taps, or onto the one that `winners` numbers."""


class GatheredTaps(Taps[Cells]):
    """Reads through index vectors. It suits any cells, and never copies `x` to pad it."""

    def reader(self, x: jax.Array, fill: ArrayLike) -> Callable[..., jax.Array]:
        def read(*taps: Index) -> jax.Array:
            positions = [tap_positions(cells, tap)[0] for cells, tap in zip(self.cells, taps)]
            values = take(x, grid(positions), self.cells[0].axis)
            return jnp.where(self.inside(taps, x.ndim), values, jnp.asarray(fill, x.dtype))

        return read

    def spread(self, y: jax.Array, winners: jax.Array | None = None) -> jax.Array:
        axes = [cells.axis for cells in self.cells]

        def layer(*layers: Index) -> jax.Array:
            outputs, taps, hits = zip(*map(readers, self.cells, layers))
            chosen = all_of(along(hit, axis, y.ndim) for hit, axis in zip(hits, axes))
            if winners is not None:
                number = self.number([along(tap, axis, y.ndim) for tap, axis in zip(taps, axes)])
                number = jnp.where(chosen, number, -1).astype(winners.dtype)
                chosen = take(winners, grid(outputs), axes[0]) == number
            return jnp.where(chosen, take(y, grid(outputs), axes[0]), jnp.zeros((), y.dtype))

        return fold(jnp.add, layer, [cells.depth for cells in self.cells])


class SlicedTaps(Taps[Window]):
    """Reads strided slices of a padded copy. It suits short, undilated windows in any layout."""

    def reader(self, x: jax.Array, fill: ArrayLike) -> Callable[..., jax.Array]:
        amounts = {w.axis: (w.before, max(w.span - w.before - w.length, 0)) for w in self.cells}
        padded = pad_axes(x, fill, amounts)

        def read(*taps: int) -> jax.Array:
            values = padded
            for w, tap in zip(self.cells, taps):
                values = lax.slice_in_dim(values, tap, tap + w.span - w.size + 1, w.stride, w.axis)
            return values

        return read

    def spread(self, y: jax.Array, winners: jax.Array | None = None) -> jax.Array:
        # Split each axis into (block, phase), with one block per stride. Every phase of a block is
        # read by the same few windows, which lie at fixed shifts from the block.
        windows = self.cells
        blocks = [-(-w.length // w.stride) for w in windows]
        shifts = [
            range(-((w.size - 1 - w.before) // w.stride), (w.before - 1) // w.stride + 2)
            for w in windows
        ]
        margins = {
            w.axis: (-shift[0], n + shift[-1] - w.count)
            for w, n, shift in zip(windows, blocks, shifts)
        }
        phase_axes = [y.ndim + w.axis + i + 1 for i, w in enumerate(windows)]
        ndim = y.ndim + len(windows)

        def shifted(array: jax.Array, offsets: Sequence[int]) -> jax.Array:
            for w, n, offset in zip(windows, blocks, offsets):
                array = lax.slice_in_dim(array, offset, offset + n, axis=w.axis)
            return jnp.expand_dims(array, phase_axes)

        y = pad_axes(y, 0, margins)
        winners = None if winners is None else pad_axes(winners, 0, margins)

        def layer(*offsets: int) -> jax.Array:
            taps = [
                along(np.arange(w.stride) + w.before - shift[offset] * w.stride, axis, ndim)
                for w, shift, offset, axis in zip(windows, shifts, offsets, phase_axes)
            ]
            chosen = all_of((tap >= 0) & (tap < w.size) for tap, w in zip(taps, windows))
            if winners is not None:
                number = jnp.where(chosen, self.number(taps), -1).astype(winners.dtype)
                chosen = shifted(winners, offsets) == number
            return jnp.where(chosen, shifted(y, offsets), jnp.zeros((), y.dtype))

        indices = itertools.product(*(range(len(shift)) for shift in shifts))
        total = functools.reduce(jnp.add, itertools.starmap(layer, indices))
        total = total.reshape(
            with_lengths(y.shape, ((w.axis, n * w.stride) for w, n in zip(windows, blocks)))
        )
        for w in windows:
            total = lax.slice_in_dim(total, 0, w.length, axis=w.axis)
        return total


def passes(cells: tuple[Cells, ...], shape: Sequence[int]) -> list[Taps[Any]]:
    """Plans a pool of an array of `shape`.

    Large windows go one axis at a time, the last first, which keeps ties in row-major order.
    """
    joint = math.prod(c.size for c in cells) <= JOINT_TAPS
    groups = [cells] if joint else [(c,) for c in reversed(cells)]
    wide = cells[-1].axis < -1 and shape[-1] >= WIDE_ROW
    result: list[Taps[Any]] = []
    for group in groups:
        windows = cast(tuple[Window, ...], group)
        # With few taps the padded copy is a large share of the work, so a gather wins if it can
        # vectorise.
        if all(map(_sliceable, group)) and not (
            joint and wide and not all(w.stays_inside for w in windows)
        ):
            result.append(SlicedTaps(windows))
        else:
            result.append(GatheredTaps(group))
    return result


def _sliceable(cells: Cells) -> bool:
    return (
        isinstance(cells, Window)
        and cells.dilation == 1
        and max(cells.size, cells.stride) <= UNROLLED_TERMS
    )
