"""Finds what a value with two time axes holds far from its diagonal.

A mask is made from positions alone, so it is simply computed. From there on, the value outside its
band is followed through the scores and the softmax: False, then very negative, and then 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._program import rules
from jaxpad._program.evaluate import compute, value_of
from jaxpad.streaming._demands import demands_of, evaluate, in_order
from jaxpad.streaming._moment import FAR, Moment
from jaxpad.streaming._steps.base import Step, Want

VERY_NEGATIVE = -9000  # A softmax makes exactly 0 of this. BERT's mask is -10000, or near it.
WIDEST = 2**14  # The most keys that a band may have on either side.
_MIDDLE = 4 * WIDEST  # A query that is far from the start.
_AT_ONCE = 2**24  # Elements of a mask.
_EVERYWHERE = Fraction(-FAR)
_MOVES = (rules.transpose, rules.broadcast, rules.reshape, rules.crop, rules.tile, rules.unstack)


class Outside(NamedTuple):
    """What all entries hold that are more than `reach` frames of input off the diagonal."""

    value: float
    reach: Fraction


class Bands:
    def __init__(self) -> None:
        self._found: dict[tuple[Step, int], Outside | None] = {}

    def outside(self, step: Step, side: int) -> Outside | None:
        """`side` is -1 where the second axis is earlier than the first, and 1 where it is later."""
        if (step, side) not in self._found:
            self._found[step, side] = self._find(step, side)
        return self._found[step, side]

    def _find(self, step: Step, side: int) -> Outside | None:
        node, rule = step.node, rules.RULES.get(step.node.name)
        only_moves = rule in _MOVES or node.name in ("squeeze", "custom", "stop_gradient")
        if only_moves and step.operands and len(step.operands[0].axes) in (0, len(step.axes)):
            return self._of_operand(step, 0, side)
        if len(step.axes) < 2:
            is_scalar = node.is_known and math.prod(node.shape) == 1
            return Outside(float(value_of(node).item()), _EVERYWHERE) if is_scalar else None
        if node.is_known and _has_no_state(step):
            self._found[step, -side], found = _measure(step)[::side]
            return found
        operands = [self._of_operand(step, i, side) for i in range(len(step.operands))]
        return _combine(step, operands) if rule in (rules.pointwise, rules.product) else None

    def _of_operand(self, step: Step, index: int, side: int) -> Outside | None:
        marks = range(1), range(2)
        want = step.wants(marks[: len(step.axes)])[index]
        return self.outside(want.step, -side if want.spans == marks[::-1] else side)


def _combine(step: Step, operands: list[Outside | None]) -> Outside | None:
    node, known = step.node, [operand for operand in operands if operand]
    if node.name == "select_n":
        chosen = operands[0] and operands[1 + int(operands[0].value)]
        options = [
            chosen and operands[0] and Outside(chosen.value, max(chosen.reach, operands[0].reach))
        ]
        if all(operands[1:]):  # An inner mask may hide one side, and an outer one the other.
            options.append(_alike([case for case in operands[1:] if case]))
        return min(filter(None, options), key=lambda option: option.reach, default=None)

    decisive = {
        "mul": [o for o in known if o.value == 0],
        "and": [o for o in known if o.value == 0],
        "dot_general": [o for o in known if o.value == 0],
        "or": [o for o in known if o.value == 1 and node.dtype == bool],
        "add": [o for o in known if o.value <= VERY_NEGATIVE],
        "min": [o for o in known if o.value <= VERY_NEGATIVE],
        "sub": [o for o in operands[:1] if o and o.value <= VERY_NEGATIVE],
        "div": [o for o in operands[:1] if o and o.value == 0],
    }.get(node.name)
    if decisive:
        return min(decisive, key=lambda option: option.reach)
    if len(known) < len(operands) or node.name == "dot_general":
        return None
    with jax.core.eval_context():
        scalars = [np.array(o.value).astype(source.dtype) for o, source in zip(known, node.inputs)]
        return Outside(float(compute(node, scalars)), max(o.reach for o in known))


def _alike(cases: list[Outside]) -> Outside | None:
    values = [case.value for case in cases]
    is_alike = len(set(values)) == 1 or max(values) <= VERY_NEGATIVE
    return Outside(max(values), max(case.reach for case in cases)) if is_alike else None


def _has_no_state(step: Step) -> bool:
    return not any(each.kept for each in demands_of([Want(step, (range(1), range(1)))]))


def _measure(step: Step) -> list[Outside | None]:
    """For the earlier side, and for the later one."""
    first, second = (axis.rate for axis in step.axes)
    centre = int(_MIDDLE * second / first)
    wide = range(max(centre - 2 * WIDEST, 0), centre + 2 * WIDEST)
    line = _entries(step, range(_MIDDLE, _MIDDLE + 1), wide)
    sides = []
    for side, far in (-1, line[..., 0]), (1, line[..., -1]):
        value = float(far.max())
        reach = _reach(step, line, _MIDDLE, wide, value, side)
        is_band = abs(reach * second) < WIDEST and bool(_is_outside(far, value).all())
        is_band = is_band and not _starts_with_a_global_token(step, value, side)
        sides.append(Outside(value, reach) if is_band else None)

    # A mask of blocks reaches further from some queries, and any mask may differ near the start.
    covered, longest = 0, _longest_pattern(step)
    while (size := _size_to_cover(sides, second, longest)) > covered:
        if size > 4 * WIDEST:
            return [None, None]
        covered = size
        for rows, columns in _slabs(step, size):
            entries = _entries(step, rows, columns)
            for i, (side, found) in enumerate(zip((-1, 1), sides)):
                if found:
                    reach = _reach(step, entries, rows.start, columns, found.value, side)
                    is_band = reach * second < size - 1
                    sides[i] = (
                        Outside(found.value, max(reach, found.reach))
                        if is_band
                        else _further(found, size / second)
                    )
    return sides


def _starts_with_a_global_token(step: Step, value: float, side: int) -> bool:
    """Whether the first query sees far keys, or a far query sees the first keys.

    The slabs would find that too, but only after billions of entries.
    """
    first, second = (axis.rate for axis in step.axes)
    query = 0 if side > 0 else int(2 * WIDEST * first / second)
    keys = range(4 * WIDEST)
    line = _entries(step, range(query, query + 1), keys)
    return _reach(step, line, query, keys, value, side) * second >= WIDEST


def _further(found: Outside, reach: Fraction) -> Outside | None:
    return Outside(found.value, reach) if reach < WIDEST else None


def _longest_pattern(step: Step) -> int:
    """The positions within which a mask may single one out, or begin to repeat.

    It can only do so by its integers, as `t == 100` and `t % 128` do.
    """
    largest, divisors = 0, []
    for each in in_order([step]):
        if each.axes and rules.RULES.get(each.node.name) is rules.pointwise:
            for place, operand in enumerate(each.operands):
                node = operand.node
                if operand.axes or not jnp.issubdtype(node.dtype, jnp.integer):
                    continue
                numbers = [n for n in np.unique(abs(value_of(node))).tolist() if 0 < n <= WIDEST]
                largest = max([largest, *numbers])
                divisors += numbers if place and each.node.name in ("div", "rem") else []
    return min(max(largest, math.lcm(*divisors)), WIDEST)


def _size_to_cover(sides: list[Outside | None], rate: Fraction, pattern: int) -> int:
    """A power of two, so that few shapes are ever compiled."""
    width = sum(side.reach * rate for side in sides if side and side.reach > 0)
    return 2 ** math.ceil(math.log2(max(width, pattern) + 32)) if any(sides) else 0


def _slabs(step: Step, size: int) -> Iterator[tuple[range, range]]:
    """`size` queries at the start and as many in the middle, with `size` keys to either side."""
    ratio = step.axes[1].rate / step.axes[0].rate
    others = math.prod(step.shape((range(1), range(1))))
    count = min(max(_AT_ONCE // (others * 3 * size), 1), size)
    for origin in 0, _MIDDLE:
        for start in range(origin, origin + size, count):
            first = max(int(start * ratio) - size, 0)
            yield (
                range(start, start + count),
                range(first, first + 2 * size + math.ceil(count * ratio)),
            )


def _entries(step: Step, rows: range, columns: range) -> np.ndarray:
    """With the two time axes last."""
    demands = demands_of([want := Want(step, (rows, columns))])
    period = math.lcm(*(axis.rate.denominator for each in demands for axis in each.axes))
    with jax.core.eval_context():
        ends = {end: jnp.array([FAR], "int32") for each in demands for end in each.ends}
        now = Moment(None, period, jnp.zeros(1, "int32"), ends, {}, {})
        entries = np.asarray(evaluate(now, demands)[want].array)
    return np.moveaxis(entries, [axis.dim for axis in step.axes], (-2, -1))


def _is_outside(entries: np.ndarray, value: float) -> np.ndarray:
    return entries <= VERY_NEGATIVE if value <= VERY_NEGATIVE else entries == value


def _reach(
    step: Step, entries: np.ndarray, row: int, columns: range, value: float, side: int
) -> Fraction:
    """How far to the `side` the furthest entry lies that does not hold `value`."""
    is_inside = ~_is_outside(entries, value).reshape(-1, *entries.shape[-2:]).all(0)
    furthest = len(columns) - 1 - is_inside[:, ::-1].argmax(1) if side > 0 else is_inside.argmax(1)
    first, second = (axis.rate for axis in step.axes)
    reaches = (
        side * (columns[furthest[i]] / second - (row + int(i)) / first)
        for i in np.flatnonzero(is_inside.any(1))
    )
    return max(reaches, default=_EVERYWHERE)
