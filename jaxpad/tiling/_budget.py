"""Chooses the tiles that fit in a device's memory, by what the compiled stages need."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from numbers import Real

import jax

from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._plan.lengths import ceil_div
from jaxpad.tiling._boxes import Boxes
from jaxpad.tiling._devices import IN_FLIGHT, Device
from jaxpad.tiling._stages.plan import Plan
from jaxpad.tiling._stages.script import Pass, Script

Planner = Callable[[Sequence[int]], Plan]  # It takes the number of tiles along each spatial axis.
_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
# The smallest tiles have so many positions, unless an axis would then have more tiles than this.
_FEWEST_POSITIONS, _MOST_ALONG_AN_AXIS = 64, 2**14
_HEADROOM = 1.25  # For what an allocator cannot reuse, and for the scratch space of kernels.
_MOST_RETAINED = 2**26  # Bytes. glibc keeps about as much of the small blocks that are freed.
_GRIDS_AT_ONCE = 5  # For the first guess: how many of its largest values a program holds.


def read_memory(memory: object) -> int:
    if isinstance(memory, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)\s*", memory.lower())
        count = float(found[1]) * _UNITS.get(found[2], math.nan) if found else math.nan
    elif isinstance(memory, Real) and not isinstance(memory, bool):
        count = float(memory)
    else:
        raise ArgumentTypeError(f'memory must be bytes, as an int or as "2GB"; got {memory!r}')
    if not 1 <= count < math.inf:
        raise ArgumentValueError(
            f'memory must be a positive size, such as "500MB", "2GB" or "2GiB"; got {memory!r}'
        )
    return int(count)


def within_budget(plan_for: Planner, lengths: Sequence[int], budget: int, device: Device) -> Script:
    """`lengths` are those of the spatial axes."""
    axes, largest_grid = _survey(plan_for, lengths)
    most, least_growth = _counts(lengths, axes, math.inf), 1.2
    tiles = _GRIDS_AT_ONCE * largest_grid / budget
    while True:
        counts = _counts(lengths, axes, tiles)
        script = Script(plan_for(counts))
        weights = _bytes_of_weights(script)
        # Stages are compiled only until one is too large, unless these tiles are the smallest.
        needs = (weights + _bytes_for(each, device) for each in script.passes)
        excess = next((need for need in needs if need > budget), None)
        if excess is None:
            return script
        if counts == most:
            least = max([excess, *needs])
            raise ArgumentValueError(
                f"memory={budget:,} bytes is too little for f. With the smallest tiles it needs "
                f"{least:,}, of which its weights are {weights:,}; give at least that, or "
                f'"{ceil_div(least, 10**6)}MB"'
            )
        growth = 1.1 * (excess - weights) / (budget - weights) if budget > weights else math.inf
        if math.prod(counts) == 1 and growth < math.inf:
            growth = min(growth, 4)  # Tiles spare far more than their share of attention's scores.
        tiles, least_growth = math.prod(counts) * max(growth, least_growth), least_growth**2


def _survey(plan_for: Planner, lengths: Sequence[int]) -> tuple[list[int], float]:
    """The axes on which the function can be split, and the bytes of its largest grid."""

    def largest_grid(axes: Sequence[int]) -> float:
        halves = [2 if axis in axes else 1 for axis in range(len(lengths))]
        return plan_for(halves).largest_tile * math.prod(halves)

    def can_be_split(axis: int) -> bool:
        try:
            largest_grid([axis])
        except ArgumentValueError:
            return False
        return True

    axes = [axis for axis, length in enumerate(lengths) if length > 1]
    try:
        return axes, largest_grid(axes)
    except ArgumentValueError:
        if not (axes := list(filter(can_be_split, axes))):
            raise
    return axes, largest_grid(axes)


def _counts(lengths: Sequence[int], axes: Sequence[int], tiles: float) -> list[int]:
    """At least so many tiles in all, if there can be. They are as near to cubes as can be."""
    counts = [1] * len(lengths)
    while math.prod(counts) < tiles:
        sides = list(map(ceil_div, lengths, counts))
        free = [axis for axis in axes if sides[axis] > 1 and counts[axis] < _MOST_ALONG_AN_AXIS]
        if not free or math.prod(sides) <= _FEWEST_POSITIONS:
            break
        axis = max(free, key=sides.__getitem__)
        counts[axis] = ceil_div(lengths[axis], sides[axis] - 1)
    return counts


def _bytes_of_weights(script: Script) -> int:
    arrays = {id(array): array for each in script.passes for array in each.program.jaxpr.consts}
    return sum(t.size * t.dtype.itemsize for t in map(jax.typeof, arrays.values()))


def _bytes_for(step: Pass, device: Device) -> int:
    def size(boxes: Boxes) -> int:
        return math.prod(boxes.tile) * boxes.dtype.itemsize

    copies = IN_FLIGHT if step.counts else 1
    operands = sum(size(boxes) * (copies if boxes.rows else 1) for _, boxes in step.operands)
    outputs = sum(size(output.boxes) * copies for output in step.outputs)
    held = operands + outputs + step.program.temporary_bytes(device)
    return int(_HEADROOM * held) + min(held, _MOST_RETAINED)
