"""The padding of one axis."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from jaxpad._plan import arguments
from jaxpad._plan.arguments import Amounts
from jaxpad._plan.errors import ArgumentValueError, arg
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import ceil_div, certainly, clamp, larger, smaller
from jaxpad._plan.limits import check_elements, check_lengths
from jaxpad._plan.types import Mode

MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "edge": "edge",
    "replicate": "edge",
    "wrap": "wrap",
    "circular": "wrap",
    "pole_reflect": "pole_reflect",
    "pole_symmetric": "pole_symmetric",
}
Modes: TypeAlias = Mode | str | Sequence[Mode | str]
TORCH_MODES = ("constant", "reflect", "replicate", "circular")  # PaddlePaddle's are the same.


@dataclass(frozen=True)
class Border:
    """Output `i` stands at position `i - before` of the input, which may lie outside it."""

    axis: int
    length: int
    before: int
    after: int
    mode: str

    @property
    def count(self) -> int:
        return self.before + self.length + self.after

    @property
    def kept(self) -> tuple[int, int]:
        """The start and the stop of what cropping leaves of the input."""
        start = clamp(-self.before, 0, self.length)
        return start, larger(self.length + smaller(self.after, 0), start)

    @property
    def added(self) -> tuple[int, int]:
        """How many outputs come before and after the kept positions."""
        leading, (start, stop) = clamp(self.before, 0, self.count), self.kept
        return leading, self.count - leading - (stop - start)

    @property
    def is_polar(self) -> bool:
        return self.mode.startswith("pole")

    @property
    def period(self) -> tuple[int, int]:
        return 1, 1

    @property
    def margin(self) -> int:
        return abs(self.before) + abs(self.after) + 1

    def sources(self, outputs: Any) -> Any:
        """The positions that `outputs` copy. In constant mode they may be outside the input."""
        position, length = outputs - self.before, self.length
        if self.mode == "constant":
            return position
        if self.mode == "edge":
            return clamp(position, 0, length - 1)
        if self.mode == "wrap":
            start, stop = self.kept
            return start + (position - start) % larger(stop - start, 1)
        turn = 2 * length - (2 if self.mode.endswith("reflect") else 1)
        phase = position % larger(turn + int(self.mode.endswith("symmetric")), 1)
        return smaller(phase, turn - phase)

    def is_over_the_pole(self, outputs: Any) -> Any:
        """Whether an odd number of poles lies between each output and the input."""
        position = outputs - self.before
        distance = larger(larger(-position, position - self.length + 1), 0)
        return (
            ceil_div(distance, larger(self.length - int(self.mode == "pole_reflect"), 1)) % 2 == 1
        )

    def reach(self, first: int, last: int) -> tuple[int, int]:
        return first - self.before, last - self.before

    def taps(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions = self.sources(outputs)[:, None]
        return positions, (positions >= 0) & (positions < self.length)

    def shortened(self, periods: int) -> "Border":
        return replace(self, length=self.length - periods)


def read_borders(layout: Layout, padding: Amounts, mode: Modes) -> tuple[Border, ...]:
    return plan_borders(layout, arguments.pairs("padding", padding, layout.rank), mode)


def read_modes(mode: Modes, rank: int) -> list[str]:
    names = arguments.per_axis("mode", mode, rank)
    modes = [MODES[arguments.choice("mode", name, MODES)] for name in names]
    if isinstance(mode, str) and modes[0].startswith("pole") and rank == 2:
        modes[1] = "wrap"
    for name, following in zip(modes, (*modes[1:], "pole")):
        if name.startswith("pole") and following.startswith("pole"):
            raise ArgumentValueError(
                f"mode {mode!r} needs an axis of longitude after that of latitude; give a mode "
                f"per axis, as in ({name!r}, 'wrap')"
            )
    return modes


def plan_borders(
    layout: Layout, amounts: Sequence[tuple[int, int]], mode: Modes
) -> tuple[Border, ...]:
    modes = read_modes(mode, layout.rank)
    borders = tuple(
        Border(axis, length, *amount, name)
        for axis, length, amount, name in zip(layout.axes, layout.spatial, amounts, modes)
    )
    cause = f"{arg('padding')} {tuple(amounts)}"
    lengths = tuple(border.count for border in borders)
    if any(certainly(lambda n=n: n < 0) for n in lengths):  # type: ignore[misc]
        raise layout.error(f"{cause} crops {layout.spatial} to the negative size {lengths}")
    check_lengths(cause, *lengths)
    check_elements(cause, layout.resized(lengths))
    for border in borders:
        start, stop = border.kept if border.mode == "wrap" else (0, border.length)
        if border.mode != "constant" and border.count != 0 and start == stop:
            raise layout.error(
                f"{cause} in mode {border.mode!r} has no values to copy on an axis that is empty "
                "or cropped away; use mode 'constant'"
            )
    return borders


def check_poles(layout: Layout, borders: Sequence[Border]) -> None:
    for border, longitude in itertools.pairwise(borders):
        if border.is_polar and longitude.length % 2 != 0:
            raise layout.error(
                f"mode {border.mode!r} turns each row half way round, which needs an even number "
                f"of longitudes, but there are {longitude.length}; drop a repeated last column"
            )
