"""Convolution, its transpose and its kernel's gradient, which are closed under differentiation.

Each makes one of the coarse grid, the kernel and the fine grid from the other two. A ragged plan
adds `sizes` of shape (*batch, 2, rank): those of the coarse grid, and then of the fine one. A grid
that is made may have a bias. All but the sizes have one type; half precision is summed in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxpad._arrays.axes import add_along
from jaxpad._arrays.items import trimmed
from jaxpad._native import convolution as native
from jaxpad._plan.convolution import Convolution
from jaxpad._primitives import tools
from jaxpad._primitives.channel_sums import channel_sums
from jaxpad._primitives.rules import bind, define, in_front, like
from jaxpad._stock import convolution as stock

Optional = jax.Array | None


def conv_transpose(
    x: jax.Array, kernel: jax.Array, sizes: Optional, bias: Optional, plan: Convolution
) -> jax.Array:
    return _bind(_conv_transpose_p, x, kernel, sizes, bias, plan)


def conv(
    y: jax.Array, kernel: jax.Array, sizes: Optional, bias: Optional, plan: Convolution
) -> jax.Array:
    return _bind(_conv_p, y, kernel, sizes, bias, plan)


def conv_kernel_gradient(coarse: jax.Array, fine: jax.Array, plan: Convolution) -> jax.Array:
    return _bind(_conv_kernel_gradient_p, coarse, fine, None, None, plan)


def _bind(primitive: Primitive, a: Any, b: Any, sizes: Any, bias: Any, plan: Convolution) -> Any:
    operands = (array for array in (a, b, sizes, bias) if array is not None)
    return bind(primitive, *operands, plan=replace(plan, is_ragged=sizes is not None))


class _Operands(NamedTuple):
    """Or their tangents, or the axes that `vmap` maps."""

    first: Any
    second: Any
    sizes: Any = None
    bias: Any = None


def unpack(operands: Sequence[Any], plan: Convolution) -> _Operands:
    first, second, *rest = operands
    sizes = rest.pop(0) if plan.is_ragged else None
    return _Operands(first, second, sizes, *rest)


def _result_type(primitive: str, a: Any, b: Any, *_: Any, plan: Convolution) -> Any:
    if primitive == "conv_kernel_gradient":
        return like(a, plan.kernel_shape(a.shape, b.shape))
    return like(a, plan.grid_shape(a.shape, b.shape, is_fine=primitive == "conv_transpose"))


def _trim(primitive: Primitive, grid: jax.Array, sizes: Optional, plan: Convolution) -> jax.Array:
    own = None if sizes is None else sizes[..., int(primitive is _conv_transpose_p), :]
    return trimmed(grid, own, [w.axis for w in plan.windows])


def _jvp(primitive: Primitive, primals: Any, tangents: Any, *, plan: Convolution) -> Any:
    (a, b, sizes, _), y = unpack(primals, plan), bind(primitive, *primals, plan=plan)
    da, db, _, dbias = unpack([None if isinstance(t, ad.Zero) else t for t in tangents], plan)
    terms = [] if da is None else [_bind(primitive, da, b, sizes, None, plan)]
    if db is not None:
        terms.append(_bind(primitive, a, db, sizes, dbias, plan))
    elif dbias is not None:
        spread = add_along(jnp.zeros_like(y), dbias, plan.layout(()).channel_axis)
        terms.append(_trim(primitive, spread, sizes, plan))
    return y, reduce(jnp.add, terms) if terms else ad.Zero(jax.typeof(y).to_tangent_aval())


def _transpose(primitive: Primitive, result: Any, *operands: Any, plan: Convolution) -> Any:
    if isinstance(result, ad.Zero):
        return [None] * len(operands)
    a, b, sizes, bias = unpack(operands, plan)
    roles = _ROLES[primitive]
    known = dict(zip(roles, (a, b, result)))

    def gradient(role: str) -> jax.Array:
        maker = next(p for p, (*_, made) in _ROLES.items() if made == role)
        first, second = (known[name] for name in _ROLES[maker][:2])
        return _bind(maker, first, second, sizes, None, plan)

    gradients = [gradient(r) if ad.is_undefined_primal(known[r]) else None for r in roles[:2]]
    gradients += [None] * (len(operands) - 2)
    if ad.is_undefined_primal(bias):
        live, axis = _trim(primitive, result, sizes, plan), plan.layout(()).channel_axis
        gradients[-1] = channel_sums(live, axis, plan.stacks)
    return gradients


def _batch(
    primitive: Primitive, mapped: Any, arrays: Sequence[Any], axes: Sequence[Any], plan: Convolution
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return bind(primitive, *arrays, plan=plan), None
    _, kernel_axis, _, bias_axis = unpack(axes, plan)
    if primitive is _conv_kernel_gradient_p or (kernel_axis, bias_axis) != (None, None):
        stacked = replace(plan, stacks=plan.stacks + 1)
        return bind(primitive, *in_front(mapped, arrays, axes), plan=stacked), 0
    arrays = list(arrays)
    for i in (0, 2)[: 1 + plan.is_ragged]:  # One kernel serves all, so they are only more items.
        arrays[i] = jnp.moveaxis(in_front(mapped, [arrays[i]], [axes[i]])[0], 0, plan.stacks)
    return bind(primitive, *arrays, plan=plan), plan.stacks


def _shares(primitive: str, arrays: Sequence[Any], _: Any, *, plan: Convolution) -> Any:
    if not plan.layout(arrays[0].shape).batch:
        return None
    is_gradient = primitive == "conv_kernel_gradient"
    are_grids = [True, is_gradient, plan.is_ragged, False][: len(arrays)]
    return [is_grid or plan.stacks > 0 for is_grid in are_grids], not is_gradient or plan.stacks > 0


def _define(name: str) -> Primitive:
    def unpacking(run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays, plan, **target: run(*unpack(arrays, plan), plan, **target)

    back_ends = (unpacking(getattr(module, name)) for module in (stock, native))
    primitive = define(name, partial(_result_type, name), *back_ends, shares=partial(_shares, name))
    ad.primitive_jvps[primitive] = partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = partial(_transpose, primitive)
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    tools.expand_by(primitive, tools.any_series)
    tools.save_as_a_product(primitive)
    return primitive


_conv_transpose_p, _conv_p = _define("conv_transpose"), _define("conv")
_conv_kernel_gradient_p = _define("conv_kernel_gradient")
# The two operands, and the result.
_ROLES = {
    _conv_transpose_p: ("coarse", "kernel", "fine"),
    _conv_p: ("fine", "kernel", "coarse"),
    _conv_kernel_gradient_p: ("coarse", "fine", "kernel"),
}
