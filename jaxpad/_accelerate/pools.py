"""lax's windowed maxima, minima and sums, and the gradient of a maximum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._accelerate.swap import Left, Replacement, require_floats
from jaxpad._native.seam import RANK
from jaxpad._ops.avg_pool import avg_pool
from jaxpad._ops.max_pool import max_pool, min_pool
from jaxpad._program.read.calls import types_of

_POOLS: dict[str, tuple[str, Callable[..., Any]]] = {
    "reduce_window_max": ("max_pool", max_pool),
    "reduce_window_min": ("min_pool", min_pool),
    "reduce_window_sum": ("avg_pool", partial(avg_pool, divisor=1)),
}
NAMES = (*_POOLS, "select_and_scatter_add")


def pool(equation: JaxprEqn) -> tuple[str, Replacement]:
    grid = types_of(equation.invars)[-1]
    if equation.primitive.name in _POOLS:
        name, function = _POOLS[equation.primitive.name]
        return name, _with_geometry(function, grid, equation.params)
    if equation.params["select_prim"] not in (lax.ge_p, lax.le_p):
        raise Left("it selects neither a maximum nor a minimum")
    function = max_pool if equation.params["select_prim"] is lax.ge_p else min_pool
    forward = _with_geometry(function, grid, equation.params)
    return "a pool's gradient", lambda cotangent, x: jax.vjp(forward, x)[1](cotangent)[0]


def _with_geometry(function: Callable[..., Any], grid: Any, params: dict[str, Any]) -> Replacement:
    require_floats(grid.dtype)
    ones = (1,) * grid.ndim
    if tuple(params.get("base_dilation", ones)) != ones:
        raise Left("it has a dilation of its input")
    geometry = list(
        zip(
            params["window_dimensions"],
            params["window_strides"],
            params["padding"],
            params.get("window_dilation", ones),
        )
    )
    moving = [
        dim
        for dim, (size, stride, pads, _) in enumerate(geometry)
        if (size, stride, tuple(pads)) != (1, 1, (0, 0))
    ]
    if not moving:
        raise Left("its window has one element")
    channels_first = moving[-1] == grid.ndim - 1
    sizes, strides, padding, dilations = zip(*geometry[moving[0] : None if channels_first else -1])
    if len(sizes) > RANK:
        raise Left(f"the kernels serve 1 to {RANK} spatial axes, and this has {len(sizes)}")

    def replacement(x: jax.Array) -> jax.Array:
        return function(
            x, sizes, strides, padding, window_dilation=dilations, channels_first=channels_first
        )

    return replacement
