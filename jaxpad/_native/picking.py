"""Pick and place."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxpad._native import library
from jaxpad._plan.bins import Bins
from jaxpad._plan.regions import Anywhere, Regions
from jaxpad._plan.stencil import result_shape

_MOST_TAPS = 2**18  # The kernels list the offset of every tap.


def pick(x: jax.Array, numbers: jax.Array, *, regions: Sequence[Regions | Anywhere]) -> Any:
    if x.dtype.name not in (*library.FLOATS, "uint8", "int32"):
        return None
    return _call("pick", x, numbers, regions, numbers.shape)


def place(y: jax.Array, numbers: jax.Array, *, regions: Sequence[Regions | Anywhere]) -> Any:
    if y.dtype.name not in library.FLOATS:
        return None
    return _call("place", y, numbers, regions, result_shape(y.shape, regions, transposed=True))


def last_writers(numbers: jax.Array, *, regions: Sequence[Anywhere]) -> jax.Array | None:
    if len(regions) > library.RANK:
        return None
    grid = library.five_axes(numbers.shape, [r.axis for r in regions])
    result = jax.ShapeDtypeStruct(numbers.shape, numbers.dtype)
    positions = math.prod(r.length for r in regions)
    return library.call("last_writers", [numbers], [result], [grid, grid], positions)[0]


def _call(
    name: str,
    x: jax.Array,
    numbers: jax.Array,
    regions: Sequence[Regions | Anywhere],
    shape: tuple[int, ...],
) -> jax.Array | None:
    axes, described = [r.axis for r in regions], list(map(describe, regions))
    if len(regions) > library.RANK or math.prod(size for size, *_ in described) > _MOST_TAPS:
        return None
    shapes = [library.five_axes(each, axes) for each in (x.shape, numbers.shape, shape)]
    plan = [(1, 1, 1, 1, 0)] * (library.RANK - len(axes)) + described
    return library.call(name, [x, numbers], [jax.ShapeDtypeStruct(shape, x.dtype)], shapes, plan)[0]


def describe(r: Regions | Anywhere) -> tuple[int, ...]:
    """The fields of `Regions` in kernels.h."""
    if isinstance(r, Anywhere):
        return 0, 1, 0, 1, 0
    if isinstance(r, Bins):
        return r.size, 1, r.length, r.count, 0
    return r.size, r.dilation, r.stride, 1, r.before
