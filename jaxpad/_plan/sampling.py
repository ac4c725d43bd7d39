"""How a grid is read at positions that are known only when the program runs."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from jaxpad._plan.border import Border
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import larger

Method: TypeAlias = Literal["nearest", "linear", "cubic"]
METHODS = get_args(Method)
# What the coordinates measure: pixels, moves from each pixel's own position, or PyTorch's range of
# -1 to 1, which lists the last axis first and spans the corner pixels' centres or their edges.
Frame: TypeAlias = Literal["pixels", "moves", "corners", "edges"]
FRAMES = get_args(Frame)
# The taps, counted from the pixel at or before a position; or from the nearest one.
OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class SampledAxis:
    length: int
    mode: str
    is_picked: bool = False  # Its positions are whole, and read one tap whatever the method is.

    @property
    def border(self) -> Border:
        return Border(0, self.length, 0, 0, self.mode)

    @property
    def period(self) -> Any:
        """After how many positions the border repeats, or None if it does not."""
        if self.mode in ("constant", "edge"):
            return None
        turn = {"wrap": self.length, "symmetric": 2 * self.length, "reflect": 2 * self.length - 2}
        return larger(turn[self.mode], 1)


@dataclass(frozen=True)
class Sampling:
    """Ties a grid, positions of shape (*batch, *any, rank), and their samples together.

    With `is_summed`, each entry of the positions is a lattice of them, whose samples are summed. It
    holds the first position, the spacing and the count, each with an entry for every axis. The
    channels are then last.
    """

    axes: tuple[SampledAxis, ...]
    method: str
    batch_ndim: int
    channels_first: bool
    cubic_coefficient: float = -0.75
    frame: Frame = "pixels"
    is_summed: bool = False

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    def layout(self, grid_shape: tuple[int, ...]) -> Layout:
        return Layout(grid_shape, len(self.axes), self.channels_first)

    def channel_dim(self, ndim: int) -> int:
        """In the grid, or in the samples."""
        return self.batch_ndim if self.channels_first else ndim - 1

    def shape(
        self, batch: tuple[int, ...], inner: tuple[int, ...], channels: int
    ) -> tuple[int, ...]:
        return (*batch, channels, *inner) if self.channels_first else (*batch, *inner, channels)
