"""What one task of each convolution kernel costs. The constants are cycles for one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_PRODUCT = 0.56
_READ = 7  # From memory.
_TURN = 6  # Between channels last and channels first.
_PACK = 9
_POINT = 3.5  # Through one of Winograd's transforms.
_LINE = 60  # For each line that is copied, however short.


@dataclass(frozen=True)
class Axis:
    blocks: int
    size: int
    dilation: int
    step: int
    stride: int
    reach: int


@dataclass(frozen=True, kw_only=True)
class Job:
    axes: tuple[Axis, ...]
    items: int  # In each stack.
    stacks: int
    groups: int
    channels: int
    columns: int
    lanes: int
    is_gradient: bool
    is_exact: bool  # Whether only the direct sum will do.
    channels_first: bool
    pairs: bool

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def vectors(self, floats: Any) -> Any:
        return np.ceil(floats / self.lanes)


class Blocking(NamedTuple):
    """What one task takes on. While one is being chosen, the fields are arrays of options."""

    items: Any
    depth: Any  # This and the next two count blocks.
    height: Any
    width: Any
    groups: Any
    channels: Any
    columns: Any
    parts: Any  # A kernel's gradient is summed in this many parts.
    pairs: Any  # Whether bfloat16 is multiplied two to a lane.


class Form(NamedTuple):
    """Winograd's form for one axis makes `outputs` results of `taps` taps at once."""

    outputs: int
    taps: int


DIRECT = Form(1, 1)


class Cost(NamedTuple):
    box: Any  # The cycles for a box and a share.
    weights: Any  # Those to pack a share of the weights, or to store it.
    floats: Any  # The memory that it goes over.


def dense(job: Job, b: Blocking, _: Any) -> Cost:
    blocks, vectors, terms = (
        b.items * b.depth * b.height * b.width,
        job.vectors(b.columns),
        job.taps * b.channels,
    )
    (source, reading), (target, writing) = _grids(job, b, b.channels, b.columns)
    if job.is_gradient:
        work = _product(terms, blocks, vectors, np.ceil(blocks / 96), blocks / b.width, job.pairs)
    else:
        work = _product(blocks, terms, vectors, target / blocks, job.taps, job.pairs)
        writing = writing * b.channels / job.channels
    floats = source * b.channels + (terms + target) * vectors * job.lanes
    return Cost(work + reading + writing, _PACK * terms * vectors + _LINE * job.taps, floats)


def winograd(job: Job, b: Blocking, forms: Sequence[Form]) -> Cost:
    chunks = [math.ceil(a.size / f.taps) for a, f in zip(job.axes, forms)]
    counts = [n / f.outputs for n, f in zip((b.depth, b.height, b.width), forms)]
    tiles = b.items * math.prod(counts)
    inputs = b.items * math.prod(
        n + (c - 1) * a.dilation for n, c, a in zip(counts, chunks, job.axes)
    )
    points = math.prod(f.outputs + f.taps - 1 for f in forms)
    channels, vectors, terms = (
        job.vectors(b.channels),
        job.vectors(b.columns),
        math.prod(chunks) * b.channels,
    )
    (source, reading), (target, writing) = _grids(job, b, b.channels, b.columns)
    point = _POINT * (0.7 if forms[1] == DIRECT else 1)
    writing = writing + tiles * (points * vectors * point + _LINE)
    if job.is_gradient:
        work = _product(terms, tiles, vectors, 2, 1, False)
    else:
        work = _product(tiles, terms, vectors, 1.5, math.prod(chunks), False)
        writing = writing * b.channels / job.channels
    reading = reading + inputs * (points * channels * point + _LINE)
    floats = (
        points * (inputs * channels + (terms + tiles) * vectors) * job.lanes
        + source * b.channels / 2
    )
    packing = (_PACK * job.taps * b.channels + _POINT * points * terms) * vectors
    return Cost(points * (work + 2 * _LINE) + reading + writing, packing, floats)


def depthwise(job: Job, b: Blocking, _: Any) -> Cost:
    blocks, vectors = b.items * b.depth * b.height * b.width, job.vectors(b.groups)
    (source, reading), (target, writing) = _grids(job, b, b.groups, b.groups)
    work = blocks * job.taps * vectors * 0.8 + target * 4
    return Cost(
        work + reading + writing,
        job.taps * (vectors + _LINE),
        (source + target) * vectors * job.lanes * 2,
    )


def planes(job: Job, b: Blocking, _: Any) -> Cost:
    counts = b.depth, b.height, b.width
    depth, height, width = (n + (a.reach - 1) // a.step for n, a in zip(counts, job.axes))
    length = job.vectors(
        ((b.items * depth - depth + b.depth - 1) * height + b.height - 1) * width + b.width
    )
    channels, columns = b.groups * b.channels, b.groups * b.columns
    (source, reading), (target, writing) = _grids(job, b, channels, columns, as_planes=True)
    phases, weights = math.prod(a.stride for a in job.axes), channels * job.taps * b.columns
    # An unaligned vector is loaded once for every few columns.
    each = np.maximum(_PRODUCT * 1.15, 1.5 / np.minimum(b.columns, 3 if job.is_gradient else 6))
    work = weights * length * each + phases * (columns * length * 2 + b.groups * _LINE)
    floats = 1.5 * (source * channels + target * columns)
    if job.is_gradient:
        return Cost(
            work + 4 * weights + reading + writing, 12 * weights, floats + weights * job.lanes
        )
    return Cost(work + b.groups * job.taps * length * 1.5 + reading + writing, 0, floats)


def _product(rows: Any, terms: Any, vectors: Any, results: Any, segments: Any, pairs: bool) -> Any:
    """A narrow or a short tile waits for its loads. Each row has `results` sums to store."""
    each = np.maximum(
        rows * _PRODUCT * np.where(vectors == 1, 1.3, np.where(vectors == 2, 1.1, 1)), 2
    )
    tiles = np.ceil(rows * vectors / 20)
    return (
        terms * vectors * each / (1 + pairs)
        + 2.5 * rows * vectors * results
        + tiles * (5 * segments + 25 * results)
    )


def _grids(job: Job, b: Blocking, channels: Any, columns: Any, as_planes: bool = False) -> Any:
    """For the source and the target: the pixels of a box, and the cycles that they take to move."""
    counts = b.depth, b.height, b.width
    source = [(n - 1) * a.step + a.reach for n, a in zip(counts, job.axes)]
    target = [n * a.stride for n, a in zip(counts, job.axes)]
    return (
        _grid(job, b.items, source, channels, job.groups * job.channels, as_planes),
        _grid(job, b.items, target, columns, job.groups * job.columns, as_planes),
    )


def _grid(
    job: Job, items: Any, counts: Sequence[Any], some: Any, channels: int, as_planes: bool
) -> Any:
    lines, width = items * counts[0] * counts[1], counts[2]
    if job.channels_first:
        # A short run of memory starts slowly, and every channel has one.
        moving = some * (width / job.lanes * _READ + (_LINE if as_planes else 6))
    else:
        moving = _READ * width * np.where(some == channels, some / job.lanes, job.vectors(some) + 1)
    if job.channels_first != as_planes:
        turned = np.where((some <= 6) & (some == channels), some, job.vectors(some) * job.lanes)
        moving = moving + _TURN * job.vectors(width) * turned
    return lines * width, lines * (moving + _LINE * (1 + as_planes))
