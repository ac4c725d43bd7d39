"""Reading a grid between its pixels: at given positions, along a flow, or through a matrix."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import keep, pad_axes, varying_like
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._arrays.fills import fill_value, is_zero
from jaxpad._arrays.neighbours import in_pixels, neighbours, own_positions
from jaxpad._ops.borders import extend
from jaxpad._ops.compiled import compiled
from jaxpad._plan.arguments import Shape, choice, lengths
from jaxpad._plan.border import Border, Modes, check_poles, read_modes
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg, named
from jaxpad._plan.filters import read_cubic_coefficient
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.limits import check_elements
from jaxpad._plan.sampling import METHODS, Method, SampledAxis, Sampling
from jaxpad._primitives import sampling as primitives

_CUBIC_RADIUS = 2
_POLAR_ROWS = 2 * _CUBIC_RADIUS


@named
def sample(
    x: ArrayLike,
    positions: ArrayLike | Sequence[Any],
    *,
    method: Method | str = "linear",
    mode: Modes = "constant",
    value: ArrayLike = 0,
    cubic_coefficient: float = -0.75,
    channels_first: bool = False,
) -> jax.Array:
    """Interpolates `x` at any positions. The result is (*batch, *any shape, channels).

    Nearest keeps the dtype; the other methods turn integers into floats.

    >>> x = jnp.array([[1.0], [2.0], [4.0], [8.0]])
    >>> print(jaxpad.sample(x, [[0.5], [2.25], [3.5]])[:, 0])
    [1.5 5.  4. ]

    Args:
        x: An array of shape (*batch, *spatial, channels).
        positions: An array of shape (*batch, *any shape, rank), in pixels, with the first spatial
            axis first. Pixel i has its centre at i. A position that is NaN gives NaN.
        method: "nearest", whose ties go to the even pixel, "linear" or "cubic".
        mode: What each tap past an end reads, as in `pad`; one, or one per axis.
        value: What constant mode reads.
        cubic_coefficient: The slope of the cubic filter at a distance of 1.
        channels_first: Whether `x` is (*batch, channels, *spatial), and the result likewise. The
            positions are laid out as before.
    """
    x, positions = as_array("x", x), read_coordinates("positions", positions)
    layout = layout_with(x, "positions", positions, positions.shape[-1], channels_first)
    require_batch(layout, "positions", positions, f"*any shape, {layout.rank}")
    shape = positions.shape[len(layout.batch) : -1]
    options = read_options(x, layout, shape, method, mode, value, cubic_coefficient)
    return interpolate(x, positions, options.fill, layout=layout, plan=options.plan)


@named
def warp(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    method: Method | str = "linear",
    mode: Modes = "constant",
    value: ArrayLike = 0,
    cubic_coefficient: float = -0.75,
    channels_first: bool = False,
) -> jax.Array:
    """`sample` at each pixel's own position plus `flow`, which is (*batch, *spatial, rank).

    >>> x = jnp.array([[1.0], [2.0], [4.0], [8.0]])
    >>> print(jaxpad.warp(x, jnp.full((4, 1), 0.5), mode="wrap")[:, 0])
    [1.5 3.  6.  4.5]
    """
    x, flow = as_array("x", x), read_coordinates("flow", flow)
    layout = layout_with(x, "flow", flow, flow.shape[-1], channels_first)
    if flow.shape != (expected := (*layout.batch, *layout.spatial, layout.rank)):
        raise layout.error(
            f"flow has shape {flow.shape} but needs {expected}, with the axes of a move last"
        )
    options = read_options(x, layout, layout.spatial, method, mode, value, cubic_coefficient)
    plan = replace(options.plan, frame="moves")
    return interpolate(x, flow, options.fill, layout=layout, plan=plan)


@named
def warp_affine(
    x: ArrayLike,
    matrix: ArrayLike | Sequence[Any],
    size: Shape | None = None,
    *,
    method: Method | str = "linear",
    mode: Modes = "constant",
    value: ArrayLike = 0,
    cubic_coefficient: float = -0.75,
    channels_first: bool = False,
) -> jax.Array:
    """`sample` where `matrix` takes each output's position, like SciPy's `affine_transform`.

    >>> x = jnp.array([[1.0], [2.0], [4.0], [8.0]])
    >>> print(jaxpad.warp_affine(x, [[-1, 3]])[:, 0])
    [8. 4. 2. 1.]

    Args:
        matrix: Of shape (rank, rank + 1), with the shift in its last column; or square, with one
            more row that the positions are divided by. It may have the batch axes of `x` before it.
        size: The spatial shape of the result. By default it is that of `x`.
    """
    x, matrix = as_array("x", x), read_coordinates("matrix", matrix)
    rank = matrix.shape[-1] - 1
    if matrix.ndim < 2 or rank < 1 or matrix.shape[-2] not in (rank, rank + 1):
        raise ArgumentValueError(
            f"matrix of shape {matrix.shape} must end in (rank, rank + 1) or (rank + 1, rank + 1), "
            "as in (2, 3) or (3, 3) for pictures"
        )
    layout = layout_with(x, "matrix", matrix, rank, channels_first)
    if matrix.shape[:-2] not in ((), layout.batch):
        raise layout.error(
            f"matrix of shape {matrix.shape} is {rank}-D, so it needs the batch axes "
            f"{layout.batch} or none"
        )
    size = layout.spatial if size is None else lengths("size", size, rank)
    options = read_options(x, layout, size, method, mode, value, cubic_coefficient)
    own, shared = (None, matrix) if matrix.ndim == 2 else (matrix, None)
    return _warp_affine(x, own, shared, options.fill, layout=layout, plan=options.plan, size=size)


def read_coordinates(name: str, value: Any) -> jax.Array:
    """As float32 at least, so that no position is rounded."""
    array = as_array(name, value)
    if jnp.iscomplexobj(array) or array.dtype == np.bool_:
        raise ArgumentTypeError(f"{arg(name)} must hold real numbers, got {array.dtype}")
    if array.ndim == 0 or array.shape[-1] == 0:
        raise ArgumentValueError(
            f"{arg(name)} of shape {array.shape} needs a last axis, with an entry per spatial axis"
        )
    return array.astype(accumulator(inexact(array.dtype)))


def layout_with(
    x: jax.Array, name: str, array: jax.Array, rank: int, channels_first: bool
) -> Layout:
    layout = read_layout(x.shape, rank, channels_first, f"{arg(name)} of shape {array.shape}")
    if 0 in layout.spatial:
        raise layout.error(f"{arg('x')} has an empty spatial axis, so there is nothing to sample")
    return layout


def require_batch(layout: Layout, name: str, array: jax.Array, rest: str) -> None:
    if array.shape[:-1][: len(layout.batch)] != layout.batch:
        wanted = ", ".join([*map(str, layout.batch), rest])
        raise layout.error(
            f"{arg(name)} has shape {array.shape} but needs ({wanted}), with the batch axes of "
            f"{arg('x')}; use jnp.broadcast_to to share it"
        )


class Options(NamedTuple):
    plan: Sampling
    fill: ArrayLike | None  # None for zero.


def read_options(
    x: jax.Array,
    layout: Layout,
    shape: Sequence[int],
    method: str,
    mode: Modes,
    value: Any,
    cubic_coefficient: float,
) -> Options:
    method, modes = choice("method", method, METHODS), read_modes(mode, layout.rank)
    axes = tuple(SampledAxis(length, own) for length, own in zip(layout.spatial, modes))
    check_poles(layout, [axis.border for axis in axes])
    check_elements(
        f"sampling at {tuple(shape)} positions", (*layout.batch, *shape, layout.channels)
    )
    fill = fill_value(value, x.dtype if method == "nearest" else inexact(x.dtype))
    coefficient = read_cubic_coefficient(cubic_coefficient)
    plan = Sampling(axes, method, len(layout.batch), layout.channels_first, coefficient)
    return Options(plan, None if is_zero(fill) or "constant" not in modes else fill)


@compiled(keeps_split=False)
def _warp_affine(
    x: jax.Array,
    matrices: Any,
    shared_matrix: Any,
    fill: Any,
    *,
    layout: Layout,
    plan: Sampling,
    size: tuple[int, ...],
) -> jax.Array:
    """One of the two is None. They are apart because a mesh splits only the items' own."""
    matrix = varying_like(shared_matrix if matrices is None else matrices, x)
    matrix = jnp.broadcast_to(matrix, (*layout.batch, *matrix.shape[-2:]))
    outputs = own_positions(size, len(layout.batch) + layout.rank, matrix.dtype)
    positions = transformed(matrix, outputs)
    if matrix.shape[-2] > layout.rank:
        positions = positions[..., :-1] / positions[..., -1:]
    return _interpolate(x, positions, fill, layout, plan)


