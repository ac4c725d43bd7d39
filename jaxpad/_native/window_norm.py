"""The Euclidean norm of short windows, where there are channels to fill the vectors."""

import math
from collections.abc import Sequence

import jax

from jaxpad._native import seam
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window

_FEWEST_CHANNELS, _MOST_TAPS, _LONGEST_AXIS = 8, 128, 2**16


def window_norm(x: jax.Array, *, windows: Sequence[Window], p: float) -> jax.Array | None:
    if not _suits(x, windows, p):
        return None
    axes, norms = (
        [w.axis for w in windows],
        jax.ShapeDtypeStruct(result_shape(x.shape, windows), x.dtype),
    )
    arguments, results = {"x": seam.grid(x, axes)}, {"norms": seam.grid(norms, axes)}
    return seam.call("window_norm", arguments, results, windows=seam.windows(windows))[0]


def norm_slopes(
    tangent: jax.Array,
    x: jax.Array,
    norms: jax.Array,
    *,
    windows: Sequence[Window],
    p: float,
    transposed: bool,
) -> jax.Array | None:
    if not (transposed and _suits(x, windows, p)):
        return None
    given = {"cotangent": tangent, "x": x, "norms": norms}
    arguments = {key: seam.grid(array, [w.axis for w in windows]) for key, array in given.items()}
    return seam.call(
        "norm_gradient", arguments, {"y": arguments["x"]}, windows=seam.windows(windows)
    )[0]


def _suits(x: jax.Array, windows: Sequence[Window], p: float) -> bool:
    has_channels = windows[-1].axis == -2 and x.shape[-1] >= _FEWEST_CHANNELS
    is_short = (
        math.prod(w.size for w in windows) <= _MOST_TAPS
        and max(w.length for w in windows) <= _LONGEST_AXIS
    )
    return (
        p == 2 and x.dtype == "float32" and len(windows) <= seam.RANK and has_channels and is_short
    )
