"""The shapes of patches: each spatial axis becomes one of windows and one of taps."""

from collections.abc import Sequence

from jaxpad._plan.window import Window


def unfolded_shape(
    shape: Sequence[int], windows: Sequence[Window], taps_first: bool
) -> tuple[int, ...]:
    counts, sizes = [w.count for w in windows], [w.size for w in windows]
    middle = sizes + counts if taps_first else counts + sizes
    return (*shape[: windows[0].axis], *middle, *shape[len(shape) + windows[-1].axis + 1 :])


def folded_shape(shape: Sequence[int], windows: Sequence[Window]) -> tuple[int, ...]:
    leading = shape[: windows[0].axis - len(windows)]
    return (*leading, *(w.length for w in windows), *shape[len(shape) + windows[-1].axis + 1 :])
