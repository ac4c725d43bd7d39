"""Gives a model whose channels are first, as PyTorch's are, its channels last between its layers.

The kernels work along the channels, and would otherwise turn each grid on its way in and out.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxpad._accelerate import translation
from jaxpad._accelerate.chains import is_a_check, is_own_convolution
from jaxpad._accelerate.spelling import plainer
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read import calls
from jaxpad._program.read.nearest import is_a_resize
from jaxpad._program.read.pads import is_a_pad

# XLA turns a grid so many times more slowly than a kernel does.
_COST_OF_TURNING = 6
_ON_EACH_ELEMENT = translation.NAMES - {"jaxpad_affine"} | {"clamp", "erf", "log", "not", "or"}
_ON_EACH_ELEMENT |= {"pow", "rsqrt", "sign", "sin", "sqrt", "stop_gradient"}
# The parameters that have an entry for each dimension.
_WINDOWS = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
_FOR_EACH_DIM = {
    "reduce_window_max": _WINDOWS,
    "reduce_window_min": _WINDOWS,
    "reduce_window_sum": _WINDOWS,
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
}


class _Turned(NamedTuple):
    """A value whose channels have been moved to the end."""

    array: jax.Array


def with_channels_last(jaxpr: Jaxpr) -> ClosedJaxpr | None:
    """It takes the constants and then the arguments. None if too many grids would be turned."""
    types = calls.types_of([*jaxpr.constvars, *jaxpr.invars])
    layers = [(e, dim) for e in jaxpr.eqns if (dim := _leading_channels(e)) is not None]
    grids = calls.types_of([v for e, _ in layers for v in (e.invars[0], *e.outvars)])
    if len(layers) < 2 or any(is_symbolic(*t.shape) or not t.sharding.mesh.empty for t in grids):
        return None
    if jaxpr.effects:  # A reference cannot be traced from its type alone.
        return None
    turner = _Turner(statistics.mode(dim for _, dim in layers), {t.ndim for t in grids})
    program = jax.make_jaxpr(lambda *arrays: list(map(turner.plain, turner.run(jaxpr, arrays))))(
        *types
    )
    return program if _COST_OF_TURNING * turner.moved < sum(t.size for t in grids) else None


def _leading_channels(equation: JaxprEqn) -> int | None:
    """The dimension of a convolution's channels, if they come before its positions."""
    name, params = equation.primitive.name, equation.params
    if name == "conv_general_dilated":
        lhs, _, out = params["dimension_numbers"]
        return 1 if tuple(lhs) == tuple(out) == tuple(range(len(lhs))) else None
    if name in translation.CONVOLUTIONS:
        plan, (grid,) = params["plan"], calls.types_of(equation.outvars)
        return grid.ndim - len(plan.windows) - 1 if plan.channels_first else None
    if is_own_convolution(equation):
        dims = map(_leading_channels, calls.jaxpr_of(params["jaxpr"]).eqns)
        return next((dim for dim in dims if dim is not None), None)
    return None


def _before_the_channels(plan: Any) -> Any:
    """A plan, or a part of one, whose axis is followed by one more."""
    if not is_dataclass(plan) or isinstance(plan, type):
        return plan
    parts = {field.name: _before_the_channels(getattr(plan, field.name)) for field in fields(plan)}
    return replace(plan, **parts | ({"axis": parts["axis"] - 1} if "axis" in parts else {}))


