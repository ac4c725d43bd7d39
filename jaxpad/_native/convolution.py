"""The three convolutions. Vectors run along the channels or, if those are few, along the rows."""

import math
from typing import Any

import jax
from jax import lax

from jaxpad._arrays.axes import add_along
from jaxpad._native import library, passes
from jaxpad._plan.convolution import Convolution


def _plain(run: Any) -> Any:
    def call(a: jax.Array, b: jax.Array, sizes: Any, bias: Any, plan: Convolution) -> Any:
        y = None if plan.stacks or plan.is_ragged or plan.inner != plan else run(a, b, plan=plan)
        return y if y is None or bias is None else add_along(y, bias, plan.layout(()).channel_axis)

    return call


@_plain
def upsample(x: jax.Array, kernel: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(x, plan):
        return None
    shape = plan.grid_shape(x.shape, kernel.shape, is_fine=True)
    weights = plan.groups, plan.transpose_kernel
    if _is_narrow(plan, kernel.shape):
        return _call("narrow_correlate", x, kernel, shape, plan, weights, _geometry(plan, True))
    work = passes.up(plan, plan.channels(kernel.shape)[1])
    return work and _call("correlate", x, kernel, shape, plan, weights, work)


@_plain
def downsample(y: jax.Array, kernel: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(y, plan):
        return None
    shape = plan.grid_shape(y.shape, kernel.shape, is_fine=False)
    weights = plan.groups, not plan.transpose_kernel
    if _is_narrow(plan, kernel.shape):
        return _call("narrow_correlate", y, kernel, shape, plan, weights, _geometry(plan, False))
    return _call("correlate", y, kernel, shape, plan, weights, False, passes.down(plan))


@_plain
def kernel_gradient(x: jax.Array, y: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(x, plan):
        return None
    shape, weights = plan.kernel_shape(x.shape, y.shape), (plan.groups, not plan.transpose_kernel)
    if _is_narrow(plan, shape):
        return _call("narrow_kernel_gradient", y, x, shape, plan, weights, _geometry(plan, False))
    return _call("kernel_gradient", y, x, shape, plan, weights, passes.down(plan))


def _suits(x: jax.Array, plan: Convolution) -> bool:
    names_algorithm = isinstance(plan.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    is_served = x.dtype.name in library.FLOATS and len(plan.windows) <= library.RANK
    return is_served and not names_algorithm


def _is_narrow(plan: Convolution, kernel_shape: tuple[int, ...]) -> bool:
    windows = plan.windows
    if plan.groups > 1 and not plan.channels_first:
        return False
    coarse, fine = (channels // plan.groups for channels in plan.channels(kernel_shape))
    has_few_channels = coarse * fine <= (1024 if plan.channels_first else 256)
    planes = coarse + fine * math.prod(w.stride for w in windows)
    # Vectors run on through the margin of each row, and the planes of one channel are little work.
    waste = math.prod(1 + (w.extent - 1) // w.stride / min(w.count, 64) for w in windows)
    is_long = math.prod(w.count for w in windows) >= (48 if coarse * fine > 1 else 240)
    return has_few_channels and is_long and planes <= 512 and waste <= 2.5


def _geometry(plan: Convolution, upsamples: bool) -> Any:
    """The fields of `Geometry` in kernels.h."""
    windows = [(w.stride, w.dilation, w.before) for w in plan.windows]
    windows = [(1, 1, 0)] * (library.RANK - len(windows)) + windows
    return windows, upsamples, not plan.transpose_kernel, plan.channels_first


def _call(
    name: str, a: jax.Array, b: jax.Array, shape: tuple[int, ...], plan: Convolution, *numbers: Any
) -> jax.Array:
    """Of `b` and the result, which has `shape`, one is a grid and the other the kernel."""
    ones = (1,) * (library.RANK - len(plan.windows))

    def five_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
        layout = plan.layout(shape)
        return math.prod(layout.batch), *ones, *layout.spatial, layout.channels

    def turned(grid: jax.Array, to_last: bool) -> jax.Array:
        """The channels move in memory. Only the kernels see it, so the shape can stay."""
        items, *spatial, channels = five_axes(grid.shape)
        if not plan.channels_first or name.startswith("narrow") or channels == 1:
            return grid
        last, first = (items, *spatial, channels), (items, 1, 1, channels, math.prod(spatial))
        result = jax.ShapeDtypeStruct(grid.shape, grid.dtype)
        return library.call("turn", [grid], [result], [first, last] if to_last else [last, first])[
            0
        ]

    results = [jax.ShapeDtypeStruct(shape, a.dtype)]
    if name.endswith("correlate"):
        shapes = five_axes(a.shape), ones + b.shape, five_axes(shape)
        return turned(library.call(name, [turned(a, True), b], results, shapes, numbers)[0], False)
    shapes = five_axes(a.shape), five_axes(b.shape), ones + shape
    return library.call(name, [turned(a, True), turned(b, True)], results, shapes, numbers)[0]
