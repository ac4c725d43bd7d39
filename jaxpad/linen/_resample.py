"""Modules that resize, shuffle, unfold and filter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Ints, Padding, Shape
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import named
from jaxpad._plan.resampling import Coordinates, Method, Rounding
from jaxpad._plan.types import Order


class _Function(Module):
    """Its fields are the function's arguments."""

    _: KW_ONLY
    channels_first: bool = False

    _function: ClassVar[Callable[..., jax.Array]]

    @named
    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        return type(self)._function(x, **self._arguments())


class Resize(_Function):
    """`jaxpad.resize` as a module.

    >>> jaxpad.linen.Resize(scale=(2, 2), method="nearest")(jnp.ones((8, 8, 3))).shape
    (16, 16, 3)
    """

    size: OutputSize | None = None
    scale: Sequence[float] | None = None
    method: Method | str = "linear"
    coordinates: Coordinates | str = "half_pixel"
    rounding: Rounding | str = "round_prefer_ceil"
    antialias: bool = False
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    mode: Modes = "edge"

    _function = staticmethod(jaxpad.resize)


class _Shuffle(_Function):
    block: Shape
    order: Order | str = "dcr"


class DepthToSpace(_Shuffle):
    """`jaxpad.depth_to_space` as a module."""

    _function = staticmethod(jaxpad.depth_to_space)


class SpaceToDepth(_Shuffle):
    """`jaxpad.space_to_depth` as a module."""

    _function = staticmethod(jaxpad.space_to_depth)


class Unfold(_Function):
    """`jaxpad.unfold` as a module."""

    window_shape: Shape
    strides: Ints | None = None
    padding: Padding = "VALID"
    window_dilation: Ints = 1

    _function = staticmethod(jaxpad.unfold)


class Fold(_Function):
    """`jaxpad.fold` as a module."""

    output_size: Shape
    strides: Ints | None = None
    padding: Padding = "VALID"
    window_dilation: Ints = 1

    _function = staticmethod(jaxpad.fold)


class UpFirDn(_Function):
    """`jaxpad.upfirdn` as a module."""

    taps: Sequence[Any]
    up: Ints = 1
    down: Ints = 1
    padding: Ints | Sequence[Ints] = 0

    _function = staticmethod(jaxpad.upfirdn)


class BlurPool(_Function):
    """`jaxpad.blur_pool` as a module."""

    window_shape: Shape
    strides: Ints | None = 2
    mode: Modes = "reflect"

    _function = staticmethod(jaxpad.blur_pool)


class PadTo(_Function):
    """`jaxpad.pad_to` as a module."""

    size: OutputSize | None = None
    multiple: Shape | None = None
    center: bool = False
    mode: Modes = "constant"
    value: ArrayLike = 0

    _function = staticmethod(jaxpad.pad_to)
