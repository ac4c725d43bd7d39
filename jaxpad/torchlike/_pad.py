"""PyTorch's padding."""

from __future__ import annotations

from typing import Any, ClassVar

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import Ints, Shape, choice, flag, flat_pairs, is_sequence
from jaxpad._plan.border import TORCH_MODES
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.types import TorchMode
from jaxpad.torchlike._conventions import Layer, in_torch_words


@in_torch_words
def pad(
    input: ArrayLike,
    pad: Shape,
    mode: TorchMode | str = "constant",
    value: ArrayLike | None = None,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.pad`: `pad` is (left, right, top, bottom, ...), last axis first.

    With `channels_first=False` the last axis is left alone, and `pad` starts at the one before.

    >>> jaxpad.torchlike.functional.pad(jnp.array([[1, 2, 3]]), (2, 1), "reflect")
    Array([[3, 2, 1, 2, 3, 2]], dtype=int32)
    """
    return _pad(as_array("input", input), "pad", pad, mode, value, channels_first)


def _pad(
    x: jax.Array, name: str, flat: Any, mode: str, value: Any, channels_first: bool
) -> jax.Array:
    amounts, mode = flat_pairs(name, flat)[::-1], choice("mode", mode, TORCH_MODES)
    axes = x.ndim if flag("channels_first", channels_first) else x.ndim - 1
    if len(amounts) > axes:
        raise ArgumentValueError(
            f"{name} {flat!r} has {len(amounts)} pairs, but input of shape {x.shape} has only "
            f"{axes} axes to pad with channels_first={channels_first}"
        )
    if mode != "constant" and value is not None and (isinstance(value, jax.core.Tracer) or value):
        raise ArgumentValueError(f"value {value} has no use in mode {mode!r}; leave it out")
    if not amounts:
        return x
    value = 0 if value is None else value
    return jaxpad.pad(x, amounts, mode=mode, value=value, channels_first=channels_first)


class _Pad(Layer):
    padding: Ints

    _mode: ClassVar[str] = "constant"

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        x = as_array("input", input)
        flat: Any = self.padding if is_sequence(self.padding) else (self.padding,) * 2 * self._rank
        # Like PyTorch, take a list for another rank if the mode is constant or the input fits it.
        fitting = (2 * self._rank, 2 * (x.ndim - 2), 2 * (x.ndim - 1))
        if self._mode != "constant" and len(flat) not in fitting:
            raise ArgumentValueError(
                f"padding {flat!r} must be an int or {2 * self._rank} ints: (left, right, ...)"
            )
        return _pad(
            x, "padding", flat, self._mode, getattr(self, "value", None), self.channels_first
        )


class _ConstantPad(_Pad):
    value: ArrayLike


class ZeroPad1d(_Pad):
    """`torch.nn.ZeroPad1d`: an int or (left, right)."""

    _rank = 1


class ZeroPad2d(_Pad):
    """`torch.nn.ZeroPad2d`: an int or (left, right, top, bottom)."""

    _rank = 2


class ZeroPad3d(_Pad):
    """`torch.nn.ZeroPad3d`: an int or (left, right, top, bottom, front, back)."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """`torch.nn.ConstantPad1d`: an int or (left, right)."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """`torch.nn.ConstantPad2d`: an int or (left, right, top, bottom)."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """`torch.nn.ConstantPad3d`: an int or (left, right, top, bottom, front, back)."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """`torch.nn.ReflectionPad1d`: an int or (left, right)."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """`torch.nn.ReflectionPad2d`: an int or (left, right, top, bottom)."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """`torch.nn.ReflectionPad3d`: an int or (left, right, top, bottom, front, back)."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """`torch.nn.ReplicationPad1d`: an int or (left, right)."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """`torch.nn.ReplicationPad2d`: an int or (left, right, top, bottom)."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """`torch.nn.ReplicationPad3d`: an int or (left, right, top, bottom, front, back)."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """`torch.nn.CircularPad1d`: an int or (left, right)."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """`torch.nn.CircularPad2d`: an int or (left, right, top, bottom)."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """`torch.nn.CircularPad3d`: an int or (left, right, top, bottom, front, back)."""

    _rank, _mode = 3, "circular"
