"""A convolution as passes, in each of which every block of outputs has the same taps."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxpad._native import library
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.window import Window

_MOST_PASSES = 4096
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


Passes = list[tuple[Sweep, ...]]


def up(plan: Convolution, features: int) -> tuple[bool, Passes] | None:
    """Whether the passes leave gaps in the fine grid, and the passes, unless there are too many."""
    windows = [_without_idle_stride(w) for w in plan.windows]
    sweeps = [_up_sweeps(w, features // plan.groups < _NARROW) for w in windows]
    if not 0 < math.prod(map(len, sweeps)) <= _MOST_PASSES:
        return None
    has_gaps = any(w.size < w.stride or math.gcd(w.stride, w.dilation) > 1 for w in windows)
    return has_gaps, _combine(sweeps, plan)


def down(plan: Convolution) -> Passes:
    sweeps = [[Sweep(w.count, -w.before, w.stride, w.size, w.dilation)] for w in plan.windows]
    return _combine(sweeps, plan)


def _combine(sweeps: Sequence[Sequence[Sweep]], plan: Convolution) -> Passes:
    if not plan.transpose_kernel:  # That layout holds the window mirrored.
        sweeps = [[_mirrored(s, w.size) for s in axis] for axis, w in zip(sweeps, plan.windows)]
    return list(itertools.product(*[[Sweep()]] * (library.RANK - len(sweeps)), *sweeps))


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


def _mirrored(s: Sweep, size: int) -> Sweep:
    return s._replace(
        kernel_first=size - 1 - s.kernel_first,
        kernel_tap_step=-s.kernel_tap_step,
        kernel_phase_step=-1,
    )
