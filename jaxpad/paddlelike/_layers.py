"""PaddlePaddle's padding layers. Without a batch axis, they pad the last axes."""

from __future__ import annotations

from functools import partial
from typing import Any, ClassVar, cast

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Ints, is_sequence
from jaxpad._plan.errors import named
from jaxpad._plan.types import TorchMode
from jaxpad.paddlelike._function import pad


class _Pad(Module):
    padding: Ints

    _rank: ClassVar[int]

    @partial(named, pad="padding")
    def __call__(self, x: ArrayLike, *, key: Any = None) -> jax.Array:
        x, layer = as_array("x", x), cast(Any, self)
        amounts: Any = (
            self.padding if is_sequence(self.padding) else (self.padding,) * 2 * self._rank
        )
        options = layer.mode, layer.value, layer.data_format
        is_first = str(layer.data_format or "NC").upper().startswith("NC")
        if x.ndim == self._rank + 1 and is_first and len(amounts) == 2 * self._rank:
            return pad(x[None], amounts, *options)[0]
        return pad(x, amounts, *options)


class _AnyPad(_Pad):
    mode: TorchMode | str = "constant"
    value: ArrayLike = 0.0


class _ConstantPad(_Pad):
    value: ArrayLike

    mode = "constant"


class _ZeroPad(_Pad):
    mode, value = "constant", 0


class _ReflectionPad(_Pad):
    mode, value = "reflect", 0


class _ReplicationPad(_Pad):
    mode, value = "replicate", 0


class _CircularPad(_Pad):
    mode, value = "circular", 0


class Pad1D(_AnyPad):
    """`paddle.nn.Pad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class Pad2D(_AnyPad):
    """`paddle.nn.Pad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class Pad3D(_AnyPad):
    """`paddle.nn.Pad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


class ZeroPad1D(_ZeroPad):
    """`paddle.nn.ZeroPad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class ZeroPad2D(_ZeroPad):
    """`paddle.nn.ZeroPad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class ZeroPad3D(_ZeroPad):
    """`paddle.nn.ZeroPad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


class ConstantPad1D(_ConstantPad):
    """`paddle.nn.ConstantPad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class ConstantPad2D(_ConstantPad):
    """`paddle.nn.ConstantPad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class ConstantPad3D(_ConstantPad):
    """`paddle.nn.ConstantPad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


class ReflectionPad1D(_ReflectionPad):
    """`paddle.nn.ReflectionPad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class ReflectionPad2D(_ReflectionPad):
    """`paddle.nn.ReflectionPad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class ReflectionPad3D(_ReflectionPad):
    """`paddle.nn.ReflectionPad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


class ReplicationPad1D(_ReplicationPad):
    """`paddle.nn.ReplicationPad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class ReplicationPad2D(_ReplicationPad):
    """`paddle.nn.ReplicationPad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class ReplicationPad3D(_ReplicationPad):
    """`paddle.nn.ReplicationPad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


class CircularPad1D(_CircularPad):
    """`paddle.nn.CircularPad1D`: an int or (left, right)."""

    data_format: str | None = "NCL"
    _rank = 1


class CircularPad2D(_CircularPad):
    """`paddle.nn.CircularPad2D`: an int or (left, right, top, bottom)."""

    data_format: str | None = "NCHW"
    _rank = 2


class CircularPad3D(_CircularPad):
    """`paddle.nn.CircularPad3D`: an int or (left, right, top, bottom, front, back)."""

    data_format: str | None = "NCDHW"
    _rank = 3


# Paddle has these under both spellings.
ZeroPad1d, ZeroPad2d, ZeroPad3d = ZeroPad1D, ZeroPad2D, ZeroPad3D
ConstantPad1d, ConstantPad2d, ConstantPad3d = ConstantPad1D, ConstantPad2D, ConstantPad3D
ReflectionPad1d = ReflectionPad1D
ReflectionPad2d = ReflectionPad2D
ReflectionPad3d = ReflectionPad3D
ReplicationPad1d = ReplicationPad1D
ReplicationPad2d = ReplicationPad2D
ReplicationPad3d = ReplicationPad3D
CircularPad1d, CircularPad2d, CircularPad3d = CircularPad1D, CircularPad2D, CircularPad3D
