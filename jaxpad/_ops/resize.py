"""Resizing by sampling, or by the mean over areas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.dtypes import inexact
from jaxpad._ops.compiled import compiled
from jaxpad._ops.item_pad import refuse_poles
from jaxpad._ops.pad import apply_borders
from jaxpad._plan.arguments import choice, flag, on_host, one_of
from jaxpad._plan.bins import OutputSize
from jaxpad._plan.border import Border, Modes, read_modes
from jaxpad._plan.errors import named
from jaxpad._plan.filters import read_cubic_coefficient
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.resampling import (
    COORDINATES,
    METHODS,
    ROUNDINGS,
    Coordinates,
    ItemResampling,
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
    mode: Modes = "edge",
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
            default they read what `mode` says.
        mode: What lies past the ends, as in `pad`; one, or one per axis. "wrap" makes an axis
            periodic. On an axis with any mode but "edge", `exclude_outside` has no effect.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, (name, given) = as_array("x", x), one_of(size=size, scale=scale)
    layout = layout_for(x.shape, name, given, channels_first)
    layout.require_known("resizing", serves_items=True)
    counts, steps = (counts_for_scale if size is None else counts_for_size)(layout, on_host(given))
    options = method, coordinates, rounding, antialias, cubic_coefficient, exclude_outside
    axes, modes = plan_axes(layout, counts, steps, *options), read_modes(mode, layout.rank)
    if set(modes) == {"edge"}:
        return resample(x, layout=layout, axes=axes)
    if isinstance(axes[0], ItemResampling):
        refuse_poles([Border(0, 1, 0, 0, own) for own in modes])
        items = cast(Sequence[ItemResampling], axes)
        axes = tuple(replace(plan, mode=own) for plan, own in zip(items, modes))
        return resample(x, layout=layout, axes=axes)
    borders, axes = zip(*map(_over_a_border, axes, modes))
    padded = apply_borders(x, layout, borders, 0)
    return resample(padded, layout=replace(layout, shape=padded.shape), axes=axes)


def _over_a_border(plan: Resampling, mode: str) -> tuple[Border, Resampling]:
    """The border that the taps reach, and the same samples once that is written out."""
    first, last = plan.reach(0, plan.count - 1)
    before, after = (0, 0) if mode == "edge" else (max(-first, 0), max(last + 1 - plan.length, 0))
    border = Border(plan.axis, plan.length, before, after, mode)
    return border, replace(plan, length=border.count, start=plan.start + before)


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
    options: dict[str, Any] = {
        "method": choice("method", method, METHODS),
        "rounding": choice("rounding", rounding, ROUNDINGS),
        "cubic_coefficient": read_cubic_coefficient(cubic_coefficient),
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
