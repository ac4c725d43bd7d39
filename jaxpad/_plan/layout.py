"""Which axes of an input are batch, spatial and channel axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpad._plan.arguments import flag, rank_of
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg
from jaxpad._plan.lengths import ItemLength, is_symbolic
from jaxpad._plan.limits import check_lengths


@dataclass(frozen=True)
class Layout:
    """Axes are counted from the end, so that `vmap` can add batch axes in front."""

    shape: tuple[int, ...]
    rank: int
    channels_first: bool

    @property
    def axes(self) -> tuple[int, ...]:
        end = 0 if self.channels_first else -1
        return tuple(range(end - self.rank, end))

    @property
    def channel_axis(self) -> int:
        return -self.rank - 1 if self.channels_first else -1

    @property
    def batch(self) -> tuple[int, ...]:
        return self.shape[: -self.rank - 1]

    @property
    def spatial(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    def resized(self, spatial: Iterable[int]) -> tuple[int, ...]:
        return with_lengths(self.shape, zip(self.axes, spatial))

    def error(self, problem: str) -> ArgumentValueError:
        order = "first" if self.channels_first else "last"
        return ArgumentValueError(
            f"{problem}; {arg('x')} of shape {self.shape} was read as channels {order}"
        )

    def require_known(self, subject: str, *, serves_items: bool = False) -> None:
        if is_symbolic(
            *(n for n in self.spatial if not (serves_items and isinstance(n, ItemLength)))
        ):
            raise ArgumentTypeError(
                f"{arg('x')} of shape {self.shape} has a symbolic spatial axis, but {subject} "
                "needs to know its length; export once per spatial shape"
            )


def with_lengths(shape: Sequence[int], lengths: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """`shape` with the given (axis, length) entries replaced."""
    result = list(shape)
    for axis, length in lengths:
        result[axis] = length
    return tuple(result)


def read_layout(
    shape: Sequence[int], rank: int, channels_first: bool, source: str, *, channels: bool = True
) -> Layout:
    """Reads `shape` with the `rank` that the argument described by `source` implies."""
    layout = Layout(tuple(shape), rank, flag("channels_first", channels_first))
    if len(shape) < rank + (channels or not layout.channels_first):
        raise layout.error(
            f"{source} is {rank}-D, which needs at least {rank + 1} axes with the channels; "
            "add a channel axis, and give no entries for batch or channel axes"
        )
    check_lengths(f"{arg('x')} of shape {layout.shape}", *layout.spatial)
    return layout


def layout_for(
    shape: Sequence[int], name: str, value: Any, channels_first: bool, *, channels: bool = True
) -> Layout:
    """Reads `shape` with a spatial axis for each entry of the argument `name`."""
    source = f"{arg(name)} {value!r}"
    return read_layout(shape, rank_of(name, value), channels_first, source, channels=channels)