def transformed(matrix: jax.Array, coordinates: Sequence[jax.Array]) -> jax.Array:
    """It is no matrix product, which a GPU would round to a few digits."""
    *columns, shift = jnp.unstack(matrix, axis=-1)
    spatial = range(matrix.ndim - 2, matrix.ndim - 2 + len(columns))
    terms = (
        jnp.expand_dims(column, spatial) * c[..., None] for column, c in zip(columns, coordinates)
    )
    return functools.reduce(operator.add, terms) + jnp.expand_dims(shift, spatial)


@compiled(keeps_split=False)
def interpolate(
    x: jax.Array, positions: jax.Array, fill: Any, *, layout: Layout, plan: Sampling
) -> jax.Array:
    return _interpolate(x, positions, fill, layout, plan)


def _interpolate(
    x: jax.Array, positions: jax.Array, fill: Any, layout: Layout, plan: Sampling
) -> jax.Array:
    dtype = x.dtype if plan.method == "nearest" else inexact(x.dtype)
    x = x.astype(accumulator(dtype))
    polar = [place for place, axis in enumerate(plan.axes) if axis.border.is_polar]
    if polar:
        x, positions, plan = _without_poles(x, positions, layout, plan, polar)
    y = primitives.sample(x, positions, plan)
    if fill is not None:
        y = _with_fill(y, positions, varying_like(fill, x, positions).astype(y.dtype), plan)
    for place in polar if plan.frame == "moves" else ():
        y = lax.slice_in_dim(y, _POLAR_ROWS, -_POLAR_ROWS, axis=layout.axes[place])
    return y.astype(dtype)


