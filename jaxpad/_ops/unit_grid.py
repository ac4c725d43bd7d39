"""Positions as PyTorch and ONNX give them: from -1 to 1, with the last axis first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.axes import along, arange
from jaxpad._arrays.neighbours import in_pixels
from jaxpad._ops.sample import interpolate, layout_with, read_coordinates, read_options, transformed
from jaxpad._plan.arguments import choice, lengths
from jaxpad._plan.errors import ArgumentValueError, arg
from jaxpad._plan.layout import read_layout
from jaxpad._plan.limits import check_elements
from jaxpad._plan.sampling import Frame


def sample_unit_grid(
    x: ArrayLike,
    grid: ArrayLike,
    method: str,
    padding_mode: str,
    aligned: bool,
    channels_first: bool,
    rounds_first: bool = False,
) -> jax.Array:
    """PyTorch finds the nearest pixel within the grid. ONNX rounds first, so its ties differ."""
    x, grid = as_array("x", x), read_coordinates("grid", grid)
    padding_mode = choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim < 3 or (grid.ndim, grid.shape[0], grid.shape[-1]) != (x.ndim, x.shape[0], x.ndim - 2):
        raise ArgumentValueError(
            f"grid of shape {grid.shape} does not fit {arg('x')} of shape {x.shape}; it needs the "
            "same batch, as many spatial axes, and then a coordinate for each of those"
        )
    layout = layout_with(x, "grid", grid, x.ndim - 2, channels_first)
    mirror = "reflect" if aligned else "symmetric"
    mode = {"zeros": "constant", "border": "edge", "reflection": mirror}[padding_mode]
    frame: Frame = "corners" if aligned else "edges"
    positions = grid
    # A cubic's taps are each padded. For the others, it is the position that is brought inside.
    pads_taps = method == "cubic" or (method == "nearest" and rounds_first)
    if not pads_taps and mode != "constant":
        positions = _brought_inside(grid, layout.spatial, frame, mirrors=mode != "edge")
        mode, frame = "edge", "pixels"
    plan = read_options(x, layout, grid.shape[1:-1], method, mode, 0, -0.75).plan
    return interpolate(x, positions, None, layout=layout, plan=replace(plan, frame=frame))


@partial(jax.jit, static_argnames=("spatial", "frame", "mirrors"))
def _brought_inside(
    grid: jax.Array, spatial: tuple[int, ...], frame: Frame, mirrors: bool
) -> jax.Array:
    columns = []
    for position, length in zip(in_pixels(grid, spatial, frame), spatial):
        last = jnp.asarray(length - 1).astype(grid.dtype)
        if mirrors:
            start, span = (0.0, jnp.maximum(last, 1)) if frame == "corners" else (-0.5, last + 1)
            phase = abs(position - start) % (2 * span)
            position = jnp.where(phase < span, phase, 2 * span - phase) + start
        # On the outermost pixels themselves, the slope is already 0.
        clipped = lax.stop_gradient(jnp.clip(position, 0, last))
        columns.append(jnp.where((position > 0) & (position < last), position, clipped))
    return jnp.stack(columns, -1)


def affine_unit_grid(
    theta: ArrayLike, size: Sequence[int], aligned: bool, channels_first: bool, lone_pixel: int = 0
) -> jax.Array:
    """`size` is the shape of the grid that will be sampled into, with its batch and channels.

    `lone_pixel` is the coordinate on an axis of length 1.
    """
    dtype, theta = as_array("theta", theta).dtype, read_coordinates("theta", theta)
    rank = theta.shape[-1] - 1
    if theta.ndim != 3 or theta.shape[1] != rank:
        raise ArgumentValueError(
            f"theta of shape {theta.shape} must be (batch, 2, 3), or (batch, 3, 4) for volumes"
        )
    if len(size) != rank + 2 or lengths("size", size, rank + 2, 0)[0] != len(theta):
        raise ArgumentValueError(
            f"size {size!r} does not fit theta of shape {theta.shape}; it needs the batch, the "
            f"channels and {rank} spatial axes"
        )
    spatial = read_layout(lengths("size", size, rank + 2, 0), rank, channels_first, "theta").spatial
    check_elements(f"size {size!r}", (len(theta), *spatial, rank))
    grid = _affine_grid(theta, spatial=spatial, aligned=aligned, lone_pixel=lone_pixel)
    return grid.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else grid


@partial(jax.jit, static_argnames=("spatial", "aligned", "lone_pixel"))
def _affine_grid(
    theta: jax.Array, spatial: tuple[int, ...], aligned: bool, lone_pixel: int
) -> jax.Array:
    coordinates = []
    for axis, length in enumerate(spatial, 1):
        doubled = (2 * arange(length) + 1 - length + lone_pixel * (length == 1)).astype(theta.dtype)
        span = jnp.maximum(jnp.asarray(length - aligned), 1).astype(theta.dtype)
        coordinates.append(along(doubled / span, axis, len(spatial) + 1))
    return transformed(theta, coordinates[::-1])
