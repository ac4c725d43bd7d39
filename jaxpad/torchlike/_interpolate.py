"""PyTorch's resizing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.dtypes import saturate
from jaxpad._ops.resize import resample
from jaxpad._plan.arguments import Ints, choice, flag, one_of, per_axis
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.resampling import (
    Resampling,
    check_counts,
    counts_for_scale,
    counts_for_size,
    for_items,
    place_samples,
    read_size,
)
from jaxpad._plan.types import TorchMethod
from jaxpad.torchlike._conventions import Layer, in_torch_words

Scale = float | Sequence[float] | np.ndarray

# Each mode's method, and the one rank that it is for.
_MODES = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "area": ("area", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "lanczos": ("lanczos", 2),
}


@in_torch_words
def interpolate(
    input: ArrayLike,
    size: Ints | None = None,
    scale_factor: Scale | None = None,
    mode: TorchMethod | str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.interpolate`. The input has one batch axis.

    uint8 is rounded and saturated. Other integers give floats, unless the mode only copies.

    >>> x = jnp.array([[[0.0, 3.0]]])
    >>> print(jaxpad.torchlike.functional.interpolate(x, 4, mode="linear", align_corners=True))
    [[[0. 1. 2. 3.]]]
    """
    x, mode = as_array("input", input), choice("mode", mode, _MODES)
    method, rank = _MODES[mode]
    if x.ndim < 3 or rank not in (None, x.ndim - 2):
        raise ArgumentValueError(
            f"input of shape {x.shape} needs {rank + 2 if rank else 'at least 3'} axes for mode "
            f"{mode!r}: the batch, the channels and the spatial ones"
        )
    layout = read_layout(x.shape, x.ndim - 2, channels_first, "input")
    counts, steps = _read_size(layout, size, scale_factor, recompute_scale_factor)
    aligned, antialias = _read_flags(mode, align_corners, antialias)
    is_for_items = is_symbolic(*layout.spatial, *counts)
    if mode == "nearest" and layout.rank == 2 and not is_for_items and sum(counts) <= 128:
        # For a small picture, PyTorch drops a scale that keeps or doubles a length.
        lengths = zip(layout.spatial, counts, steps)
        steps = [Fraction(n, count) if count in (n, 2 * n) else step for n, count, step in lengths]
    if method == "area":
        y = jaxpad.adaptive_avg_pool(x, counts, channels_first=channels_first)
    else:
        each = zip(layout.axes, layout.spatial, counts, steps)
        plan_axis = _plan_for_items if is_for_items else _plan_axis
        plans = (plan_axis(*a, mode, aligned, antialias) for a in each)
        axes = tuple(replace(plan, to_bytes=x.dtype == jnp.uint8) for plan in plans)
        y = resample(x, layout=layout, axes=axes)
    return saturate(y, x.dtype) if x.dtype == jnp.uint8 else y


def _read_size(
    layout: Layout, size: Any, scale_factor: Any, recompute: bool | None
) -> tuple[list[int], list[Fraction]]:
    layout.require_known("resizing", serves_items=True)
    one_of(size=size, scale_factor=scale_factor)
    recompute = recompute is not None and flag("recompute_scale_factor", recompute)
    if size is None:
        counts, steps = counts_for_scale(layout, per_axis("scale", scale_factor, layout.rank))
    elif recompute:
        raise ArgumentValueError(
            f"recompute_scale_factor has no use with size {size!r}; leave it out"
        )
    else:
        counts = list(map(read_size, per_axis("size", size, layout.rank)))
    check_counts(layout, counts)
    return (counts, steps) if size is None and not recompute else counts_for_size(layout, counts)


def _read_flags(mode: str, align_corners: bool | None, antialias: bool) -> tuple[bool, bool]:
    method, antialias = _MODES[mode][0], flag("antialias", antialias)
    aligned = align_corners is not None and flag("align_corners", align_corners)
    if method in ("nearest", "area") and (align_corners is not None or antialias):
        given = "antialias" if antialias else f"align_corners {align_corners}"
        raise ArgumentValueError(f"{given} has no use in mode {mode!r}; leave it out")
    if mode == "lanczos" and (aligned or not antialias):
        raise ArgumentValueError(
            f"mode 'lanczos' needs antialias=True and no align_corners, got {antialias} and "
            f"{align_corners}"
        )
    return aligned, antialias


def _plan_axis(
    axis: int, length: int, count: int, step: Fraction, mode: str, aligned: bool, antialias: bool
) -> Resampling:
    method = _MODES[mode][0]
    if count == length and (method == "linear" or antialias):
        step = Fraction(1)  # PyTorch copies, whatever the scale.
    if method == "nearest":
        step = Fraction(float(np.float32(step))) if step >= 2**-6 else step
        start = step / 2 if mode == "nearest-exact" else Fraction(0)
        return Resampling(axis, length, count, start, step, method, "floor", in_float32=True)
    if aligned:
        step = Fraction(length - 1, count - 1) if count > 1 else Fraction(0)
    # With antialiasing, PyTorch takes only the step from align_corners.
    coordinates = "asymmetric" if aligned and not antialias else "half_pixel"
    plan = Resampling(axis, length, count, *place_samples(coordinates, length, count, step), method)
    if not antialias:
        return plan
    return replace(plan, width=max(step, plan.width), cubic_coefficient=-0.5, exclude_outside=True)


def _plan_for_items(
    axis: int, length: Any, count: Any, step: Fraction, mode: str, aligned: bool, antialias: bool
) -> Resampling:
    if aligned and antialias:
        raise ArgumentValueError("a ragged batch takes align_corners or antialias, but not both")
    step = step if _keeps_the_scale(length, count, step, mode) else Fraction(0)
    options: dict[str, Any] = {"method": _MODES[mode][0]}
    if options["method"] == "nearest":
        options |= {"rounding": "floor", "in_float32": True}
    if antialias:
        options |= {"widens": True, "cubic_coefficient": -0.5, "exclude_outside": True}
    usual = "asymmetric" if mode == "nearest" else "half_pixel"
    return for_items(
        axis, length, count, step, coordinates="align_corners" if aligned else usual, **options
    )


def _keeps_the_scale(length: Any, count: Any, step: Fraction, mode: str) -> bool:
    """PyTorch may drop one that keeps or doubles a length. `ragged.apply` sees the comparison."""
    return not step or (count != length and (mode != "nearest" or count != 2 * length))


class _Upsample(Layer):
    size: Ints | None = None
    scale_factor: Scale | None = None

    _options: ClassVar[dict[str, Any]] = {}

    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: Any = None) -> jax.Array:
        return interpolate(input, **self._arguments(), **self._options)


class Upsample(_Upsample):
    """`torch.nn.Upsample`."""

    mode: TorchMethod | str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class UpsamplingNearest2d(_Upsample):
    """`torch.nn.UpsamplingNearest2d`."""


class UpsamplingBilinear2d(_Upsample):
    """`torch.nn.UpsamplingBilinear2d`, which aligns the corners."""

    _options: ClassVar[dict[str, Any]] = {"mode": "bilinear", "align_corners": True}
