"""The weights of interpolation, for resizing and for sampling. They suit NumPy and JAX alike."""

import functools
import math
import operator
from typing import Any

from jaxpad._plan.arguments import real
from jaxpad._plan.errors import ArgumentValueError, arg


def weights_at(d: Any, method: str, cubic_coefficient: float, width: Any = 1) -> Any:
    """`d` holds distances from a sample, in units of `width`."""
    xp = d.__array_namespace__()
    if method == "linear":
        return xp.where(d <= 1, 1 - d, 0)
    if method == "area":
        overlap = (width + 1) / 2 - d * width
        is_real = overlap > 4 * xp.finfo(d.dtype).eps * (width + 1)
        return xp.where(is_real, xp.minimum(overlap, xp.minimum(width, 1)), 0)
    if method == "lanczos":
        return xp.where((d < 3) & ((d % 1 != 0) | (d == 0)), xp.sinc(d) * xp.sinc(d / 3), 0)
    # Keys's cubic, factored so that its zeros are exact.
    a = cubic_coefficient
    return (d - 1) * xp.where(d < 1, (a + 2) * d * d - d - 1, a * xp.minimum(d - 2, 0) ** 2)


def sum_taps(terms: Any) -> Any:
    """Over the first axis. On a CPU, XLA would not fuse a short reduction."""
    return functools.reduce(operator.add, terms) if len(terms) <= 16 else terms.sum(0)


def read_cubic_coefficient(value: float) -> float:
    coefficient = real("cubic_coefficient", value)
    if not (math.isfinite(coefficient) and abs(coefficient) <= 3):
        raise ArgumentValueError(
            f"{arg('cubic_coefficient')} must be from -3 to 3, got {coefficient:g}; the usual "
            "values are -0.75 and -0.5"
        )
    return coefficient
