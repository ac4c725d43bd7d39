"""What one task of each convolution kernel costs. The constants are cycles for one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

# They were fitted to timings of many blockings of the benchmark's layers, on a Xeon and an EPYC.
_PRODUCT = 0.68
_NARROW = 1.5  # A tile that is one vector wide takes this much longer.
_WAIT = 1.8  # For a line of a panel to arrive.
_SUM = 1  # To store a result.
_SEGMENT, _TILE = 4, 11  # To start one.
_SCALE = 1.3  # A depthwise product.
_UNALIGNED, _LOAD = 1.1, 2.5  # A product in the planes, and a load from them.
_READ = 10  # From memory.
_PIECE = 1.3  # The vectors that it costs to skip the other channels of a pixel.
_RUN = 6.5  # To start on a channel's line, when channels are first.
_JUMP = 1000  # To start on a stretch of memory, which the CPU could not foresee.
_TURN = 8  # Between channels last and channels first.
_PACK, _START = 22, 25  # Weights from memory, and each run of them.
_POINT, _SPREAD = 10, 4.3  # Through one of Winograd's transforms: pixels, and weights.
_ADD = 6  # A part of a gradient to the others.
_LINE, _BOX = 150, 500  # For each of these, however short.
_CACHE, _SPILL = 200_000, 0.17  # Each doubling past so many floats slows a task by this share.
_UNEVEN = 0.16  # The tasks by which the last thread is late.


@dataclass(frozen=True)
class Axis:
    blocks: int
    size: int
    dilation: int
    step: int
    stride: int
    reach: int
    is_centred: bool  # Whether the padding puts each output in the middle of its window.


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
    columns_are_last: bool  # In the kernel's array.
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


def whole_job(job: Job, b: Blocking, cost: Cost, threads: int) -> Any:
    """The cycles from start to end."""
    lengths = zip([job.items, *(a.blocks for a in job.axes)], (b.items, b.depth, b.height, b.width))
    boxes = math.prod(np.ceil(whole / piece) for whole, piece in lengths)
    shares = job.stacks * np.ceil(job.groups / b.groups) * np.ceil(job.columns / b.columns)
    rounds = np.ceil(job.channels / b.channels)
    spill = 1 + _SPILL * np.log2(np.maximum(cost.floats / _CACHE, 1))
    box, weights = cost.box * spill + _BOX, cost.weights * spill
    if job.is_gradient:
        parts = np.minimum(b.parts, boxes)
        adding = (parts > 1) * _ADD * b.groups * b.channels * job.vectors(b.columns) * job.taps
        turns = np.ceil(shares * rounds * parts / threads) + _UNEVEN
        return turns * (np.ceil(boxes / parts) * box + weights + adding + _BOX)
    turns = np.ceil(shares * boxes / threads)
    packs = np.where(rounds > 1, turns * rounds, np.ceil(turns / boxes))
    return (turns + _UNEVEN) * rounds * box + packs * weights


def dense(job: Job, b: Blocking, _: Any) -> Cost:
    blocks = b.items * b.depth * b.height * b.width
    vectors = job.vectors(b.columns)
    terms = job.taps * b.channels
    (source, reading), (target, writing) = _grids(job, b, b.channels, b.columns)
    if job.is_gradient:
        work = _product(terms, blocks, vectors, 1, blocks / b.width, job.pairs)
    else:
        work = _product(blocks, terms, vectors, target / blocks, job.taps, job.pairs)
        writing = writing * b.channels / job.channels
    floats = source * b.channels + (terms + target) * vectors * job.lanes
    return Cost(work + reading + writing, _moving_weights(job, b), floats)


def winograd(job: Job, b: Blocking, forms: Sequence[Form]) -> Cost:
    chunks = [math.ceil(a.size / f.taps) for a, f in zip(job.axes, forms)]
    counts = [n / f.outputs for n, f in zip((b.depth, b.height, b.width), forms)]
    tiles = b.items * math.prod(counts)
    inputs = b.items * math.prod(
        n + (c - 1) * a.dilation for n, c, a in zip(counts, chunks, job.axes)
    )
    points = math.prod(f.outputs + f.taps - 1 for f in forms)
    channels = job.vectors(b.channels)
    vectors = job.vectors(b.columns)
    terms = math.prod(chunks) * b.channels
    (source, reading), (_, writing) = _grids(job, b, b.channels, b.columns)
    point = _POINT * (0.7 if forms[1] == DIRECT else 1)
    writing = writing + tiles * points * vectors * point
    if job.is_gradient:
        work = _product(terms, tiles, vectors, 2, 1, False)
    else:
        work = _product(tiles, terms, vectors, 1.5, math.prod(chunks), False)
        writing = writing * b.channels / job.channels
    reading = reading + inputs * points * channels * point
    floats = (
        points * (inputs * channels + (terms + tiles) * vectors) * job.lanes
        + source * b.channels / 2
    )
    packing = _moving_weights(job, b) + _SPREAD * points * terms * vectors
    return Cost(points * (work + 2 * _LINE) + reading + writing, packing, floats)


def depthwise(job: Job, b: Blocking, _: Any) -> Cost:
    blocks, vectors = b.items * b.depth * b.height * b.width, job.vectors(b.groups)
    (source, reading), (target, writing) = _grids(job, b, b.groups, b.groups)
    work = blocks * job.taps * vectors * _SCALE + target * 4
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
    each = np.maximum(_UNALIGNED, _LOAD / np.minimum(b.columns, 3 if job.is_gradient else 6))
    work = weights * length * each + phases * (columns * length * 2 + b.groups * _LINE)
    floats = 1.5 * (source * channels + target * columns)
    if job.is_gradient:
        return Cost(
            work + 4 * weights + reading + writing, 12 * weights, floats + weights * job.lanes
        )
    starting_tiles = (b.columns > 1) * b.groups * job.taps * length * 1.5
    return Cost(work + starting_tiles + reading + writing, 0, floats)


def _moving_weights(job: Job, b: Blocking) -> Any:
    runs, length = (b.channels, b.columns) if job.columns_are_last else (b.columns, b.channels)
    each = job.vectors(length) * (_PACK + _TURN * (not job.columns_are_last)) + _START
    return job.taps * (runs * each + _LINE)


def _product(rows: Any, terms: Any, vectors: Any, results: Any, segments: Any, pairs: bool) -> Any:
    """A narrow or a short tile waits for its loads. Each row has `results` sums to store."""
    each = np.maximum(
        rows * _PRODUCT * np.where(vectors == 1, _NARROW, np.where(vectors == 2, 1.1, 1)), _WAIT
    )
    tiles = np.ceil(rows * vectors / 20)
    each = each + _WAIT  # The panel comes from a far cache once.
    return (
        terms * vectors * each / (1 + pairs)
        + _SUM * rows * vectors * results
        + tiles * (_SEGMENT * segments + _TILE * results)
    )


def _grids(job: Job, b: Blocking, channels: Any, columns: Any, as_planes: bool = False) -> Any:
    """For the source and the target: the pixels of a box, and the cycles that they take to move."""
    counts = b.depth, b.height, b.width
    source = [(n - 1) * a.step + a.reach for n, a in zip(counts, job.axes)]
    target = [n * a.stride for n, a in zip(counts, job.axes)]
    return (
        _grid(job, b, source, channels, job.groups * job.channels, as_planes),
        _grid(job, b, target, columns, job.groups * job.columns, as_planes),
    )


def _grid(
    job: Job, b: Blocking, counts: Sequence[Any], some: Any, channels: int, as_planes: bool
) -> Any:
    lines, width = b.items * counts[0] * counts[1], counts[2]
    stretches = np.where(b.width < job.axes[2].blocks, lines, b.items * counts[0])
    if job.channels_first:  # Each channel is a run of its own, and a CPU follows only a few.
        each = _RUN * np.log2(some)
        if as_planes:  # With no period, the lines go straight into the planes.
            each = _LINE if any(a.step * a.stride > 1 for a in job.axes) else 2 * _RUN
            is_cut = (b.width < job.axes[2].blocks) | (b.height < job.axes[1].blocks)
            stretches = stretches * np.where(is_cut, some, 1)
        moving = some * (width / job.lanes * _READ + each)
    else:
        moving = (
            _READ * width * np.where(some == channels, some / job.lanes, job.vectors(some) + _PIECE)
        )
    if job.channels_first != as_planes:
        turned = np.where((some <= 6) & (some == channels), some, job.vectors(some) * job.lanes)
        moving = moving + _TURN * job.vectors(width) * turned
    return lines * width, lines * (moving + _LINE * (1 + as_planes)) + stretches * _JUMP
