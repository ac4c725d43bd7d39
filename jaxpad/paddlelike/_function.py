"""PaddlePaddle's `pad`."""

from __future__ import annotations

from functools import partial

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import Shape, choice, flag, flat_pairs
from jaxpad._plan.border import TORCH_MODES
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.types import TorchMode

# By the number of axes: channels first, then channels last.
_FORMATS = {3: ("NCL", "NLC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


@partial(named, padding="pad")
def pad(
    x: ArrayLike,
    pad: Shape,
    mode: TorchMode | str = "constant",
    value: ArrayLike = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
    name: str | None = None,
) -> jax.Array:
    """`paddle.nn.functional.pad`. The length of `pad` decides how it is read.

    >>> jaxpad.paddlelike.pad(jnp.ones((2, 3, 8, 8)), [1, 1, 0, 0], "reflect").shape
    (2, 3, 8, 10)

    Args:
        x: An array.
        pad: A flat list of (before, after) amounts. With a pair per spatial axis of a 3-, 4- or
            5-D `x`, the last spatial axis comes first. With a pair per axis, `pad_from_left_axis`
            decides. With any other number, the last axis of `x` comes first.
        mode: "constant", or with a pair per spatial axis "reflect", "replicate" or "circular".
        value: What constant mode fills with.
        data_format: NCL, NLC, NCHW, NHWC, NCDHW or NDHWC. None is channels first.
        pad_from_left_axis: Whether a pair per axis starts with the first axis.
        name: Not used.
    """
    x, amounts = as_array("x", x), flat_pairs("pad", pad)[::-1]
    mode = choice("mode", mode, TORCH_MODES)
    if x.ndim in _FORMATS and len(amounts) == x.ndim - 2:
        return _pad_spatial(x, amounts, mode, value, data_format)
    if len(amounts) > x.ndim:
        raise ArgumentValueError(
            f"{arg('pad')} {pad!r} has more pairs than x of shape {x.shape} has axes"
        )
    if mode != "constant":
        raise ArgumentValueError(
            f"mode {mode!r} needs a 3-, 4- or 5-D x and a pair for each spatial axis; got "
            f"{arg('pad')} {pad!r} and x of shape {x.shape}"
        )
    if len(amounts) == x.ndim and flag("pad_from_left_axis", pad_from_left_axis):
        amounts = amounts[::-1]
    return jaxpad.pad(x, amounts, value=value, channels_first=True) if amounts else x


def _pad_spatial(
    x: jax.Array,
    amounts: tuple[tuple[int, int], ...],
    mode: str,
    value: ArrayLike,
    data_format: str | None,
) -> jax.Array:
    formats = _FORMATS[x.ndim]
    name = f"data_format for x of shape {x.shape}"
    first = data_format is None or choice(name, data_format, formats) == formats[0]
    if mode == "circular" and min(map(min, amounts)) < 0:  # Paddle wraps before it crops.
        growth = [(max(before, 0), max(after, 0)) for before, after in amounts]
        x = jaxpad.pad(x, growth, mode=mode, channels_first=first)
        amounts = tuple((min(before, 0), min(after, 0)) for before, after in amounts)
        mode = "constant"
    return jaxpad.pad(x, amounts, mode=mode, value=value, channels_first=first)
