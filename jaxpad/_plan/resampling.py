"""Where resizing puts its samples, and how it weighs their neighbours."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from jaxpad._plan.arguments import integer, real
from jaxpad._plan.errors import ArgumentValueError, arg
from jaxpad._plan.filters import sum_taps, weights_at
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import ItemLength, is_symbolic
from jaxpad._plan.limits import MAX_LENGTH, check_elements, check_lengths

Method: TypeAlias = Literal["nearest", "linear", "cubic", "lanczos", "area"]
Coordinates: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
Rounding: TypeAlias = Literal["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"]
METHODS, COORDINATES, ROUNDINGS = map(get_args, (Method, Coordinates, Rounding))
_HALF = Fraction(1, 2)
_LONGEST_PERIOD, _AT_ONCE = 1024, 2**20  # Outputs, both.


@dataclass(frozen=True)
class Resampling:
    """Output `o` samples the input at `start + o * step`, which is computed exactly."""

    axis: int
    length: int
    count: int
    start: Fraction
    step: Fraction
    method: str = "linear"
    rounding: str = "round_prefer_ceil"
    width: Fraction = Fraction(1)  # Antialiasing stretches the filter by this much; or an area.
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    to_bytes: bool = False  # Whether uint8 stays uint8, rounded and saturated.
    in_float32: bool = False  # Rounds a nearest position, (o + start / step) * step, as PyTorch.

    @property
    def radius(self) -> int:
        return math.ceil(self.support(self.width))

    @property
    def overshoots(self) -> bool:
        return self.method in ("cubic", "lanczos")

    def support(self, width: Any) -> Any:
        """How far from a sample the filter ends."""
        if self.method == "area":
            return (width + 1) / 2
        return width * {"cubic": 2, "lanczos": 3}.get(self.method, 1)

    @property
    def size(self) -> int:
        return 1 if self.method == "nearest" else 2 * self.radius

    @property
    def period(self) -> tuple[int, int]:
        exact = 2 * self.count * self.step.numerator < 2**24 and float(self.step) == self.step
        if self.step == 0 or (self.in_float32 and not exact):
            return self.count, self.length
        return self.step.denominator, self.step.numerator

    @property
    def margin(self) -> int:
        unreached = abs(self.length - self.count * self.step)
        return 2 * self.radius + math.ceil(abs(self.start) + self.step + unreached)

    def reach(self, first: int, last: int) -> tuple[int, int]:
        # A sample that falls on an input has fewer taps, so a neighbour may reach further than it.
        near = min(math.ceil(self.size / self.step) + 1 if self.step else 1, last - first + 1)
        outputs = np.concatenate([first + np.arange(near), last - np.arange(near)])
        positions, weights = self._unclamped_taps(outputs)
        return int(positions[weights != 0].min()), int(positions[weights != 0].max())

    def without_rounding(self) -> "Resampling | None":
        """The plan with exact positions that picks the same inputs, if there is one."""
        return _without_rounding(self) if self.in_float32 else self

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (self.to_bytes and self.overshoots):
            return self._clamped_taps(outputs)
        # PyTorch's weights are int16. Otherwise a slip of one level could double on the next axis.
        largest = merge_taps(*self._clamped_taps(np.arange(self.count)))[1].max()
        scale = 2.0 ** min(math.floor(math.log2((2**15 - 0.5) / largest)), 22)
        first, weights = merge_taps(*self._clamped_taps(outputs))
        positions = np.minimum(first[:, None] + np.arange(self.size), self.length - 1)
        return positions, np.trunc(weights * scale + np.copysign(0.5, weights)) / scale

    def _clamped_taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions, weights = self._unclamped_taps(outputs)
        weights = self.kept_weights(positions.T, weights.T, self.length).T
        return positions.clip(0, self.length - 1), weights

    def kept_weights(self, positions: Any, weights: Any, length: Any) -> Any:
        """They sum to 1 along the first axis. A tap past an end reads the edge, or is left out."""
        xp = weights.__array_namespace__()
        if self.exclude_outside:
            inside = xp.where((positions >= 0) & (positions < length), weights, 0)
            weights = xp.where(sum_taps(abs(inside))[None] > 0, inside, weights)
        total = sum_taps(weights)[None]
        return weights / xp.where(total != 0, total, 1)

    def shortened(self, periods: int) -> "Resampling":
        outputs, inputs = (periods * n for n in self.period)
        return replace(self, length=self.length - inputs, count=self.count - outputs)

    def _unclamped_taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        unit = math.lcm(self.start.denominator, self.step.denominator)
        whole, part = np.divmod(outputs * int(self.step * unit) + int(self.start * unit), unit)
        if self.method == "nearest":
            nearest = whole + self.rounds_up(part, unit)
            if self.in_float32:
                centres = outputs.astype(np.float32) + np.float32(self.start / self.step)
                nearest = np.floor(centres * np.float32(self.step)).astype(np.int64)
            return nearest[:, None], np.ones((len(outputs), 1))
        offsets = np.arange(1 - self.radius, self.radius + 1)
        distances = abs(offsets * unit - part[:, None]) / float(unit * self.width)
        return whole[:, None] + offsets, self.filter(distances, float(self.width))

    def rounds_up(self, part: Any, unit: int) -> Any:
        threshold = {
            "round_prefer_ceil": (unit + 1) // 2,
            "round_prefer_floor": unit // 2 + 1,
            "floor": unit,
            "ceil": 1,
        }
        return part >= threshold[self.rounding]

    def filter(self, distances: Any, width: Any) -> Any:
        return weights_at(distances, self.method, self.cubic_coefficient, width)


@dataclass(frozen=True)
class ItemResampling(Resampling):
    """For lengths that are symbolic. Each item's own then decide `start` and `width`."""

    coordinates: str = "half_pixel"
    mode: str = "edge"
    widens: bool = False
    scale: float | None = None  # Without one, they decide `step` too.


