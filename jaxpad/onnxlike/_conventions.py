"""How ONNX spells inputs and attributes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import choice, integer, integers, is_sequence, on_host
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.layout import Layout

P = ParamSpec("P")
R = TypeVar("R")
Text = str | bytes

_SPELLINGS = {
    "x": "X",
    "kernel": "W",
    "bias": "B",
    "window_shape": "kernel_shape",
    "padding": "pads",
    "window_dilation": "dilations",
    "kernel_dilation": "dilations",
    "feature_group_count": "group",
    "block": "blocksize",
    "indices": "I",
    "size": "sizes",
    "scale": "scales",
    "method": "mode",
    "coordinates": "coordinate_transformation_mode",
    "rounding": "nearest_mode",
    "cubic_coefficient": "cubic_coeff_a",
}


def operator(**spellings: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Makes errors name the inputs and attributes as ONNX does."""
    return lambda function: named(function, **(_SPELLINGS | spellings))


def text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def option(name: str, value: Text, options: Collection[str]) -> str:
    return choice(name, text(value), options)


def is_given(value: Any) -> bool:
    """A node leaves an input out with an empty name, or with an empty tensor."""
    if isinstance(value, Text) or is_sequence(value):
        return len(value) > 0
    return value is not None


def read_grid(value: ArrayLike) -> tuple[jax.Array, Layout]:
    x = as_array("x", value)
    if x.ndim < 3:
        raise ArgumentValueError(
            f"{arg('x')} of shape {x.shape} needs a batch axis, a channel axis and spatial ones"
        )
    return x, Layout(x.shape, x.ndim - 2, channels_first=True)


def read_pads(pads: Any, rank: int, minimum: int = 0) -> list[tuple[int, int]]:
    """ONNX lists all the starts, and then all the ends."""
    if not is_given(pads):
        return [(0, 0)] * rank
    if not is_sequence(pads) or len(pads) != 2 * rank:
        raise ArgumentValueError(
            f"pads {pads!r} needs {2 * rank} entries: the start of each axis, then the end of each"
        )
    amounts = integers("pads", pads, 2 * rank, minimum)
    return list(zip(amounts[:rank], amounts[rank:]))


def read_auto_pad(auto_pad: Text, pads: Any) -> str:
    name = option("auto_pad", auto_pad or "NOTSET", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))
    if name != "NOTSET" and is_given(pads) and np.any(pads):
        raise ArgumentValueError(f"pads {pads!r} has no use with auto_pad {name}; give only one")
    return name


def read_axes(axes: Any, ndim: int) -> list[int]:
    if not is_given(axes):
        return list(range(ndim))
    numbers = [integer("axes", axis) for axis in (on_host(axes) if is_sequence(axes) else [axes])]
    positions = [axis % ndim for axis in numbers if -ndim <= axis < ndim]
    if len(set(positions)) < len(numbers):
        raise ArgumentValueError(f"axes {numbers} must be distinct, and from {-ndim} to {ndim - 1}")
    return positions


def per_axis_or(default: int, name: str, value: Any, rank: int) -> tuple[int, ...]:
    return integers(name, value if is_given(value) else default, rank, minimum=default)


def changed_span(is_changed: list[bool]) -> range:
    """The axes from the first that changes to the last; the last axis, if none does."""
    changed = np.flatnonzero(is_changed).tolist() or [len(is_changed) - 1]
    return range(changed[0], changed[-1] + 1)
