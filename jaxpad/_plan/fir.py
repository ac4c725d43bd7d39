"""A filter between a change of rate up and one down."""

import math
from dataclasses import dataclass, replace

import numpy as np

from jaxpad._plan.lengths import ceil_div


@dataclass(frozen=True)
class Fir:
    """Stuffs zeros to `length * up`, pads, convolves with `weights`, and keeps every `down`-th."""

    axis: int
    length: int
    weights: tuple[float, ...]
    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0

    @property
    def padded_length(self) -> int:
        return self.before + self.length * self.up + self.after

    @property
    def count(self) -> int:
        return (self.padded_length - len(self.weights)) // self.down + 1

    @property
    def size(self) -> int:
        return ceil_div(len(self.weights), self.up)

    @property
    def period(self) -> tuple[int, int]:
        common = math.gcd(self.up, self.down)
        return self.up // common, self.down // common

    @property
    def margin(self) -> int:
        return ceil_div(len(self.weights) + abs(self.before) + abs(self.after), self.up) + 1

    def reach(self, first: int, last: int) -> tuple[int, int]:
        end = last * self.down - self.before + len(self.weights) - 1
        return ceil_div(first * self.down - self.before, self.up), end // self.up

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = outputs[:, None] * self.down - self.before
        positions = ceil_div(starts, self.up) + np.arange(self.size)
        weights = np.array([*self.weights[::-1], 0]).take(positions * self.up - starts, mode="clip")
        return positions, np.where((positions >= 0) & (positions < self.length), weights, 0)

    def shortened(self, periods: int) -> "Fir":
        return replace(self, length=self.length - periods * self.period[1])
