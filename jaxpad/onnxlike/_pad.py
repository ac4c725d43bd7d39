"""ONNX's Pad."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad.onnxlike._conventions import (
    Text,
    changed_span,
    is_given,
    operator,
    option,
    read_axes,
    read_pads,
)


@operator(x="data", value="constant_value")
def Pad(
    data: ArrayLike,
    pads: Any,
    constant_value: Any = None,
    axes: Any = None,
    *,
    mode: Text = "constant",
    value: float = 0,
) -> jax.Array:
    """Negative `pads` crop before the others pad. `value` is the attribute of opsets 2 to 10."""
    x, mode = as_array("x", data), option("mode", mode, ("constant", "reflect", "edge", "wrap"))
    axes = read_axes(axes, x.ndim)
    given = dict(zip(axes, read_pads(pads, len(axes), minimum=-MAX_LENGTH)))
    amounts = np.array([given.get(axis, (0, 0)) for axis in range(x.ndim)])
    if not amounts.any():
        return x
    fill: Any = constant_value if is_given(constant_value) else value
    fill = fill[0] if np.shape(fill) == (1,) else fill
    amounts = amounts[changed_span([bool(pair.any()) for pair in amounts]).start :]
    first = bool(amounts[-1].any())
    amounts = amounts if first else amounts[:-1]
    if mode != "constant" and amounts.min() < 0:
        x, amounts = jaxpad.pad(x, amounts.clip(max=0), channels_first=first), amounts.clip(min=0)
    return jaxpad.pad(x, amounts, mode=mode, value=fill, channels_first=first)
