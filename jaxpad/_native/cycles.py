"""What one task of each convolution kernel costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxpad._native.rates import Rates

_ON_MATRICES = 8  # How many times faster AMX should make a product. It is not measured.


@dataclass(frozen=True)
class Axis:
    blocks: int
    size: int
    dilation: int
    step: int
    stride: int
    reach: int
    is_centred: bool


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
    matrix_unit: bool
    rates: Rates
    is_packed: bool = False  # Whether the weights can be packed once, for all calls.

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def speed(self) -> int:
        """That of the direct sum's products, beside those of floats."""
        return _ON_MATRICES if self.matrix_unit else 1 + self.pairs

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
    pairs: Any  # Whether bfloat16 is multiplied two to a lane,
    matrix_unit: Any  # and whether Intel's AMX does that.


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
    rates = job.rates
    lengths = zip([job.items, *(a.blocks for a in job.axes)], (b.items, b.depth, b.height, b.width))
    boxes = math.prod(np.ceil(whole / piece) for whole, piece in lengths)
    shares = job.stacks * np.ceil(job.groups / b.groups) * np.ceil(job.columns / b.columns)
    rounds = np.ceil(job.channels / b.channels)
    spill = 1 + rates.spill * np.log2(np.maximum(cost.floats / rates.cache, 1))
    box, weights = cost.box * spill + rates.box, cost.weights * spill
    if job.is_gradient:
        parts = np.minimum(b.parts, boxes)
        adding = (parts > 1) * rates.add * b.groups * b.channels * job.vectors(b.columns) * job.taps
        turns = np.ceil(shares * rounds * parts / threads) + rates.uneven
        return turns * (np.ceil(boxes / parts) * box + weights + adding + rates.box)
    turns = np.ceil(shares * boxes / threads)
    packs = np.where(rounds > 1, turns * rounds, np.ceil(turns / boxes))
    return (turns + rates.uneven) * rounds * box + packs * weights


def dense(job: Job, b: Blocking, _: Any) -> Cost:
    blocks = b.items * b.depth * b.height * b.width
    vectors = job.vectors(b.columns)
    terms = job.taps * b.channels
    (source, reading), (target, writing) = _grids(job, b, b.channels, b.columns)
    if job.is_gradient:
        work = _product(job.rates, terms, blocks, vectors, 1, blocks / b.width, job.speed)
    else:
        work = _product(job.rates, blocks, terms, vectors, target / blocks, job.taps, job.speed)
        writing = writing + (b.columns < job.lanes) * target * job.rates.tail
        writing = writing * b.channels / job.channels
    floats = source * b.channels + (terms + target) * vectors * job.lanes
    packing = job.rates.fetch * terms * vectors if job.is_packed else _moving_weights(job, b)
    return Cost(work + reading + writing, packing, floats)


def winograd(job: Job, b: Blocking, forms: Sequence[Form]) -> Cost:
    rates = job.rates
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
    point = rates.point * (0.7 if forms[1] == DIRECT else 1)
    writing = writing + tiles * points * vectors * point
    if job.is_gradient:
        work = _product(job.rates, terms, tiles, vectors, 2, 1, 1)
    else:
        work = _product(job.rates, tiles, terms, vectors, 1.5, math.prod(chunks), 1)
        writing = writing * b.channels / job.channels
    reading = reading + inputs * points * channels * point
    floats = (
        points * (inputs * channels + (terms + tiles) * vectors) * job.lanes
        + source * b.channels / 2
    )
    packing = _moving_weights(job, b) + rates.spread * points * terms * vectors
    if job.is_packed:
        packing = rates.fetch * points * terms * vectors
    return Cost(points * (work + 2 * rates.line) + reading + writing, packing, floats)


def depthwise(job: Job, b: Blocking, _: Any) -> Cost:
    rates = job.rates
    blocks, vectors = b.items * b.depth * b.height * b.width, job.vectors(b.groups)
    (source, reading), (target, writing) = _grids(job, b, b.groups, b.groups)
    work = blocks * job.taps * vectors * rates.scale + target * 4
    work = work + (b.groups < job.lanes) * (source + target) * rates.tail
    return Cost(
        work + reading + writing,
        job.taps * (vectors + rates.line),
        (source + target) * vectors * job.lanes * 2,
    )


def planes(job: Job, b: Blocking, _: Any) -> Cost:
    rates = job.rates
    counts = b.depth, b.height, b.width
    depth, height, width = (n + (a.reach - 1) // a.step for n, a in zip(counts, job.axes))
    length = job.vectors(
        ((b.items * depth - depth + b.depth - 1) * height + b.height - 1) * width + b.width
    )
    channels, columns = b.groups * b.channels, b.groups * b.columns
    (source, reading), (target, writing) = _grids(job, b, channels, columns, as_planes=True)
    phases, weights = math.prod(a.stride for a in job.axes), channels * job.taps * b.columns
    # An unaligned vector is loaded once for every few columns.
    each = np.maximum(
        rates.unaligned, rates.load / np.minimum(b.columns, 3 if job.is_gradient else 6)
    )
    work = weights * length * each + phases * (columns * length * 2 + b.groups * rates.line)
    floats = 1.5 * (source * channels + target * columns)
    if job.is_gradient:
        return Cost(
            work + 4 * weights + reading + writing, 12 * weights, floats + weights * job.lanes
        )
    starting_tiles = (b.columns > 1) * b.groups * job.taps * length * 1.5
    return Cost(work + starting_tiles + reading + writing, 0, floats)


def _moving_weights(job: Job, b: Blocking) -> Any:
    rates = job.rates
    runs, length = (b.channels, b.columns) if job.columns_are_last else (b.columns, b.channels)
    each = (
        job.vectors(length) * (rates.pack + rates.turn * (not job.columns_are_last)) + rates.start
    )
    return job.taps * (runs * each + rates.line)


def _product(
    rates: Rates, rows: Any, terms: Any, vectors: Any, results: Any, segments: Any, speed: int
) -> Any:
    """A narrow or a short tile waits for its loads. Each row has `results` sums to store."""
    each = np.maximum(
        rows * rates.product * np.where(vectors == 1, rates.narrow, np.where(vectors == 2, 1.1, 1)),
        rates.wait,
    )
    tiles = np.ceil(rows * vectors / 20)
    each = each + rates.wait  # The panel comes from a far cache once.
    return (
        terms * vectors * each / speed
        + rates.sum * rows * vectors * results
        + tiles * (rates.segment * segments + rates.tile * results)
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
    rates = job.rates
    lines, width = b.items * counts[0] * counts[1], counts[2]
    stretches = np.where(b.width < job.axes[2].blocks, lines, b.items * counts[0])
    if job.channels_first:  # Each channel is a run of its own, and a CPU follows only a few.
        each = rates.run * np.log2(some)
        if as_planes:  # With no period, the lines go straight into the planes.
            each = rates.line if any(a.step * a.stride > 1 for a in job.axes) else 2 * rates.run
            is_cut = (b.width < job.axes[2].blocks) | (b.height < job.axes[1].blocks)
            stretches = stretches * np.where(is_cut, some, 1)
        moving = some * (width / job.lanes * rates.read + each)
    else:
        moving = (
            rates.read
            * width
            * np.where(some == channels, some / job.lanes, job.vectors(some) + rates.piece)
        )
    if job.channels_first != as_planes:
        turned = np.where((some <= 6) & (some == channels), some, job.vectors(some) * job.lanes)
        moving = moving + rates.turn * job.vectors(width) * turned
    return lines * width, lines * (moving + rates.line * (1 + as_planes)) + stretches * rates.jump
