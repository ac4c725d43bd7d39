"""Plans the sums over a grid's positions, which XLA makes slowly when the channels are last."""

import math

import jax

from jaxpad._native import seam

_FEWEST_POSITIONS = 8  # With fewer, the sums are nearly as large as the grid.


def channel_sums(x: jax.Array, *, axis: int, stacks: int) -> jax.Array | None:
    if x.dtype.name not in seam.FLOATS or axis != -1:
        return None
    sums = jax.ShapeDtypeStruct((*x.shape[:stacks], x.shape[-1]), x.dtype)
    rows = _rows(x, stacks, x.ndim - 1)
    return seam.call("channel_sums", {"x": rows}, {"sums": seam.flat(sums)})[0]


def moments(
    weights: jax.Array, x: jax.Array, centre: jax.Array, *, axes: tuple[int, ...]
) -> list[jax.Array] | None:
    if x.size < _FEWEST_POSITIONS * centre.size:
        return None
    rows, sums = _rows(x, axes[0], axes[-1] + 1), seam.flat(centre)
    arguments = {"weights": seam.flat(weights), "x": rows, "centres": sums}
    return seam.call("moments", arguments, {"sums": sums, "products": sums})


def _rows(x: jax.Array, start: int, stop: int) -> seam.Buffer:
    """The axes from `start` up to `stop` are summed."""
    runs, positions = math.prod(x.shape[:start]), math.prod(x.shape[start:stop])
    return seam.Buffer(x, (runs, 1, 1, positions, math.prod(x.shape[stop:])))
