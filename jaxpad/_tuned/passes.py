"""Plans a pool as a sequence of passes with few taps each."""

import math
from collections.abc import Sequence
from typing import Any

from jaxpad._geometry.bins import Bins, Cells
from jaxpad._geometry.window import Window
from jaxpad._tuned.taps import UNROLLED_TERMS, GatheredTaps, SlicedTaps, Taps

# Up to this many taps, one pass over all axes beats one pass per axis.
JOINT_TAPS = 9
# From this many channels on, a gather copies rows that are long enough to pay for their indices.
WIDE_ROW = 16
# The longest block that a long window is first reduced in.
BLOCK = 16


def passes(cells: tuple[Cells, ...], shape: Sequence[int]) -> list[Taps[Any]]:
    """The passes for an array of `shape`. The last axis goes first, to keep ties row-major."""
    if math.prod(c.size for c in cells) > JOINT_TAPS:
        return [_walk((part,)) for c in reversed(cells) for part in _in_blocks(c)]
    # With so few taps a padded copy is a large share of the work, and a gather needs none.
    needs_padding = any(isinstance(c, Bins) or c.before or c.overshoot for c in cells)
    if needs_padding and cells[-1].axis < -1 and shape[-1] >= WIDE_ROW:
        return [GatheredTaps(cells)]
    return [_walk(cells)]


def is_global(cells: Sequence[Cells]) -> bool:
    """Whether there is a single window, which holds the whole input."""
    return all(
        isinstance(c, Window) and c.count == c.dilation == 1 and c.span >= c.before + c.length
        for c in cells
    )


def _walk(cells: tuple[Cells, ...]) -> Taps[Any]:
    short = tuple(
        c
        for c in cells
        if isinstance(c, Window) and c.dilation == 1 and max(c.size, c.stride) <= UNROLLED_TERMS
    )
    return SlicedTaps(short) if short == cells else GatheredTaps(cells)


def _in_blocks(cells: Cells) -> list[Cells]:
    """Splits a long window into a pool of whole blocks and a pool of their results.

    That saves a loop over the taps, and sums as a tree, which keeps the rounding error small.
    """
    if isinstance(cells, Bins) or cells.dilation > 1 or cells.size <= UNROLLED_TERMS:
        return [cells]
    if is_global([cells]):
        block = BLOCK
        size = stride = -(-cells.length // block)
        before = 0
    else:
        common = math.gcd(cells.size, cells.stride, cells.before)
        block = max(n for n in range(1, BLOCK + 1) if common % n == 0)
        size, stride, before = cells.size // block, cells.stride // block, cells.before // block
    if block == 1:
        return [cells]
    blocks = Window(cells.axis, cells.length, block, block).with_count(-(-cells.length // block))
    rest = Window(cells.axis, blocks.count, size, stride, before=before).with_count(cells.count)
    return [blocks, *_in_blocks(rest)]
