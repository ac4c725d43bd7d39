"""Proves what a value with two time axes holds far from its diagonal.

The two times are taken to lie some `distance` apart, or more. Each value is then bounded by how it
is computed: positions, their differences, a mask that is False, scores that are very negative, and
weights that are 0. No entry is ever computed, so none can be missed.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute, value_of
from jaxpad._program.read.graph import Node
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import gathers, moves, pointwise, reductions, windows
from jaxpad.streaming._bounds import ANYTHING, Bounds, Region, between
from jaxpad.streaming._steps.base import Step
from jaxpad.streaming._steps.custom import WithDerivative
from jaxpad.streaming._steps.framewise import Framewise
from jaxpad.streaming._steps.positions import Diagonals, Positions, PositionTable, Unknown
from jaxpad.streaming._steps.recurrences import RunningTotal

VERY_NEGATIVE = -9000  # A softmax makes exactly 0 of this. BERT's mask is -10000, or near it.
_BELOW_ANY_BIAS = -1e30  # Not even one that grows with the position, as ALiBi does, offsets this.
WIDEST = 2**14  # The most keys that a band may have on either side.
_TIMES = Bounds((Fraction(1), Fraction(0)), 0, 0), Bounds((Fraction(0), Fraction(1)), 0, 0)


class Band(NamedTuple):
    """No entry that is more than `reach` frames of input off the diagonal is above `outside`."""

    reach: Fraction
    outside: float


def band_of(step: Step, later: int, is_neutral: Callable[[Bounds], bool]) -> Band | None:
    """On the side where the axis `later`, which is 0 or 1, is ahead of the other."""
    first, second = (1 / axis.rate for axis in step.axes)
    unit = Fraction(
        math.gcd(first.numerator, second.numerator), math.lcm(first.denominator, second.denominator)
    )

    @cache
    def outside(count: int) -> Bounds:
        proof = _Proof(Region(count * unit))
        return proof.region.flat(proof.bounds(step, _TIMES if later else _TIMES[::-1]))

    widest = int(WIDEST * second / unit)
    if not is_neutral(outside(widest + 1)):
        return None
    counts = range(-widest, widest + 1)
    least = counts[0] + bisect.bisect(counts, False, key=lambda n: is_neutral(outside(n)))
    return Band((least - 1) * unit, outside(least).high)


def is_in_blocks(
    step: Step, later: int, is_neutral: Callable[[Bounds], bool], block: int, count: int
) -> bool:
    """Whether it is neutral from `count` blocks off the diagonal on. A `block` counts inputs."""
    proof = _Proof(Region(Fraction(count), counts_blocks=True))
    times = tuple(
        time.scaled(Fraction(block)).plus(between(0, float(block - 1 / axis.rate)))
        for time, axis in zip(_TIMES if later else _TIMES[::-1], step.axes)
    )
    return is_neutral(proof.region.flat(proof.bounds(step, times)))


class _Proof:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.bounds = cache(self._bounds)

    def _bounds(self, step: Step, times: tuple[Bounds, ...]) -> Bounds:
        """`times` say where each of its axes stands, in frames of the input."""
        found, dtype = self._find(step, times), step.node.dtype
        if dtype == np.bool_ and found == ANYTHING:
            return between(0, 1)
        is_whole = not (jnp.issubdtype(dtype, jnp.inexact) or any(found.slopes))
        return found.whole() if is_whole else found

    def _find(self, step: Step, times: tuple[Bounds, ...]) -> Bounds:
        node, rule = step.node, rule_of(step.node)
        if not step.axes:
            return _of_a_constant(node)
        if isinstance(step, Unknown) or (step.is_live and len(step.axes) == 1):
            return ANYTHING
        if isinstance(step, Positions):
            positions = times[step.place].scaled(step.axes[step.place].rate)
            return self.region.product(positions, _of_array(step.step)).plus(_of_array(step.first))
        if isinstance(step, RunningTotal) and node.name == "cumsum":
            term = self.region.flat(self.bounds(step.operands[0], (between(0, math.inf),)))
            return self.region.product(times[0].scaled(step.axes[0].rate).plus(between(1, 1)), term)
        if isinstance(step, Diagonals | PositionTable):
            if not node.is_known or [axis.rate for axis in step.axes] != [step.axes[0].rate] * 2:
                return ANYTHING
            distances = self.region.flat(times[1].minus(times[0]).scaled(step.axes[0].rate)).whole()
            return _of_array(step.between(distances.low, distances.high))
        if isinstance(step, WithDerivative):
            return self.bounds(step.operands[0], times)
        if not isinstance(step, Framewise):
            is_a_copy = rule.only_moves and len(step.axes) == 1 and step.operands[0].axes
            return (
                self.bounds(step.operands[0], (_read_at(step, *times),)) if is_a_copy else ANYTHING
            )

        def operand(place: int) -> Bounds:
            return self.bounds(step.operands[place], tuple(times[i] for i in step.places[place]))

        if rule.only_moves:
            return operand(0)
        if node.name == "scatter" and _replaces_all(node):
            return operand(2)
        operands = list(map(operand, range(len(step.operands))))
        if isinstance(rule, windows.Join | moves.Stack):
            return reduce(self.region.hull, operands)
        if isinstance(rule, reductions.Product):
            return between(0, 0) if between(0, 0) in operands else ANYTHING
        if isinstance(rule, gathers.Gather):
            return _looked_up(step, self.region.flat(operands[1]))
        if (multiple := _rounded_down_to(node)) and self.region.flat(operands[0]).low >= 0:
            return self.region.floor(operands[0].scaled(1 / multiple)).scaled(multiple)
        if _is_a_floor_division(node):
            return self._floor_division(step.operands[1], tuple(times[i] for i in step.places[1]))
        return (
            self._pointwise(node, operands) if isinstance(rule, pointwise.Pointwise) else ANYTHING
        )

    def _floor_division(self, quotient: Step, times: tuple[Bounds, ...]) -> Bounds:
        if not isinstance(quotient, Framewise):
            return ANYTHING
        each = zip(quotient.operands, quotient.places)
        a, b = (self.bounds(step, tuple(times[i] for i in places)) for step, places in each)
        return self.region.floor(self.region.quotient(a, b))

    def _pointwise(self, node: Node, operands: Sequence[Bounds]) -> Bounds:
        region, is_a_float = self.region, jnp.issubdtype(node.dtype, jnp.floating)
        flat = list(map(region.flat, operands))
        if all(each.low == each.high for each in flat):
            with calls.eagerly():
                numbers = [np.array(b.low).astype(n.dtype) for b, n in zip(flat, node.inputs)]
                return _of_array(np.asarray(compute(node, numbers)))  # type: ignore[arg-type]
        if is_a_float and node.name in ("add", "sub"):  # No score makes up for a mask.
            for place in range(2 if node.name == "add" else 1):
                mask, other = flat[place].high, flat[1 - place]
                limit = VERY_NEGATIVE if other == ANYTHING else _BELOW_ANY_BIAS
                if mask <= limit and other.high == math.inf:
                    return between(-math.inf, mask)
        if node.name == "exp":
            return between(0, 0) if flat[0].high <= VERY_NEGATIVE else ANYTHING
        is_narrow = is_a_float and node.dtype.itemsize < 4  # It would round positions.
        return region.of(node, flat if is_narrow else operands)


def _of_a_constant(node: Node) -> Bounds:
    return _of_array(value_of(node)) if node.is_known else ANYTHING


def _of_array(values: np.ndarray) -> Bounds:
    is_real = values.size and not np.iscomplexobj(values)
    return between(float(values.min()), float(values.max())) if is_real else ANYTHING


def _read_at(step: Step, time: Bounds) -> Bounds:
    """Where a crop or a reshape reads its operand."""
    ours, theirs = step.axes[0].rate, step.operands[0].axes[0].rate
    spans = (
        (p, step.wants((range(p, p + 1),))[0].spans[0]) for p in range((ours / theirs).numerator)
    )
    shifts = [span[end] / theirs - p / ours for p, span in spans for end in (0, -1)]
    return time.plus(between(float(min(shifts)), float(max(shifts))))


def _looked_up(step: Step, indices: Bounds) -> Bounds:
    table, dims = step.operands[0], step.node.params["dimension_numbers"].start_index_map
    if table.axes or not table.node.is_known or len(dims) != 1:
        return ANYTHING
    values = np.moveaxis(value_of(table.node), dims[0], 0)
    is_inside = indices.low >= 0 and indices.high < len(values)
    is_one_row = step.node.params["slice_sizes"][dims[0]] == 1
    if not (is_inside and is_one_row):
        return ANYTHING
    return _of_array(values[int(indices.low) : int(indices.high) + 1])


def _replaces_all(scatter: Node) -> bool:
    """As `x[:, :n] = y` does for an x of that length."""
    _, indices, updates = scatter.inputs
    is_a_copy = scatter.params["update_jaxpr"] is None
    return is_a_copy and indices.shape == (0,) and updates.shape == scatter.shape


def _rounded_down_to(node: Node) -> Fraction | None:
    """The `m` of `x - x % m`. For a negative `x`, jnp would add it to the remainder."""
    if [n.name for n in (node, *node.inputs[1:])] != ["sub", "select_n"]:
        return None
    x, (test, remainder, *others) = node.inputs[0], node.inputs[1].inputs
    if [n.name for n in (test, remainder, *others)] != ["and", "rem", "add"]:
        return None
    multiple = _of_a_constant(remainder.inputs[1]).number if not remainder.inputs[1].shape else None
    return multiple if remainder.inputs[0] is x and multiple and multiple > 0 else None


def _is_a_floor_division(node: Node) -> bool:
    """jnp takes one from the quotient where there is a remainder, and the signs differ."""
    if [n.name for n in (node, *node.inputs)] != ["select_n", "and", "div", "sub"]:
        return False
    test, quotient, less = node.inputs
    asked = [n.inputs[0].name for n in test.inputs if n.name == "ne"]
    is_one_less = less.inputs[0] is quotient and _of_a_constant(less.inputs[1]) == between(1, 1)
    return asked == ["sign", "rem"] and is_one_less
