"""Chooses a convolution's kernel, and how much one task takes on, by estimating their cycles.

kernels/job.h explains blocks, phases, channels and columns. The choice follows from the shapes
alone, and so do the sums: results do not depend on the number of threads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxpad._native import cycles
from jaxpad._native.cycles import DIRECT, Axis, Blocking, Form, Job
from jaxpad._plan.lengths import ceil_div

__all__ = ["Axis", "Job", "choose"]

_CACHE = 150_000  # The floats that a task can go over several times, at little cost.
_MOST_FLOATS = 2**22
_TASK = 2000  # The cycles that it takes to start one.
# A choice should suit a few cores best, and still keep many busy.
_MACHINES = {2: 1, 16: 0.12, 64: 0.05}


class Choice(NamedTuple):
    cycles: float
    kernel: str
    blocking: Blocking
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class _Candidate:
    kernel: str
    estimate: Callable[..., cycles.Cost]
    shares: Sequence[tuple[int, int, int]]  # The groups, the channels and the columns.
    forms: tuple[Form, ...] = (DIRECT,) * 3


@functools.lru_cache(maxsize=1024)
def choose(job: Job) -> Choice | None:
    """None if every task would be too large, as under a very wide dilation."""
    return min(choices(job), default=None)


def choices(job: Job) -> list[Choice]:
    """The best blocking for each kernel, and each of its forms, that can do the job."""
    best = (_best_blocking(job, candidate) for candidate in _candidates(job))
    return [choice for choice in best if math.isfinite(choice.cycles)]


def _candidates(job: Job) -> Iterator[_Candidate]:
    channels, columns = (_pieces(n, job.lanes, 1024) for n in (job.channels, job.columns))
    matrices = [(1, a, b) for a in channels for b in columns]
    yield _Candidate("dense", cycles.dense, matrices)
    if job.channels == job.columns == 1:
        groups = _pieces(job.groups, job.lanes, 2048)
        yield _Candidate("depthwise", cycles.depthwise, [(n, 1, 1) for n in groups])
    if job.channels * job.columns <= 4096:
        shares = [(n, job.channels, job.columns) for n in _pieces(job.groups, 1, 64)]
        parts = channels if job.is_gradient else [job.channels]
        yield _Candidate(
            "planes", cycles.planes, shares + [(1, a, b) for a in parts for b in columns]
        )
    if not job.is_exact and all(a.step == a.stride == 1 for a in job.axes) and job.channels > 4:
        for forms in itertools.product([DIRECT], *map(_forms, job.axes[1:])):
            # Rounding errors multiply, so the longest form goes only with a direct axis.
            if any(f != DIRECT for f in forms) and (Form(4, 4) not in forms or forms[1] == DIRECT):
                yield _Candidate("winograd", cycles.winograd, matrices, forms)


def _forms(axis: Axis) -> list[Form]:
    short = {
        1: [DIRECT],
        2: [Form(3, 2)],
        3: [Form(2, 3), Form(4, 3)],
        4: [Form(3, 4)],
        5: [Form(2, 5)],
    }
    return short.get(axis.size, []) + [DIRECT, Form(4, 4)] * (axis.size >= 4)


def _pieces(total: int, unit: int, most: int, growth: float = 2) -> list[int]:
    """Sizes that cut `total` into nearly equal pieces. They are multiples of `unit`, or all of it."""
    units = ceil_div(total, unit)
    counts = {round(growth**power) for power in range(int(math.log(units, growth)) + 2)}
    sizes = sorted({min(ceil_div(units, count) * unit, total) for count in counts})
    return [size for size in sizes if size <= most] or sizes[:1]


def _boxes(job: Job, forms: Sequence[Form]) -> list[tuple[int, ...]]:
    units = [f.outputs * a.dilation if f != DIRECT else 1 for a, f in zip(job.axes, forms)]
    whole = [ceil_div(a.blocks, unit) * unit for a, unit in zip(job.axes, units)]
    growth = 2 if min(whole) > 1 else 1.42
    lengths = [_pieces(n, unit, 2**15, growth) for n, unit in zip(whole, units)]
    lengths[2] = lengths[2][-6:] if whole[1] > 1 else lengths[2]
    boxes = [(1, *box) for box in itertools.product(*lengths)]
    return boxes + [(n, *whole) for n in _pieces(job.items, 1, 2**12, growth)[1:]]


def _best_blocking(job: Job, candidate: _Candidate) -> Choice:
    # Every combination at once: boxes along the first axis, shares the second, and parts the third.
    box = np.array(_boxes(job, candidate.forms), float).T[:, :, None, None]
    share = np.array(candidate.shares, float).T[:, None, :, None]
    boxes = math.prod(
        np.ceil(n / b) for n, b in zip([job.items, *(a.blocks for a in job.axes)], box)
    )
    cuts = [np.ceil(n / piece) for n, piece in zip((job.groups, job.channels, job.columns), share)]
    parts = np.minimum(boxes, [1, 2, 4, 8, 16, 32, 64] if job.is_gradient else [1])
    task: Any = Blocking(*box, *share, parts, job.pairs)  # type: ignore[call-arg]
    cost = candidate.estimate(job, task, candidate.forms)
    spill = 1 + 0.2 * np.log2(np.maximum(cost.floats / _CACHE, 1))

    total: Any = 0
    for threads, weight in _MACHINES.items():
        if job.is_gradient:
            weights = math.prod(share) * job.taps / job.lanes
            each = (
                np.ceil(boxes / parts) * (cost.box * spill + _TASK / 4)
                + cost.weights
                + (parts > 1) * 8 * weights
            )
            total += (
                weight
                * (np.ceil(job.stacks * math.prod(cuts) * parts / threads) + 0.2)
                * (each + _TASK)
            )
        else:
            turns = np.ceil(job.stacks * cuts[0] * cuts[2] * boxes / threads) + 0.2
            packs = np.where(cuts[1] > 1, turns * cuts[1], np.ceil(turns / boxes - 0.2))
            total += weight * (turns * cuts[1] * (cost.box * spill + _TASK) + packs * cost.weights)
    total = np.where(cost.floats > _MOST_FLOATS, np.inf, total)
    best = np.unravel_index(total.argmin(), total.shape)
    chosen = (int(np.broadcast_to(field, total.shape)[best]) for field in task)
    return Choice(float(total[best]), candidate.kernel, Blocking(*chosen), candidate.forms)
