"""lax's one convolution is any of jaxpad's three, in any order of dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxpad._accelerate.swap import Left, require_floats
from jaxpad._arrays.precision import read_precision
from jaxpad._native.seam import RANK
from jaxpad._ops.convolution import Call
from jaxpad._ops.sharding import is_split
from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.window import Window
from jaxpad._primitives.convolution import conv_kernel_gradient
from jaxpad._program.read.calls import types_of


@dataclass(frozen=True)
class Axis:
    """One spatial axis, in lax's words."""

    inputs: int
    taps: int
    outputs: int
    stride: int
    before: int
    input_dilation: int
    kernel_dilation: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.kernel_dilation + 1


class LaxConvolution:
    """Called with the equation's operands, and with a bias if one was found after it."""

    def __init__(self, equation: JaxprEqn) -> None:
        self.params, (lhs, rhs) = equation.params, types_of(equation.invars)
        (self.result,) = types_of(equation.outvars)
        self.lhs_spec, self.rhs_spec, self.out_spec = self.params["dimension_numbers"]
        require_floats(lhs.dtype, rhs.dtype, self.result.dtype)
        if not 1 <= lhs.ndim - 2 <= RANK:
            raise Left(f"the kernels serve 1 to {RANK} spatial axes, and this has {lhs.ndim - 2}")
        shapes = [
            [array.shape[dim] for dim in spec[2:]]
            for array, spec in zip((lhs, rhs, self.result), self.params["dimension_numbers"])
        ]
        if is_symbolic(*lhs.shape, *rhs.shape) or 0 in (*lhs.shape, *rhs.shape, *self.result.shape):
            raise Left("a size is symbolic or zero")
        if self.params.get("out_sharding") is not None:
            raise Left("it is given a sharding for its result")
        self.axes = list(
            map(
                Axis,
                *shapes,
                self.params["window_strides"],
                (before for before, _ in self.params["padding"]),
                self.params["lhs_dilation"],
                self.params["rhs_dilation"],
            )
        )
        self.modes = ["constant"] * len(self.axes)
        self.upsamples = any(axis.input_dilation > 1 for axis in self.axes)

        # In a kernel's gradient, the "kernel" is a grid, and the result is the small window.
        is_a_grid = (
            math.prod(shapes[1]) > math.prod(shapes[2]) and self.lhs_spec[1] < self.lhs_spec[0]
        )
        self.is_gradient = is_a_grid or self.params["batch_group_count"] > 1
        if self.is_gradient:
            self._check_gradient(equation)
        elif self.upsamples and any(axis.stride > 1 for axis in self.axes):
            raise Left("it has both a stride and a dilation of its input")

    @property
    def name(self) -> str:
        if self.is_gradient:
            return "a kernel's gradient"
        return "conv_transpose" if self.upsamples else "conv"

    def with_borders(self, borders: Sequence[Border]) -> bool:
        """Takes in the pad before it, if it can. It is then called with the input of that pad."""
        dims = [dim - len(self.lhs_spec) for dim in self.lhs_spec[2:]]
        pads = [border for border in borders if border.before or border.after]
        is_valid = not any(map(any, self.params["padding"]))
        padded = [pad.axis for pad in pads]
        is_spatial = set(padded) <= set(dims) and len(set(padded)) == len(padded)
        if self.is_gradient or self.upsamples or not (is_valid and is_spatial):
            return False
        for pad in pads:
            i = dims.index(pad.axis)
            self.axes[i] = replace(self.axes[i], inputs=pad.length, before=pad.before)
            self.modes[i] = pad.mode
        return True

    def takes_as_bias(self, other: jax.core.ShapedArray) -> bool:
        channels = self.result.shape[self.out_spec[1]]
        fits = (
            other.ndim == self.result.ndim
            and other.size == other.shape[self.out_spec[1]] == channels
        )
        return fits and other.dtype == self.result.dtype and not self.is_gradient

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        bias: jax.Array | None = None,
        lengths: tuple[Sequence[Any], Sequence[Any]] | None = None,
    ) -> jax.Array:
        """`lengths` are those of an item, in the input and in the result."""
        lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
        if self.is_gradient:
            return self._gradient(lhs, rhs)
        first = _is_channels_first(self.lhs_spec)
        x = _as_grid(lhs, self.lhs_spec, first)
        kernel = rhs.transpose(*self.rhs_spec[2:], self.rhs_spec[1], self.rhs_spec[0])
        layout = Layout(x.shape, len(self.axes), first)
        windows = tuple(map(self._window, layout.axes, self.axes, self.modes))
        groups, precision = self.params["feature_group_count"], self._precision()
        plan = Convolution(windows, groups, not self.upsamples, precision, is_split(x, layout))
        bias = None if bias is None else jnp.ravel(bias)
        call = Call(x, kernel, bias, plan, (), self.upsamples, self.result.dtype)
        if self.rhs_spec[0] < self.rhs_spec[1]:
            call = call.with_outputs_first()
        if lengths is None:
            y = call.run()
        else:
            y = call.run_within(*(lengths if self.upsamples else lengths[::-1]))
        return y.transpose(np.argsort(_order(self.out_spec, first)))

    def _precision(self) -> Any:
        """lax has resolved the default already."""
        return read_precision(self.params["precision"] or "default")

    def _window(self, place: int, axis: Axis, mode: str) -> Window:
        if self.upsamples:
            before = axis.extent - 1 - axis.before
            window = Window(
                place, axis.outputs, axis.taps, axis.input_dilation, axis.kernel_dilation, before
            )
            return window.with_count(axis.inputs)
        window = Window(
            place, axis.inputs, axis.taps, axis.stride, axis.kernel_dilation, axis.before, mode=mode
        )
        return window.with_count(axis.outputs)

    def _check_gradient(self, equation: JaxprEqn) -> None:
        lhs, rhs = types_of(equation.invars)
        if self.params["feature_group_count"] > 1 or lhs.dtype != self.result.dtype:
            raise Left("it is a kernel's gradient with groups of features, or of a wider type")
        if self.upsamples and any(axis.kernel_dilation > 1 for axis in self.axes):
            raise Left("it has a dilation of both its input and its kernel")
        if lhs.sharding.mesh.explicit_axes or rhs.sharding.mesh.explicit_axes:
            raise Left(
                "it is a kernel's gradient on an explicit mesh; accelerate the model instead"
            )

    def _gradient(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """lax sums over the features, so those are the grids' batch."""
        specs = [(spec[1], spec[0], *spec[2:]) for spec in (self.lhs_spec, self.rhs_spec)]
        first = _is_channels_first(specs[0])
        x, cotangent = (_as_grid(array, spec, first) for array, spec in zip((lhs, rhs), specs))
        windows = []
        for place, axis in zip(Layout(x.shape, len(self.axes), first).axes, self.axes):
            if self.upsamples:  # That of a transposed convolution, whose input is the coarse grid.
                before = (axis.outputs - 1) * axis.stride - axis.before
                window = Window(
                    place, axis.taps, axis.outputs, axis.input_dilation, axis.stride, before
                )
                windows.append(window.with_count(axis.inputs))
            else:
                window = Window(
                    place, axis.inputs, axis.outputs, axis.kernel_dilation, axis.stride, axis.before
                )
                windows.append(window.with_count(axis.taps))
        groups = self.params["batch_group_count"]
        plan = Convolution(tuple(windows), groups, not self.upsamples, self._precision(), False)
        grids = (x, cotangent) if self.upsamples else (cotangent, x)
        order = (*self.out_spec[2:], *self.out_spec[:2])
        return conv_kernel_gradient(*grids, plan).transpose(np.argsort(order))


def _is_channels_first(spec: Sequence[int]) -> bool:
    return tuple(spec) == tuple(range(len(spec)))


def _order(spec: Sequence[int], channels_first: bool) -> tuple[int, ...]:
    """`spec` has the batch, the channels and then the spatial axes."""
    return tuple(spec) if channels_first else (spec[0], *spec[2:], spec[1])


def _as_grid(array: jax.Array, spec: Sequence[int], channels_first: bool) -> jax.Array:
    return array.transpose(_order(spec, channels_first))
