"""The padding of one axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxpad._geometry import arguments
from jaxpad._geometry.arguments import Amounts
from jaxpad._geometry.layout import Layout
from jaxpad._geometry.limits import check_elements, check_lengths

MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "edge": "edge",
    "replicate": "edge",
    "wrap": "wrap",
    "circular": "wrap",
}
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
    def padded_length(self) -> int:
        return self.before + self.length + self.after

    @property
    def kept(self) -> range:
        """The positions of the input that cropping leaves."""
        start = min(max(-self.before, 0), self.length)
        return range(start, max(self.length + min(self.after, 0), start))

    @property
    def added(self) -> tuple[int, int]:
        """How many outputs come before and after the kept positions."""
        leading = min(max(self.before, 0), self.padded_length)
        return leading, self.padded_length - leading - len(self.kept)


def read_borders(layout: Layout, padding: Amounts, mode: str | Sequence[str]) -> tuple[Border, ...]:
    amounts = arguments.pairs("padding", padding, layout.rank)
    modes = [
        MODES[arguments.choice("mode", name, MODES)]
        for name in arguments.per_axis("mode", mode, layout.rank)
    ]
    borders = tuple(
        Border(axis, length, *amount, name)
        for axis, length, amount, name in zip(layout.axes, layout.spatial, amounts, modes)
    )
    cause = f"padding {amounts}"
    lengths = tuple(border.padded_length for border in borders)
    if min(lengths) < 0:
        raise layout.error(f"{cause} crops {layout.spatial} to the negative size {lengths}")
    check_lengths(cause, *lengths)
    check_elements(cause, layout.resized(lengths))
    for border in borders:
        readable = len(border.kept) if border.mode == "wrap" else border.length
        if border.mode != "constant" and border.padded_length and not readable:
            raise layout.error(
                f"{cause} in mode {border.mode!r} has no values to copy on an axis that is empty "
                "or cropped away; use mode 'constant'"
            )
    return borders
