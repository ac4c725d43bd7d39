"""The three convolutions, planned as passes in which every block of outputs has the same taps."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxpad._native import library
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.stencil import result_shape
from jaxpad._plan.window import Window

_MOST_PASSES = 512
# Phases that have fewer channels than this share a pass, even if that adds a block at the end.
_NARROW = 32


class Sweep(NamedTuple):
    """One axis of a pass. For block b, tap t and phase p:

    source[start + b·step + t·tap_step] · kernel[kernel_first + t·kernel_tap_step +
    p·kernel_phase_step] is a term of target[first + b·stride + p·phase_step].
    """

    blocks: int = 1
    start: int = 0
    step: int = 1
    taps: int = 1
    tap_step: int = 1
    first: int = 0
    stride: int = 1
    phases: int = 1
    phase_step: int = 1
    kernel_first: int = 0
    kernel_tap_step: int = 1
    kernel_phase_step: int = 1


def upsample(x: jax.Array, kernel: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(x, plan):
        return None
    features = plan.channels(kernel.shape)[1]
    windows = [_without_idle_stride(w) for w in plan.windows]
    sweeps = [_up_sweeps(w, features // plan.groups < _NARROW) for w in windows]
    if not 0 < math.prod(map(len, sweeps)) <= _MOST_PASSES:
        return None
    return _call(
        "correlate",
        (x, kernel),
        (*result_shape(x.shape, windows, transposed=True)[:-1], features),
        plan,
        sweeps,
        source_is_last=plan.transpose_kernel,
        has_gaps=any(w.size < w.stride or math.gcd(w.stride, w.dilation) > 1 for w in windows),
    )


def downsample(y: jax.Array, kernel: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(y, plan):
        return None
    shape = (*result_shape(y.shape, plan.windows)[:-1], plan.channels(kernel.shape)[0])
    options = {"source_is_last": not plan.transpose_kernel, "has_gaps": False}
    return _call("correlate", (y, kernel), shape, plan, _down_sweeps(plan), **options)


def kernel_gradient(x: jax.Array, y: jax.Array, *, plan: Convolution) -> jax.Array | None:
    if not _suits(x, plan):
        return None
    shape, is_last = plan.kernel_shape(x.shape[-1], y.shape[-1]), not plan.transpose_kernel
    return _call("kernel_gradient", (y, x), shape, plan, _down_sweeps(plan), source_is_last=is_last)


def _suits(x: jax.Array, plan: Convolution) -> bool:
    names_algorithm = isinstance(plan.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return x.dtype.name in library.FLOATS and len(plan.windows) <= library.RANK and not names_algorithm


def _down_sweeps(plan: Convolution) -> list[list[Sweep]]:
    return [[Sweep(w.count, -w.before, w.stride, w.size, w.dilation)] for w in plan.windows]


def _without_idle_stride(w: Window) -> Window:
    """A single window has any stride. One as wide as itself gives each output one tap."""
    is_idle = w.count == 1 and w.dilation == 1
    return replace(w, stride=w.extent).with_count(1) if is_idle else w


def _up_sweeps(w: Window, is_narrow: bool) -> list[Sweep]:
    """Tap p + m·period of input i lands in phase p of block i + m·lag."""
    common = math.gcd(w.stride, w.dilation)
    period, lag = w.stride // common, w.dilation // common
    groups: list[list[int]] = []  # The first phase, the number of phases and of taps, the blocks.
    for phase in range(min(w.size, period)):
        shift, taps = phase * w.dilation - w.before, ceil_div(w.size - phase, period)
        low, high = ceil_div(-shift, w.stride), ceil_div(w.length - shift, w.stride)
        if low >= high:
            continue
        if groups and (last := groups[-1])[0] + last[1] == phase and last[2] == taps:
            waste = last[4] - low - min(high - low, last[4] - last[3])
            if waste == 0 or (waste <= 2 and (is_narrow or high - low > 100)):
                last[1], last[3] = last[1] + 1, low
                continue
        groups.append([phase, 1, taps, low, high])
    return [
        Sweep(
            blocks=high - low,
            start=low - (taps - 1) * lag,
            taps=taps,
            tap_step=lag,
            first=low * w.stride + phase * w.dilation - w.before,
            stride=w.stride,
            phases=phases,
            phase_step=w.dilation,
            kernel_first=phase + (taps - 1) * period,
            kernel_tap_step=-period,
        )
        for phase, phases, taps, low, high in groups
    ]


def _call(
    name: str,
    arrays: tuple[jax.Array, jax.Array],
    shape: tuple[int, ...],
    plan: Convolution,
    sweeps: Sequence[Sequence[Sweep]],
    **options: Any,
) -> jax.Array:
    if not plan.transpose_kernel:  # That layout holds the window mirrored.
        sweeps = [[_mirrored(s, w.size) for s in axis] for axis, w in zip(sweeps, plan.windows)]
    missing = library.RANK - len(plan.windows)
    passes = np.array(list(itertools.product(*[[Sweep()]] * missing, *sweeps)), np.int64)

    def grid(shape: tuple[int, ...]) -> tuple[int, ...]:
        return library.five_axes(shape, [w.axis for w in plan.windows])

    def kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * missing + shape

    second, result = (kernel, grid) if name == "correlate" else (grid, kernel)
    return library.call(
        name,
        jax.ShapeDtypeStruct(result(shape), arrays[0].dtype),
        arrays[0].reshape(grid(arrays[0].shape)),
        arrays[1].reshape(second(arrays[1].shape)),
        passes=passes.ravel(),
        groups=np.int64(plan.groups),
        **options,
    ).reshape(shape)


def _mirrored(s: Sweep, size: int) -> Sweep:
    return s._replace(
        kernel_first=size - 1 - s.kernel_first,
        kernel_tap_step=-s.kernel_tap_step,
        kernel_phase_step=-1,
    )
