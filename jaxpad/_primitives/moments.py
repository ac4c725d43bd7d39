"""The two halves of a norm: sums over some neighbouring axes, and a map that is alike along them.

Each is the other's transpose, so both passes of a norm read the grid once for all their sums. The
grids are float32, and the other operands have a length of 1 on the `axes`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxpad._native import sums as native
from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define, in_front, like

Axes = tuple[int, ...]


def moments(weights: jax.Array, x: jax.Array, centre: jax.Array, axes: Axes) -> list[jax.Array]:
    """The sums of `weights`, and of `weights * (x - centre)`."""
    return bind(_moments_p, weights, x, centre, axes=axes)


def affine(
    shift: jax.Array, scale: jax.Array, x: jax.Array, centre: jax.Array, axes: Axes
) -> jax.Array:
    """`(x - centre) * scale + shift`. It has no kernel, as XLA fuses it with the activation."""
    return bind(_affine_p, shift, scale, x, centre, axes=axes)


def _stock_moments(weights: Any, x: Any, centre: Any, *, axes: Axes, **_: Any) -> list[jax.Array]:
    return [terms.sum(axes, keepdims=True) for terms in (weights, weights * (x - centre))]


def _stock_affine(shift: Any, scale: Any, x: Any, centre: Any, **_: Any) -> jax.Array:
    return (x - centre) * scale + shift


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _zero_like(array: jax.Array) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _total(terms: Sequence[jax.Array], like: jax.Array) -> Any:
    return sum(terms[1:], terms[0]) if terms else _zero_like(like)


def _moments_jvp(primals: Any, tangents: Any, *, axes: Axes) -> Any:
    (weights, x, centre), (dweights, dx, dcentre) = primals, tangents
    sums, products = moments(weights, x, centre, axes)
    dsums, terms = _zero_like(sums), []
    if not _is_zero(dweights):
        dsums, term = moments(dweights, x, centre, axes)
        terms.append(term)
    if not _is_zero(dx):
        terms.append(moments(dx, weights, jnp.zeros_like(centre), axes)[1])
    if not _is_zero(dcentre):
        terms.append(-dcentre * sums)
    return [sums, products], [dsums, _total(terms, products)]


def _affine_jvp(primals: Any, tangents: Any, *, axes: Axes) -> Any:
    (shift, scale, x, centre), (dshift, dscale, dx, dcentre) = primals, tangents
    y, terms = affine(shift, scale, x, centre, axes), []
    shifts = [] if _is_zero(dshift) else [dshift]
    if not _is_zero(dcentre):
        shifts.append(-dcentre * scale)
    if not _is_zero(dscale):
        terms.append(affine(ad.instantiate_zeros(_total(shifts, scale)), dscale, x, centre, axes))
    elif shifts:  # A scale of zero would make NaN of an infinity in x.
        terms.append(jnp.broadcast_to(_total(shifts, scale), x.shape))
    if not _is_zero(dx):
        terms.append(dx * scale)
    return y, _total(terms, y)


def _moments_transpose(cotangents: Any, weights: Any, x: Any, centre: Any, *, axes: Axes) -> Any:
    shift, scale = cotangents
    if _is_zero(scale):  # An infinity in x must not reach the gradient of a plain sum.
        is_wanted = ad.is_undefined_primal(weights) and not _is_zero(shift)
        return [jnp.broadcast_to(shift, weights.aval.shape) if is_wanted else None, None, None]
    if ad.is_undefined_primal(x):
        return [None, weights * scale, None]
    return [affine(ad.instantiate_zeros(shift), scale, x, centre, axes), None, None]


def _affine_transpose(y: Any, shift: Any, scale: Any, x: Any, centre: Any, *, axes: Axes) -> Any:
    if _is_zero(y):
        return [None] * 4
    if ad.is_undefined_primal(x) or ad.is_undefined_primal(centre):
        sums = y.sum(axes, keepdims=True)
        gradients = [sums, None, y * scale, -sums * scale]
    else:
        gradients = [*moments(y, x, centre, axes), None, None]
    operands = shift, scale, x, centre
    return [g if ad.is_undefined_primal(a) else None for a, g in zip(operands, gradients)]


def _batch(primitive: Primitive, mapped: Any, arrays: Any, dims: Any, *, axes: Axes) -> Any:
    dim = None if all(d is None for d in dims) else 0
    if dim is not None:
        arrays, axes = in_front(mapped, arrays, dims), tuple(axis + 1 for axis in axes)
    return bind(primitive, *arrays, axes=axes), [dim, dim] if primitive.multiple_results else dim


def _shares(arrays: Any, results: Any, *, axes: Axes) -> tuple[list[bool], bool]:
    return [True, True, 0 not in axes], 0 not in axes


_moments_p = define(
    "moments",
    lambda weights, x, centre, *, axes: [like(centre, centre.shape)] * 2,
    _stock_moments,
    native.moments,
    multiple_results=True,
    shares=_shares,
)
_affine_p = define(
    "affine",
    lambda shift, scale, x, centre, *, axes: like(x, x.shape),
    _stock_affine,
    None,
)
ad.primitive_jvps.update({_moments_p: _moments_jvp, _affine_p: _affine_jvp})
ad.primitive_transposes.update({_moments_p: _moments_transpose, _affine_p: _affine_transpose})
for _primitive in _moments_p, _affine_p:
    batching.fancy_primitive_batchers[_primitive] = partial(_batch, _primitive)
    tools.expand_by(_primitive, tools.any_series)
