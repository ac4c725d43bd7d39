"""Resizing by sampling, or by the mean over areas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.dtypes import inexact
from jaxpad._ops.compiled import compiled
from jaxpad._plan.arguments import choice, flag, on_host, one_of, real
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.errors import ArgumentValueError, arg, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.resampling import (
    COORDINATES,
    METHODS,
    ROUNDINGS,
    Coordinates,
    Method,
    Resampling,
    Rounding,
    check_counts,
    counts_for_scale,
    counts_for_size,
    for_items,
    place_samples,
)
from jaxpad._primitives.stencil import stencil


@named
def resize(
    x: ArrayLike,
    size: OutputSize | None = None,
    *,
    scale: Sequence[float] | np.ndarray | None = None,
    method: Method | str = "linear",
    coordinates: Coordinates | str = "half_pixel",
    rounding: Rounding | str = "round_prefer_ceil",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    channels_first: bool = False,
) -> jax.Array:
    """Samples `x` on a finer or a coarser grid. The options are those of ONNX's Resize.

    Nearest keeps the dtype; the other methods turn integers into floats.

    >>> x = jnp.array([[0], [3]])
    >>> print(jaxpad.resize(x, (4,))[:, 0])
    [0.   0.75 2.25 3.  ]

    Args:
        x: An array of shape (*batch, *spatial, channels).
        size: The new length of each spatial axis. None keeps an axis.
        scale: Instead of `size`: a factor per spatial axis. The length is rounded down, and the
            factor itself places the samples.
        method: "nearest", "linear", "cubic", "lanczos" (three lobes), or "area" for the mean over
            each output's footprint.
        coordinates: Where the samples lie: "half_pixel", "half_pixel_symmetric",
            "pytorch_half_pixel", "align_corners" or "asymmetric".
        rounding: Which input is nearest: "round_prefer_ceil", "round_prefer_floor", "floor" or
            "ceil".
        antialias: Whether the linear, cubic or Lanczos filter widens as an axis shrinks.
        cubic_coefficient: The slope of the cubic filter at a distance of 1.
        exclude_outside: Whether taps past the ends are dropped, and the others scaled up. By
            default they read the edge.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, (name, given) = as_array("x", x), one_of(size=size, scale=scale)
    layout = layout_for(x.shape, name, given, channels_first)
    layout.require_known("resizing", serves_items=True)
    counts, steps = (counts_for_scale if size is None else counts_for_size)(layout, on_host(given))
    options = method, coordinates, rounding, antialias, cubic_coefficient, exclude_outside
    return resample(x, layout=layout, axes=plan_axes(layout, counts, steps, *options))


def plan_axes(
    layout: Layout,
    counts: Sequence[int],
    steps: Sequence[Fraction],
    method: str,
    coordinates: str,
    rounding: str,
    antialias: bool,
    cubic_coefficient: float,
    exclude_outside: bool,
) -> tuple[Resampling, ...]:
    check_counts(layout, counts)
    coefficient = real("cubic_coefficient", cubic_coefficient)
    if not (math.isfinite(coefficient) and abs(coefficient) <= 3):
        raise ArgumentValueError(
            f"{arg('cubic_coefficient')} must be from -3 to 3, got {coefficient:g}; the usual "
            "values are -0.75 and -0.5"
        )
    options: dict[str, Any] = {
        "method": choice("method", method, METHODS),
        "rounding": choice("rounding", rounding, ROUNDINGS),
        "cubic_coefficient": coefficient,
        "exclude_outside": flag("exclude_outside", exclude_outside),
    }
    coordinates = choice("coordinates", coordinates, COORDINATES)
    widens = flag("antialias", antialias) and options["method"] != "nearest"
    if is_symbolic(*layout.spatial, *counts):
        options |= {"coordinates": coordinates, "widens": widens}
        return tuple(map(partial(for_items, **options), layout.axes, layout.spatial, counts, steps))
    return tuple(
        Resampling(
            axis,
            length,
            count,
            *place_samples(coordinates, length, count, step),
            width=step if options["method"] == "area" else max(step * widens, Fraction(1)),
            **options,
        )
        for axis, length, count, step in zip(layout.axes, layout.spatial, counts, steps)
    )


@compiled()
def resample(x: jax.Array, *, layout: Layout, axes: tuple[Resampling, ...]) -> jax.Array:
    return stencil(
        x if axes[0].method == "nearest" or x.dtype == "uint8" else x.astype(inexact(x.dtype)), axes
    )
