"""ONNX's Resize."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.dtypes import saturate
from jaxpad._ops.resize import plan_axes, resample
from jaxpad._plan.arguments import integers, per_axis, real
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.lengths import ItemLength
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._plan.resampling import scaled, step_between, step_for
from jaxpad.onnxlike._conventions import (
    Text,
    changed_span,
    is_given,
    operator,
    option,
    read_axes,
    text,
)


@operator()
def Resize(
    X: ArrayLike,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: Text = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Text = "stretch",
    mode: Text = "nearest",
    nearest_mode: Text = "round_prefer_floor",
) -> jax.Array:
    """Opset 11 and later. Integers are rounded and saturated.

    The mode "tf_crop_and_resize", which alone reads `roi` and `extrapolation_value`, is refused.
    """
    x = as_array("x", X)
    if is_given(scales) == is_given(sizes):
        raise ArgumentValueError(
            f"give exactly one of scales and sizes, the third and fourth inputs; got {scales!r} "
            f"and {sizes!r}"
        )
    chosen = read_axes(axes, x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    if 0 in lengths:
        raise ArgumentValueError(f"X of shape {x.shape} is empty, so there is nothing to sample")
    if is_given(scales):
        targets = list(map(_for_scale, lengths, per_axis("scales", scales, len(chosen))))
    else:
        targets = _for_sizes(
            lengths, integers("sizes", sizes, len(chosen)), keep_aspect_ratio_policy
        )
    plans = [
        dict(zip(chosen, targets)).get(axis, (n, Fraction(1))) for axis, n in enumerate(x.shape)
    ]

    # Any axes may change. Those before them become the batch, and those after them the channels.
    span = changed_span([plan != (n, 1) for plan, n in zip(plans, x.shape)])
    grid = x.reshape(*x.shape[: span.stop], math.prod(x.shape[span.stop :]))
    layout = Layout(grid.shape, len(span), channels_first=False)
    layout.require_known("resizing", serves_items=True)
    counts, steps = zip(*plans[span.start : span.stop])
    names = map(text, (mode, coordinate_transformation_mode, nearest_mode))
    options: Any = *names, antialias, cubic_coeff_a, exclude_outside
    y = resample(grid, layout=layout, axes=plan_axes(layout, counts, steps, *options))
    y = y.reshape(*y.shape[:-1], *x.shape[span.stop :])
    return saturate(y, x.dtype) if jnp.issubdtype(x.dtype, jnp.integer) else y


def _for_scale(length: int, scale: Any) -> tuple[int, Fraction]:
    """A scale is a float32. It stands for the simple fraction that rounds to it, if one does."""
    factor = real("scales", scale)
    if factor == 1:  # The batch may be symbolic.
        return length, Fraction(1)
    if (
        isinstance(length, ItemLength)
        and factor > 0
        and (factor.is_integer() or math.log2(factor) % 1 == 0)
    ):
        return scaled(length, factor), step_for(factor)
    if not 0 < factor <= MAX_LENGTH or (count := int(np.float32(factor) * np.float32(length))) == 0:
        raise ArgumentValueError(f"scales holds {factor:g}, which cannot resize {length} samples")
    simple = Fraction(factor).limit_denominator(4096)
    step = 1 / simple if np.float32(simple) == np.float32(factor) else step_for(factor)
    return count, step


def _for_sizes(
    lengths: list[int], sizes: tuple[int, ...], policy: Text
) -> list[tuple[int, Fraction]]:
    policy = option("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return list(zip(sizes, map(step_between, lengths, sizes)))
    steps = list(map(Fraction, lengths, sizes))
    steps = [max(steps) if policy == "not_larger" else min(steps)] * len(steps)
    return [(max(math.floor(n / s + Fraction(1, 2)), 1), s) for n, s in zip(lengths, steps)]
