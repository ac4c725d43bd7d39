"""Chooses a convolution's kernel, and how much one task takes on, by estimating their cycles.

kernels/job.h explains blocks, phases, channels and columns. The choice follows from the shapes
alone, and so do the sums: results do not depend on the number of threads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxpad._native import cycles
from jaxpad._native.cycles import DIRECT, Axis, Blocking, Form, Job
from jaxpad._plan.lengths import ceil_div

__all__ = ["Axis", "Job", "choose"]

_MOST_FLOATS = 2**22
_MOST_PARTIAL_SUMS = 2**20  # The floats of a gradient's parts, which the calling thread keeps.
# A choice should suit a few cores best, and still keep many busy.
_MACHINES = {2: 1, 16: 0.12, 64: 0.05}


_LONG = Form(4, 4)  # It takes any window in chunks. On two axes it would round too much.
_FORMS = {3: [Form(2, 3), Form(4, 3)], 5: [Form(2, 5), _LONG]}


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
        _, height, width = job.axes
        for form in _FORMS.get(width.size, [_LONG] * (width.size > 3)):
            if not _is_safe(form, width, job):
                continue
            yield _Candidate("winograd", cycles.winograd, matrices, (DIRECT, DIRECT, form))
            if height.size == width.size and form != _LONG and _is_safe(form, height, job):
                yield _Candidate("winograd", cycles.winograd, matrices, (DIRECT, form, form))


def _is_safe(form: Form, axis: Axis, job: Job) -> bool:
    """A layer that is not centred may be causal, so no later input may change an output's rounding.

    Only the forms with two outputs make each from its own window alone, and not in the gradient.
    """
    return axis.is_centred or (form.outputs == 2 and not job.is_gradient)


def _pieces(total: int, unit: int, most: int, growth: float = 2) -> list[int]:
    """Sizes that cut `total` nearly evenly. They are multiples of `unit`, or all of it."""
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
    weights = job.stacks * job.groups * job.channels * job.columns * job.taps
    most_parts = max(_MOST_PARTIAL_SUMS // weights, 1) if job.is_gradient else 1
    parts = np.array([n for n in (1, 2, 4, 8, 16, 32, 64) if n <= most_parts])
    options = Blocking._make([*box, *share, parts, job.pairs, job.matrix_unit])
    cost = candidate.estimate(job, options, candidate.forms)
    total = sum(weight * cycles.whole_job(job, options, cost, n) for n, weight in _MACHINES.items())
    total = np.where(cost.floats > _MOST_FLOATS, np.inf, total)
    best = np.unravel_index(total.argmin(), total.shape)
    chosen = (int(np.broadcast_to(field, total.shape)[best]) for field in options)
    return Choice(float(total[best]), candidate.kernel, Blocking(*chosen), candidate.forms)