@functools.lru_cache(maxsize=256)
def _without_rounding(plan: Resampling) -> Resampling | None:
    step = plan.step.limit_denominator(_LONGEST_PERIOD)
    exact = replace(plan, start=plan.start / plan.step * step, step=step, in_float32=False)
    for start in range(0, plan.count, _AT_ONCE):
        outputs = np.arange(start, min(start + _AT_ONCE, plan.count))
        if (plan.taps(outputs)[0] != exact.taps(outputs)[0]).any():
            return None
    return exact


def merge_taps(positions: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each output's first position, and the weights from there on. An edge's repeats are summed."""
    count, size = positions.shape
    places = positions - positions[:, :1] + size * np.arange(count)[:, None]
    merged = np.bincount(places.ravel(), weights.ravel(), weights.size)
    return positions[:, 0], merged.reshape(count, size)


def read_size(entry: Any) -> int:
    """In a ragged batch, it may be a formula in the item's lengths."""
    return entry if isinstance(entry, ItemLength) else integer("size", entry, minimum=1)  # type: ignore[return-value]


def counts_for_size(layout: Layout, size: Any) -> tuple[list[int], list[Fraction]]:
    """The number of samples on each axis, and the distance between them; 0 if that is symbolic."""
    counts = [n if entry is None else read_size(entry) for entry, n in zip(size, layout.spatial)]
    return counts, list(map(step_between, layout.spatial, counts))


def step_between(length: Any, count: Any) -> Fraction:
    return Fraction(0) if is_symbolic(length, count) else Fraction(length, count or 1)


def scaled(length: Any, factor: float) -> Any:
    """Rounded down. For a symbolic length, `ragged.apply` checks that the two ways agree."""
    if not is_symbolic(length):
        return math.floor(length * factor)
    ratio = Fraction(factor).limit_denominator(_LONGEST_PERIOD)
    return length * ratio.numerator // ratio.denominator


def counts_for_scale(layout: Layout, scale: Any) -> tuple[list[int], list[Fraction]]:
    factors = [real("scale", entry) for entry in scale]
    if not all(0 < factor <= MAX_LENGTH for factor in factors):
        raise ArgumentValueError(
            f"{arg('scale')} must be above 0 and within the limit of {MAX_LENGTH}, got {scale!r}"
        )
    counts = list(map(scaled, layout.spatial, factors))
    if 0 in counts and 0 not in layout.spatial:
        raise layout.error(f"{arg('scale')} {scale!r} leaves no samples; use a larger one")
    return counts, list(map(step_for, factors))


def for_items(axis: int, length: Any, count: Any, step: Fraction, **options: Any) -> ItemResampling:
    """`step` is 0 unless a scale gave it."""
    scale = float(1 / step) if step and is_symbolic(length) else None
    step = step or Fraction(1)
    return ItemResampling(axis, length, count, Fraction(0), step, scale=scale, **options)


def check_counts(layout: Layout, counts: Sequence[int]) -> None:
    if 0 in layout.spatial:
        raise layout.error(f"{arg('x')} has an empty spatial axis, so there is nothing to sample")
    cause = f"resizing to {tuple(counts)}"
    check_lengths(cause, *counts)
    check_elements(cause, layout.resized(counts))


def step_for(scale: float) -> Fraction:
    """The distance between samples. The denominator's limit keeps positions within int64."""
    return (1 / Fraction(scale)).limit_denominator(2**30)


def place_samples(
    coordinates: str, length: int, count: int, step: Fraction
) -> tuple[Fraction, Fraction]:
    """The first sample's position, and the distance to the next."""
    if count == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
        return Fraction(0), step
    if coordinates == "align_corners":
        return Fraction(0), Fraction(length - 1, count - 1)
    if coordinates == "asymmetric":
        return Fraction(0), step
    slack = length - count * step if coordinates == "half_pixel_symmetric" else 0
    return (step - 1 + slack) * _HALF, step
