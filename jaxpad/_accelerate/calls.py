"""`jnp.pad` and `jax.image.resize`, which a jaxpr shows only as the calls that they are made of."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxpad._accelerate.swap import Left, Replacement, require_floats
from jaxpad._native.seam import RANK
from jaxpad._ops.pad import pad
from jaxpad._ops.resize import plan_axes, resize
from jaxpad._plan.border import Border
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.resampling import counts_for_size
from jaxpad._program.read import nearest
from jaxpad._program.read.calls import inner_program, types_of
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Node, ancestors
from jaxpad._program.read.pads import borders_between
from jaxpad._program.read.structure import Structure
from jaxpad._program.read.walk import Walk, argument, constant

# jaxpad's name for each of JAX's methods.
_METHODS = {"nearest": "nearest", "linear": "linear", "cubic": "cubic", "lanczos3": "lanczos"}


def _nodes(equation: JaxprEqn) -> tuple[Node, Node]:
    """Those of the call's first operand, and of its result."""
    program, types = inner_program(equation), types_of((*equation.invars, *equation.outvars))
    assert program is not None
    if is_symbolic(*types[0].shape, *types[-1].shape):
        raise Left("a size is symbolic")
    require_floats(types[0].dtype, types[-1].dtype)
    each = zip(equation.invars, types)
    operands = [constant(v.val) if isinstance(v, Literal) else argument(t) for v, t in each]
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
    source, result = _nodes(equation)
    if 0 in result.shape:  # Under `vmap`, it then has no batch axis.
        raise Left("its result is empty")
    changed = [dim for dim, length in enumerate(source.shape) if length != result.shape[dim]]
    if not changed or len(equation.invars) > 1 or source.dtype != result.dtype:
        raise Left("it changes no size, or changes the type")
    channels_first = changed[-1] == len(source.shape) - 1
    size = result.shape[changed[0] : None if channels_first else -1]
    layout = Layout(source.shape, len(size), channels_first)
    if layout.rank > RANK or layout.rank == len(source.shape):
        raise Left(f"the kernels serve 1 to {RANK} spatial axes, beside the channels")
    method, antialias = _method_of(equation, result)
    options: dict[str, Any] = {
        "method": method,
        "coordinates": "half_pixel",
        "rounding": "round_prefer_ceil",
        "antialias": antialias,
        "cubic_coefficient": -0.5,
        "exclude_outside": True,
    }
    if method == "nearest":  # JAX finds its positions in float32, so it may pick a neighbour.
        plans = plan_axes(layout, *counts_for_size(layout, size), **options)
        for plan in (plan for plan in plans if plan.length != plan.count):
            ours = plan.taps(np.arange(plan.count))[0].ravel()
            if not np.array_equal(ours, nearest.picks(plan.length, plan.count)):
                raise Left("jaxpad has no method with these weights")
    return partial(resize, size=size, **options, channels_first=channels_first)


def _method_of(equation: JaxprEqn, result: Node) -> tuple[str, bool]:
    """It is not in the jaxpr, so each is traced in turn. Also whether it antialiases."""
    products = (node for node in ancestors([result]) if node.name == "dot_general")
    precision = next((node.params["precision"] for node in products), None)
    given = Structure.of(equation.params["jaxpr"])
    for method, antialias in itertools.product(_METHODS, (True, False)):
        call = partial(
            jax.image.resize,
            shape=result.shape,
            method=method,
            antialias=antialias,
            precision=precision,
        )
        with equation.ctx.manager:  # Its mesh is a part of what is compared.
            *_, traced = jax.make_jaxpr(call)(*types_of(equation.invars)).eqns
        if Structure.of(traced.params["jaxpr"]) == given:
            return _METHODS[method], antialias
    raise Left("jaxpad has no method with these weights")