def _with_fill(y: jax.Array, positions: jax.Array, fill: jax.Array, plan: Sampling) -> jax.Array:
    """The taps outside have read zeros. Where there are none, their share is exactly 0."""
    share, is_lost = jnp.zeros_like(positions[..., 0]), jnp.zeros_like(positions[..., 0], bool)
    for found in neighbours(positions, plan):
        weights = (jnp.ones_like(share) if t.weight is None else t.weight for t in found.taps)
        own = sum(keep(~tap.is_inside, weight) for tap, weight in zip(found.taps, weights))
        share, is_lost = share + own - share * own, is_lost | found.is_lost
    share, is_lost = (jnp.expand_dims(a, plan.channel_dim(y.ndim)) for a in (share, is_lost))
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return jnp.where(share != 0, fill, y)
    return y + keep(~is_lost & (jnp.isfinite(fill) | (share != 0)), fill) * share.astype(y.dtype)


def _without_poles(
    x: jax.Array, positions: jax.Array, layout: Layout, plan: Sampling, polar: Sequence[int]
) -> tuple[jax.Array, jax.Array, Sampling]:
    """Writes out a few rows past each pole, and brings back the positions that lie further out.

    Moves stay moves, so those rows get some too.
    """
    pixels, axes = in_pixels(positions, plan.lengths, plan.frame), list(plan.axes)
    are_moves = plan.frame == "moves"
    columns = list(jnp.unstack(positions, axis=-1) if are_moves else pixels)
    starts = own_positions(plan.lengths, positions.ndim - 1, positions.dtype) if are_moves else []
    for place in polar:
        axis, latitude = plan.axes[place], pixels[place]
        border = Border(layout.axes[place], axis.length, _POLAR_ROWS, _POLAR_ROWS, axis.mode)
        x = extend(x, [border], None)
        pole = -0.5 if axis.mode == "pole_symmetric" else 0.0
        half = max(axis.length - 1 - 2 * pole, 1)
        phase = (latitude - pole) % (2 * half)
        is_near = (latitude >= -_CUBIC_RADIUS) & (latitude <= axis.length - 1 + _CUBIC_RADIUS)
        is_turned = ~is_near & (phase > half)
        folded = jnp.where(is_turned, 2 * half - phase, phase) + pole
        if are_moves:
            columns[place] = jnp.where(is_near, columns[place], folded - starts[place])
        else:
            columns[place] = jnp.where(is_near, latitude, folded) + _POLAR_ROWS
        half_turn = axes[place + 1].length // 2
        columns[place + 1] += jnp.where(is_turned, half_turn, 0).astype(positions.dtype)
        axes[place] = SampledAxis(border.count, "edge")
    positions, plan = jnp.stack(columns, -1), replace(plan, axes=tuple(axes))
    if not are_moves:
        return x, positions, replace(plan, frame="pixels")
    rows = {place - layout.rank - 1: (_POLAR_ROWS, _POLAR_ROWS) for place in polar}
    return x, pad_axes(positions, 0, rows), plan
