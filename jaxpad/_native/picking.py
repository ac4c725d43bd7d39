"""Pick and place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxpad._native import seam
from jaxpad._plan.bins import Bins
from jaxpad._plan.regions import Anywhere, Regions
from jaxpad._plan.stencil import result_shape

_MOST_TAPS = 2**18  # The kernels list the offset of every tap.


class Described(NamedTuple):
    """`Regions` in kernels.h."""

    size: int
    dilation: int = 1
    numerator: int = 1
    denominator: int = 1
    before: int = 0


def pick(x: jax.Array, numbers: jax.Array, *, regions: Sequence[Regions | Anywhere]) -> Any:
    if x.dtype.name not in (*seam.FLOATS, "uint8", "int32"):
        return None
    return _call("pick", x, numbers, regions, numbers.shape)


def place(y: jax.Array, numbers: jax.Array, *, regions: Sequence[Regions | Anywhere]) -> Any:
    if y.dtype.name not in seam.FLOATS:
        return None
    return _call("place", y, numbers, regions, result_shape(y.shape, regions, transposed=True))


def last_writers(numbers: jax.Array, *, regions: Sequence[Anywhere]) -> jax.Array | None:
    if len(regions) > seam.RANK:
        return None
    grid, positions = (
        seam.grid(numbers, [r.axis for r in regions]),
        math.prod(r.length for r in regions),
    )
    return seam.call("last_writers", {"numbers": grid}, {"y": grid}, positions=positions)[0]


def _call(
    name: str,
    x: jax.Array,
    numbers: jax.Array,
    regions: Sequence[Regions | Anywhere],
    shape: tuple[int, ...],
) -> jax.Array | None:
    axes, described = [r.axis for r in regions], list(map(describe, regions))
    if len(regions) > seam.RANK or math.prod(d.size for d in described) > _MOST_TAPS:
        return None
    arguments = {"x": seam.grid(x, axes), "numbers": seam.grid(numbers, axes)}
    result = seam.grid(jax.ShapeDtypeStruct(shape, x.dtype), axes)
    return seam.call(
        name, arguments, {"y": result}, regions=seam.per_axis(described, Described(1))
    )[0]


def describe(r: Regions | Anywhere) -> Described:
    if isinstance(r, Anywhere):
        return Described(0, numerator=0)
    if isinstance(r, Bins):
        return Described(r.size, numerator=r.length, denominator=r.count)
    return Described(r.size, r.dilation, r.stride, before=r.before)
