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
from typing import Any, Generic, TypeVar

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

# Past this many terms a loop replaces straight-line code, which bounds the compile time.
UNROLLED_TERMS = 32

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

    @abstractmethod
    def reader(
        self, x: jax.Array, fill: ArrayLike, read_twice: bool = False
    ) -> Callable[..., jax.Array]:
        """A function from a tap per axis to what each output sees there, `fill` if outside.

        `read_twice` says that the caller will use each result in more than one operation.
        """

    @abstractmethod
    def spread(self, y: jax.Array, winners: jax.Array | None = None) -> jax.Array:
        """Adds each output onto all of its taps, or onto the one that `winners` numbers."""


class GatheredTaps(Taps[Cells]):
    """Reads through index vectors. It suits any cells, and never copies `x` to pad it."""

    def reader(
        self, x: jax.Array, fill: ArrayLike, read_twice: bool = False
    ) -> Callable[..., jax.Array]:
        def read(*taps: Index) -> jax.Array:
            positions, exists = zip(*map(tap_positions, self.cells, taps))
            inside = all_of(along(real, c.axis, x.ndim) for real, c in zip(exists, self.cells))
            values = take(x, grid(positions), self.cells[0].axis)
            return jnp.where(inside, values, jnp.asarray(fill, x.dtype))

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
    """Reads strided slices. It suits short, undilated windows in any layout."""

    def reader(
        self, x: jax.Array, fill: ArrayLike, read_twice: bool = False
    ) -> Callable[..., jax.Array]:
        # XLA fuses a pad only into a single reader, and only a few pads into one loop. Past that,
        # a padded copy for all taps is cheaper than a pad for each.
        windows: Sequence[Window] = self.cells
        if read_twice or max(self.sizes) > 3:
            x = pad_axes(x, fill, {w.axis: (w.before, w.overshoot) for w in windows})
            windows = [Window(w.axis, w.span, w.size, w.stride) for w in windows]

        def read(*taps: int) -> jax.Array:
            values, margins = x, {}
            for w, tap in zip(windows, taps):
                skipped = min(max(-((tap - w.before) // w.stride), 0), w.count)
                start = tap - w.before + skipped * w.stride
                inside = range(start, w.length, w.stride)[: w.count - skipped]
                bounds = (inside[0], inside[-1] + 1) if inside else (0, 0)
                values = lax.slice_in_dim(values, *bounds, w.stride, w.axis)
                margins[w.axis] = (skipped, w.count - skipped - len(inside))
            return pad_axes(values, fill, margins)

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