class _Turner:
    """It moves the dimension `channels`, of grids with any of the `ndims`.

    Attributes:
        moved: The number of elements that are turned in memory.
    """

    def __init__(self, channels: int, ndims: set[int]) -> None:
        self.channels, self.ndims, self.moved = channels, ndims, 0
        # The array is kept in each, so that its id stays its own.
        self._twins: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._before_broadcasts: dict[int, tuple[Any, Any, list[int]]] = {}

    def _order(self, ndim: int) -> tuple[int, ...]:
        """The dimension that comes to lie in each place."""
        return tuple(sorted(range(ndim), key=lambda dim: dim == self.channels))

    def _places(self, dims: Sequence[int], ndim: int) -> tuple[int, ...]:
        return tuple(self._order(ndim).index(dim) for dim in dims)

    def plain(self, value: Any) -> Any:
        if not isinstance(value, _Turned):
            return value
        return self._twin(value.array, self._places(range(value.array.ndim), value.array.ndim))

    def last(self, value: Any) -> Any:
        if isinstance(value, _Turned):
            return value.array
        return self._twin(value, self._order(np.ndim(value))) if np.ndim(value) else value

    def _twin(self, array: Any, order: Sequence[int]) -> jax.Array:
        if (key := (id(array), *order)) not in self._twins:
            shape = [array.shape[dim] for dim in order]
            long = [dim for dim in order if array.shape[dim] > 1]
            if long == sorted(long):
                twin = lax.reshape(array, shape)
            elif id(array) in self._before_broadcasts:
                _, source, dims = self._before_broadcasts[id(array)]
                narrow = with_lengths([1] * len(shape), zip(dims, np.shape(source)))
                turned = self._twin(lax.broadcast_in_dim(source, narrow, dims), order)
                twin = jnp.broadcast_to(turned, shape)
            else:
                twin = lax.transpose(array, order)
                self.moved += math.prod(array.shape)
            self._twins[key] = array, twin
        return self._twins[key][1]

    def call(self, program: ClosedJaxpr, arrays: Sequence[Any]) -> list[Any]:
        return self.run(calls.jaxpr_of(program), [*getattr(program, "consts", ()), *arrays])

    def run(self, jaxpr: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
        values: dict[Var, Any] = dict(zip([*jaxpr.constvars, *jaxpr.invars], arrays))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in plainer(jaxpr):
            source = equation.source_info
            name_stack = source_info_util.current_name_stack() + source.name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                operands = list(map(read, equation.invars))
                results = self._turned(equation, operands)
                if results is None:
                    results = calls.bind(equation, list(map(self.plain, operands)))
            values.update(zip(equation.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _turned(self, equation: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        """None for an equation that needs its operands as they were."""
        name, params = equation.primitive.name, equation.params

        def on_last(**changes: Any) -> jax.Array:
            return calls.bind(equation, list(map(self.last, operands)), params | changes)[0]

        if name == "conv_general_dilated":
            return self._convolution(equation, operands)
        if name == "transpose":
            return self._transpose(operands[0], tuple(params["permutation"]))
        if name == "broadcast_in_dim":
            return self._broadcast(equation, self.plain(operands[0]))
        if _leading_channels(equation) == self.channels:
            return self._own_convolution(equation, operands)
        ndim = next((a.array.ndim for a in operands if isinstance(a, _Turned)), 0)
        if not ndim:
            return None
        if name in _ON_EACH_ELEMENT or is_a_check(equation):
            return [_Turned(on_last())]
        if name in _FOR_EACH_DIM:
            given = (key for key in _FOR_EACH_DIM[name] if params[key] is not None)
            order = self._order(ndim)
            return [_Turned(on_last(**{k: tuple(params[k][d] for d in order) for k in given}))]
        if name == "concatenate":
            return [_Turned(on_last(dimension=self._order(ndim).index(params["dimension"])))]
        spatial = set(range(self.channels + 1, ndim))
        if name in ("reduce_sum", "reduce_max") and spatial <= set(params["axes"]):
            return [on_last(axes=tuple(sorted(self._places(params["axes"], ndim))))]
        if name in ("jaxpad_item_max", "jaxpad_item_stencil"):
            return self._on_items(equation, *operands)
        if name == "jit" and _is_small_and_plain(equation):
            return self.call(params["jaxpr"], operands)
        if name == "custom_jvp_call" and _is_an_activation(equation):
            return [_Turned(_activation(equation, self.channels)(*map(self.last, operands)))]
        return None

    def _convolution(self, equation: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        specs = equation.params["dimension_numbers"]
        is_forward = _leading_channels(equation) == self.channels
        x, kernel = operands
        turns = [is_forward or isinstance(x, _Turned), isinstance(kernel, _Turned), is_forward]
        if equation.params.get("out_sharding") is not None:
            return None
        numbers = (
            self._places(s, len(s)) if is_turned else s for s, is_turned in zip(specs, turns)
        )
        params = equation.params | {"dimension_numbers": lax.ConvDimensionNumbers(*numbers)}
        arrays = [self.last(a) if is_turned else a for a, is_turned in zip(operands, turns)]
        (y,) = calls.bind(equation, arrays, params)
        return [_Turned(y) if is_forward else y]

    def _own_convolution(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if equation.primitive.name == "jit":
            return self.call(equation.params["jaxpr"], operands)
        arrays = [self.last(operands[0]), *map(self.plain, operands[1:])]
        params = {"plan": equation.params["plan"].channels_last}
        return list(map(_Turned, calls.bind(equation, arrays, params)))

    def _on_items(self, equation: JaxprEqn, x: Any, sizes: Any) -> list[Any] | None:
        plans = equation.params["plans"]
        if not isinstance(x, _Turned) or min(p.axis for p in plans) + x.array.ndim <= self.channels:
            return None
        params = equation.params | {"plans": tuple(map(_before_the_channels, plans))}
        return list(map(_Turned, calls.bind(equation, [x.array, self.plain(sizes)], params)))

    def _broadcast(self, equation: JaxprEqn, x: Any) -> list[Any]:
        """It can be turned while it is small, as a mask is."""
        (y,), dims = calls.bind(equation, [x]), equation.params["broadcast_dimensions"]
        _, source, inner = self._before_broadcasts.get(id(x), (x, x, range(len(dims))))
        self._before_broadcasts[id(y)] = y, source, [dims[dim] for dim in inner]
        return [y]

    def _transpose(self, x: Any, order: tuple[int, ...]) -> list[Any] | None:
        """A model may move its channels to the end itself, and back."""
        if len(order) not in self.ndims:
            return None
        if isinstance(x, _Turned):
            return [x.array] if order == self._order(len(order)) else None
        return [_Turned(x)] if order == self._places(range(len(order)), len(order)) else None


def _is_small_and_plain(equation: JaxprEqn) -> bool:
    """JAX's own functions are jitted, and so are its activations. Two of them are swapped whole."""
    is_swapped = is_a_resize(equation) or (is_a_pad(equation) and _copies(equation))
    return calls.is_from_jax(equation.params["jaxpr"]) and not is_swapped


def _copies(pad: JaxprEqn) -> bool:
    return all(e.primitive.name != "pad" for e in calls.jaxpr_of(pad.params["jaxpr"]).eqns)


def _is_an_activation(equation: JaxprEqn) -> bool:
    types = calls.types_of([*equation.invars, *equation.outvars])
    is_unary = len(equation.invars) == len(equation.outvars) == 1 and types[0] == types[1]
    varies = calls.varying_places(equation) == [0]
    return is_unary and varies and not calls.has_a_rule_for_values(equation)


def _activation(equation: JaxprEqn, channels: int) -> Callable[[jax.Array], jax.Array]:
    """For channels last. It keeps the equation's own derivative."""
    (grid,) = calls.types_of(equation.invars)

    def turned(program: ClosedJaxpr, *arrays: jax.Array) -> list[jax.Array]:
        turner = _Turner(channels, {grid.ndim})
        return list(map(turner.last, turner.call(program, list(map(_Turned, arrays)))))

    def tangent(x: jax.Array, change: jax.Array) -> jax.Array:
        return jax.jvp(lambda x: calls.bind(equation, [x])[0], [x], [change])[1]

    function = jax.custom_jvp(lambda x: turned(equation.params["call_jaxpr"], x)[0])
    function.defjvps(lambda change, _, x: turned(jax.make_jaxpr(tangent)(grid, grid), x, change)[0])
    return function
