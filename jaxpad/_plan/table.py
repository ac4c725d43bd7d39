"""A stencil written out as lists of taps, with its repeating middle stored once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxpad._plan.lengths import ceil_div, clamp, is_symbolic
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import Stencil, only_copies

# The repeating block is at least this many outputs and inputs long, to be worth a loop.
_BLOCK = 256


@dataclass(frozen=True, eq=False)
class Table:
    """Row `r` sums the taps from `ends[r]` to `ends[r + 1]`, and divides by `divisors[r]`.

    The `block` rows from `head` on serve `repeats` times, each `advance` positions further.
    """

    length: int
    ends: np.ndarray
    positions: np.ndarray
    weights: np.ndarray
    divisors: np.ndarray
    head: int = 0
    block: int = 0
    repeats: int = 1
    advance: int = 0

    @property
    def count(self) -> int:
        return len(self.divisors) + (self.repeats - 1) * self.block

    @property
    def rows(self) -> np.ndarray:
        """The row of each tap."""
        return np.repeat(np.arange(len(self.divisors)), np.diff(self.ends))

    @property
    def outputs(self) -> np.ndarray:
        """The first output that each tap serves."""
        rows = self.rows
        return rows + (rows >= self.head + self.block) * (self.repeats - 1) * self.block

    def locate(self, outputs: Any) -> tuple[Any, Any]:
        """The row of each output, and how far its taps have moved."""
        if self.repeats == 1:
            return outputs, 0 * outputs
        repeat = clamp((outputs - self.head) // self.block, 0, self.repeats - 1)
        rows = outputs - repeat * self.block
        return rows, repeat * self.advance * (rows < self.head + self.block).astype(rows.dtype)

    def part(self, start: int, stop: int) -> "Table":
        """Some rows, once each."""
        taps = slice(self.ends[start], self.ends[stop])
        ends, divisors = self.ends[start : stop + 1] - taps.start, self.divisors[start:stop]
        return Table(self.length, ends, self.positions[taps], self.weights[taps], divisors)

    def transposed(self) -> "Table":
        """Only for a table that does not repeat."""
        rows, order = self.rows, np.argsort(self.positions, kind="stable")
        ends = np.append(0, np.bincount(self.positions, minlength=self.length).cumsum())
        weights = self.weights / self.divisors[rows]
        return Table(self.count, ends, rows[order], weights[order], np.ones(self.length))


def tabulate(stencil: Stencil, transposed: bool = False) -> Table:
    short, periods, unit = _shorten(stencil)
    outputs = np.arange(short.count)
    table = from_taps(short.length, *short.taps(outputs))
    if isinstance(short, Mean):
        table = replace(table, divisors=short.regions.taps_inside(outputs, short.count_pad))
    period, advance = stencil.period
    if transposed:
        table, period, advance = table.transposed(), advance, period
    return _lengthen(table, period, advance, periods, unit) if periods else table


def stored_size(stencil: Stencil, taps: int) -> int:
    """A bound on the size of the table, whichever way it runs, with up to `taps` for an output."""
    short = _shorten(stencil)[0]
    return short.length + short.count * taps


def is_too_long(stencil: Stencil, elements: Any) -> bool:
    """Whether a table would take longer to make than an array of so many elements to resample."""
    if not isinstance(stencil, Resampling) or only_copies(stencil):
        return False
    return stored_size(stencil, stencil.size) > max(
        2**19, 0 if is_symbolic(elements) else elements // 4
    )


def from_taps(length: int, positions: np.ndarray, weights: np.ndarray) -> Table:
    """Neighbouring taps at one position are merged, and those of weight 0 dropped."""
    rows, taps = positions.shape
    is_new = np.ones(positions.shape, bool)
    is_new[:, 1:] = positions[:, 1:] != positions[:, :-1]
    firsts, weights = np.flatnonzero(is_new), weights.astype(float, copy=False).ravel()
    if len(firsts) < len(weights):
        weights = np.add.reduceat(weights, firsts)
    firsts, weights = firsts[weights != 0], weights[weights != 0]
    ends = np.append(0, np.bincount(firsts // taps, minlength=rows).cumsum())
    return Table(length, ends, positions.ravel()[firsts], weights, np.ones(rows))


def _shorten(stencil: Stencil) -> tuple[Stencil, int, int]:
    """Leaves periods out, a multiple of the number in a block. Both numbers come back too."""
    period, advance = stencil.period
    unit = ceil_div(_BLOCK, min(period, advance, _BLOCK) or 1)
    unit = min(unit, ceil_div(8 * _BLOCK, max(period, advance, 1)))
    # What is left keeps the irregular ends within its outer quarters.
    spare = stencil.length - 8 * (stencil.margin + advance)
    periods = max(spare // (unit * advance or 1), 0) * unit
    return (stencil.shortened(periods), periods, unit) if periods > 2 * unit else (stencil, 0, unit)


def _lengthen(short: Table, period: int, advance: int, periods: int, unit: int) -> Table:
    """Puts the periods back in, as a block that repeats."""
    head, gap = short.count // 2, periods * advance
    cut, stop = short.ends[head], short.ends[head + period]
    # A tap at one end may read the other: that is how a border wraps.
    far = np.where(short.rows < head, 3 * short.length // 4, short.length // 4)
    positions = short.positions + gap * (short.positions >= far)
    block = short.positions[cut:stop] + advance * np.arange(unit)[:, None]

    def per_row(values: np.ndarray) -> np.ndarray:
        return np.insert(values, head, np.tile(values[head : head + period], unit))

    return Table(
        short.length + gap,
        np.append(0, per_row(np.diff(short.ends)).cumsum()),
        np.insert(positions, cut, block.ravel()),
        np.insert(short.weights, cut, np.tile(short.weights[cut:stop], unit)),
        per_row(short.divisors),
        head,
        unit * period,
        periods // unit,
        unit * advance,
    )
