"""`jnp.pad` and `jax.image.resize`, which a jaxpr shows only as the calls that they are made of."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxpad._accelerate.swap import Left, Replacement, require_floats
from jaxpad._native.seam import RANK
from jaxpad._ops.pad import pad
from jaxpad._ops.resize import plan_axes, resize
from jaxpad._plan.border import Border
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.resampling import Resampling, counts_for_size
from jaxpad._program.calls import inner_program, is_call_of, types_of
from jaxpad._program.evaluate import value_of
from jaxpad._program.graph import Node, ancestors
from jaxpad._program.pads import borders_between
from jaxpad._program.twins import grown_dims
from jaxpad._program.walk import Walk, argument, constant

_LARGEST_MATRIX = 2**24  # Of `jax.image.resize`'s weights, to be compared with jaxpad's.
_METHODS = [("nearest", False), *itertools.product(("linear", "cubic", "lanczos"), (False, True))]


def is_a_resize(equation: JaxprEqn) -> bool:
    return is_call_of(equation, "_resize")


def _nodes(equation: JaxprEqn) -> tuple[Node, Node]:
    """Those of the call's first operand, and of its result."""
    program, types = inner_program(equation), types_of((*equation.invars, *equation.outvars))
    assert program is not None
    if is_symbolic(*types[0].shape, *types[-1].shape):
        raise Left("a size is symbolic")
    require_floats(types[0].dtype, types[-1].dtype)
    operands = [
        constant(v.val) if isinstance(v, Literal) else argument(v.aval) for v in equation.invars
    ]
    return operands[0], Walk().call(program, operands, ())[0]


def borders_of(equation: JaxprEqn) -> list[Border]:
    """Those of a call of `jnp.pad`. A constant one holds zeros."""
    source, result = _nodes(equation)
    if result.name == "pad" and result.inputs[0] is source:
        fill, config = result.inputs[1], result.params["padding_config"]
        if not fill.is_known or value_of(fill).any() or any(interior for *_, interior in config):
            raise Left("XLA fuses a constant pad into its neighbours")
        return [
            Border(axis, source.shape[axis], before, after, "constant")
            for axis, (before, after, _) in enumerate(config, -len(config))
        ]
    if not (borders := borders_between(source, result)):
        raise Left("it does more than copy its input")
    return borders


def copying_pad(borders: Sequence[Border]) -> Replacement:
    if any(border.mode == "constant" for border in borders):
        raise Left("XLA fuses a constant pad into its neighbours")
    by_axis = {border.axis: border for border in borders if border.before or border.after}
    if len(by_axis) < sum(bool(border.before or border.after) for border in borders) or not by_axis:
        raise Left("it pads one axis in two ways, or none at all")
    channels_first = -1 in by_axis
    axes = range(min(by_axis), 0 if channels_first else -1)
    padding = [(by_axis[a].before, by_axis[a].after) if a in by_axis else (0, 0) for a in axes]
    modes = [by_axis[axis].mode if axis in by_axis else "edge" for axis in axes]
    return lambda x, *_: pad(x, padding, mode=modes, channels_first=channels_first)


def resizing(equation: JaxprEqn) -> Replacement:
    """The method is not in the jaxpr, so it is told by the weights or the indices."""
    source, result = _nodes(equation)
    changed = grown_dims(source, result)
    if not changed or len(equation.invars) > 1 or source.dtype != result.dtype:
        raise Left("it changes no size, or changes the type")
    channels_first = changed[-1] == len(source.shape) - 1
    size = result.shape[changed[0] : None if channels_first else -1]
    layout = Layout(source.shape, len(size), channels_first)
    if layout.rank > RANK or layout.rank == len(source.shape):
        raise Left(f"the kernels serve 1 to {RANK} spatial axes, beside the channels")
    if any(source.shape[dim] * result.shape[dim] > _LARGEST_MATRIX for dim in changed):
        raise Left("an axis is too long for its weights to be checked")
    tables = list(_tables(result))
    for method, antialias in _METHODS:
        options: dict[str, Any] = {
            "method": method,
            "coordinates": "half_pixel",
            "rounding": "round_prefer_ceil",
            "antialias": antialias,
            "cubic_coefficient": -0.5,
            "exclude_outside": True,
        }
        plans = plan_axes(layout, *counts_for_size(layout, size), **options)
        moving = [plan for plan in plans if plan.length != plan.count]
        has_tables = (any(_is_table_of(table, plan) for table in tables) for plan in moving)
        if len(moving) == len(tables) and all(has_tables):
            return partial(resize, size=size, **options, channels_first=channels_first)
    raise Left("jaxpad has no method with these weights")


def _tables(result: Node) -> Iterator[np.ndarray]:
    """The indices, or the weights with a row for each input."""
    for node in ancestors([result]):
        if node.name not in ("dot_general", "gather") or node.is_known:
            continue
        for side, operand in enumerate(node.inputs):
            if operand.is_known and node.name == "gather":
                yield value_of(operand)
            elif operand.is_known:
                (summed,) = node.params["dimension_numbers"][0][side]
                yield np.moveaxis(value_of(operand), summed, 0)


def _is_table_of(table: np.ndarray, plan: Resampling) -> bool:
    positions, weights = plan.taps(np.arange(plan.count))
    if (plan.method == "nearest") != (table.dtype.kind == "i"):
        return False
    if plan.method == "nearest":
        return np.array_equal(table.ravel(), positions.ravel())
    matrix = np.zeros((plan.length, plan.count))
    np.add.at(matrix, (positions, np.arange(plan.count)[:, None]), weights)
    # JAX finds its positions in float32, so they drift along the axis.
    tolerance = max(4 * np.finfo("float32").eps * plan.length, float(jnp.finfo(table.dtype).eps))
    return table.shape == matrix.shape and np.abs(table.astype(float) - matrix).max() <= tolerance
