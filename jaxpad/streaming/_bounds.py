"""Bounds on a number that depends on two times, and arithmetic on such bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpad._program.read.graph import Node

_ALMOST_ONE = 1 - 2**-20  # The most that rounding down takes away.
_FLAT = Fraction(0), Fraction(0)


class Bounds(NamedTuple):
    """The number, less `slopes` times the earlier and the later time, is from `low` to `high`."""

    slopes: tuple[Fraction, Fraction]
    low: float
    high: float

    def plus(self, other: Bounds) -> Bounds:
        slopes = self.slopes[0] + other.slopes[0], self.slopes[1] + other.slopes[1]
        low, high = self.low + other.low, self.high + other.high
        return Bounds(slopes, low, high) if low <= high else ANYTHING

    def minus(self, other: Bounds) -> Bounds:
        return self.plus(other.scaled(Fraction(-1)))

    def scaled(self, factor: Fraction) -> Bounds:
        low, high = sorted(end * float(factor) if factor else 0 for end in (self.low, self.high))
        return Bounds((self.slopes[0] * factor, self.slopes[1] * factor), low, high)

    def whole(self) -> Bounds:
        """For an integer that has no slopes."""
        low = math.ceil(self.low - 2**-30) if math.isfinite(self.low) else self.low
        return between(
            low, math.floor(self.high + 2**-30) if math.isfinite(self.high) else self.high
        )

    @property
    def number(self) -> Fraction | None:
        is_one = self.slopes == _FLAT and self.low == self.high and math.isfinite(self.low)
        return Fraction(self.low) if is_one else None


ANYTHING = Bounds(_FLAT, -math.inf, math.inf)


def between(low: float, high: float) -> Bounds:
    return Bounds(_FLAT, low, high) if low <= high else ANYTHING  # NaN is in no order.


class Region(NamedTuple):
    """Neither time is negative, and the later is `distance` or more after the earlier.

    If the times count blocks, they are integers, and rounding loses nothing.
    """

    distance: Fraction
    counts_blocks: bool = False

    def flat(self, x: Bounds) -> Bounds:
        return between(self._least(x), -self._least(x.scaled(Fraction(-1))))

    def _least(self, x: Bounds) -> float:
        earlier, later = x.slopes
        if later < 0 or earlier + later < 0:
            return -math.inf
        gap = max(self.distance, Fraction(0)) if earlier >= 0 else self.distance
        return x.low + float(later * gap)

    def hull(self, a: Bounds, b: Bounds) -> Bounds:
        a, b = (a, b) if a.slopes == b.slopes else (self.flat(a), self.flat(b))
        return Bounds(a.slopes, min(a.low, b.low), max(a.high, b.high))

    def product(self, a: Bounds, b: Bounds) -> Bounds:
        for x, factor in (a, b.number), (b, a.number):
            if factor is not None:
                return x.scaled(factor)
        corners = [p * q if p and q else 0 for p in self.flat(a)[1:] for q in self.flat(b)[1:]]
        return between(min(corners), max(corners))

    def quotient(self, a: Bounds, b: Bounds) -> Bounds:
        return a if a.number == 0 else a.scaled(1 / b.number) if b.number else ANYTHING

    def floor(self, x: Bounds) -> Bounds:
        if self._rounds_exactly(x):
            return Bounds(x.slopes, *np.floor(np.add([x.low, x.high], 2**-30)).tolist())
        return x._replace(low=x.low - _ALMOST_ONE)

    def _rounds_exactly(self, x: Bounds) -> bool:
        return self.counts_blocks and all(slope.denominator == 1 for slope in x.slopes)

    def truncated(self, x: Bounds) -> Bounds:
        _, low, high = self.flat(x)
        if low >= 0 and self._rounds_exactly(x):
            return self.floor(x)
        return x.plus(between(-_ALMOST_ONE * (high > 0), _ALMOST_ONE * (low < 0)))

    def larger(self, a: Bounds, b: Bounds) -> Bounds:
        _, least, most = self.flat(a.minus(b))
        if least >= 0 or most <= 0:
            return a if least >= 0 else b
        return between(*np.maximum(self.flat(a)[1:], self.flat(b)[1:]).tolist())

    def smaller(self, a: Bounds, b: Bounds) -> Bounds:
        return _negated(self.larger(_negated(a), _negated(b)))

    def compared(self, name: str, a: Bounds, b: Bounds, is_whole: bool) -> Bounds:
        difference = self.flat(b.minus(a) if name in ("lt", "le") else a.minus(b))
        _, low, high = difference.whole() if is_whole else difference
        if name in ("eq", "ne"):
            is_equal = between(low == high == 0, low <= 0 <= high)
            return is_equal if name == "eq" else between(1, 1).minus(is_equal)
        return between(low > 0, high > 0) if name in ("lt", "gt") else between(low >= 0, high >= 0)

    def of(self, node: Node, operands: Sequence[Bounds]) -> Bounds:
        """Those of an operation on each element."""
        a, b, name = operands[0], operands[-1], node.name
        was_whole, is_whole = (
            not jnp.issubdtype(n.dtype, jnp.inexact) for n in (node.inputs[0], node)
        )
        if jnp.issubdtype(node.dtype, jnp.unsignedinteger) and name in ("sub", "neg"):
            return ANYTHING
        match name:
            case "add" | "sub":
                return a.plus(b) if name == "add" else a.minus(b)
            case "neg":
                return _negated(a)
            case "mul":
                return self.product(a, b)
            case "square":
                return self.product(a, a)
            case "integer_pow" if node.params["y"] > 0:
                return reduce(self.product, [a] * node.params["y"])
            case "div":
                return self.truncated(self.quotient(a, b)) if is_whole else self.quotient(a, b)
            case "rem" if b.number:
                most = float(abs(b.number)) - is_whole
                return between(0 if self.flat(a).low >= 0 else -most, most)
            case "floor":
                return self.floor(a)
            case "abs":
                return self.larger(self.larger(a, _negated(a)), between(0, 0))
            case "max" | "or" if name == "max" or node.dtype == bool:
                return self.larger(a, b)
            case "min" | "and" if name == "min" or node.dtype == bool:
                return self.smaller(a, b)
            case "clamp":
                return self.smaller(self.larger(operands[1], a), b)
            case "not" if node.dtype == bool:
                return between(1, 1).minus(a)
            case "eq" | "ne" | "lt" | "le" | "gt" | "ge":
                return self.compared(name, a, b, was_whole)
            case "select_n":
                _, first, last = self.smaller(
                    self.larger(a, between(0, 0)), between(len(operands), len(operands))
                )
                return reduce(self.hull, operands[1:][int(first) : int(last) + 1] or [b])
            case "convert_element_type" if node.dtype == bool:
                return self.compared("ne", a, between(0, 0), was_whole)
            case "convert_element_type":
                return self.truncated(a) if is_whole and not was_whole else a
            case "copy" | "device_put" | "name" | "sharding_constraint" | "stop_gradient":
                return a
        return ANYTHING


def _negated(x: Bounds) -> Bounds:
    return x.scaled(Fraction(-1))
