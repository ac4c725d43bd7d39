"""ONNX's operators that sample between pixels."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_positions
from jaxpad._arrays.axes import keep
from jaxpad._arrays.checks import report_outside
from jaxpad._arrays.dtypes import saturate
from jaxpad._ops.roi_align import pool_boxes, read_bins
from jaxpad._ops.sample import read_coordinates
from jaxpad._ops.unit_grid import affine_unit_grid, sample_unit_grid
from jaxpad._plan.arguments import flag, integer, on_host
from jaxpad._plan.errors import ArgumentValueError
from jaxpad.onnxlike._conventions import Text, operator, option, read_grid, text

_METHODS = "linear", "nearest", "cubic", "bilinear", "bicubic"  # Opset 16 has the last two.


@operator()
def GridSample(
    X: ArrayLike,
    grid: ArrayLike,
    *,
    align_corners: int = 0,
    mode: Text = "linear",
    padding_mode: Text = "zeros",
) -> jax.Array:
    """Opset 16 and later. Integers are rounded and saturated."""
    x, method = read_grid(X)[0], option("mode", mode, _METHODS).removeprefix("bi")
    aligned = flag("align_corners", align_corners)
    y = sample_unit_grid(x, grid, method, text(padding_mode), aligned, True, rounds_first=True)
    return saturate(y, x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else y


@operator(size="size")
def AffineGrid(theta: ArrayLike, size: Any, *, align_corners: int = 0) -> jax.Array:
    """The grid that makes `GridSample` an affine transform."""
    aligned = flag("align_corners", align_corners)
    return affine_unit_grid(theta, on_host(size), aligned, True, lone_pixel=int(aligned))


@operator(size="the output's size", scale="spatial_scale", samples="sampling_ratio")
def RoiAlign(
    X: ArrayLike,
    rois: ArrayLike,
    batch_indices: ArrayLike,
    *,
    coordinate_transformation_mode: Text = "half_pixel",
    mode: Text = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> jax.Array:
    """Opset 16 and later. For opset 10, pass `coordinate_transformation_mode="output_half_pixel"`.

    The mode "max" gives the largest weighted pixel of any sample, and no gradient for `rois`.
    """
    (x, layout), boxes = read_grid(X), read_coordinates("rois", rois)
    items = as_positions("batch_indices", batch_indices)
    takes_maxima = option("mode", mode, ("avg", "max")) == "max"
    if x.ndim != 4 or items.ndim != 1 or boxes.shape != (len(items), 4):
        raise ArgumentValueError(
            f"X, rois and batch_indices have the shapes {x.shape}, {boxes.shape} and "
            f"{items.shape}; they need (batch, channels, height, width), (n, 4) and (n,)"
        )
    if not isinstance(batch_indices, jax.core.Tracer):
        known = np.asarray(batch_indices)
        if (wrong := (known < 0) | (known >= len(x))).any():
            raise ArgumentValueError(
                f"batch_indices holds {known[wrong][0]}, but X has {len(x)} items"
            )
    report_outside(items, len(x))
    modes = "half_pixel", "output_half_pixel"
    coordinates = option("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    aligned = coordinates == "half_pixel"
    samples = integer("sampling_ratio", sampling_ratio, minimum=0) or None
    bins = read_bins(
        items.shape, layout, (output_height, output_width), spatial_scale, samples, aligned
    )
    corners = keep(((items >= 0) & (items < len(x)))[:, None], boxes, np.nan).reshape(-1, 2, 2)
    return pool_boxes(
        x, corners[..., ::-1], items, layout=layout, bins=bins._replace(takes_maxima=takes_maxima)
    )
