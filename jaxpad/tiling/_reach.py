"""How far a function's results reach along an axis. It is read as a stream reads time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax

from jaxpad._ops.borders import POLES
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad._program.lengths.probes import Probes
from jaxpad._program.read.graph import Fault
from jaxpad.streaming._reading import read
from jaxpad.streaming._samples import Samples
from jaxpad.streaming._steps.base import Spans, Step
from jaxpad.streaming._steps.borders import Joining, strips_in
from jaxpad.streaming._steps.positions import Diagonals, Positions, PositionTable
from jaxpad.streaming._timeline import Timeline
from jaxpad.tiling import _grids
from jaxpad.tiling._job import explained_for


@dataclass(frozen=True)
class Reach:
    """What a function needs along one axis.

    Attributes:
        before, after: The inputs that a tile needs on each side. `after` is a stream's latency.
        multiple: Tiles start on multiples of this.
        scale: The outputs for each input; of the first result, if there are several.
    """

    before: int
    after: int
    multiple: int
    scale: Fraction


@named
def reach(
    f: Callable[[Any], Any], x: Any, *, rank: int | None = None, channels_first: bool = False
) -> tuple[Reach, ...]:
    """What a tile of `f`'s input needs, for each spatial axis.

    It is an error if an output depends on more than its neighbourhood, as it does through a norm.

    Args:
        f: A JAX function of one array.
        x: That array, or a `jax.ShapeDtypeStruct`, of shape (*batch, *spatial, channels).
        rank: The number of spatial axes. By default there is one batch axis.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of one array, got {type(f).__name__}")
    grids, structure = _grids.read_grids(x)
    if structure.num_nodes > 1:
        raise ArgumentValueError("x must be one array; tiling.apply takes several")
    x = _grids.type_of(grids[0])
    dims = _grids.spatial_dims(x, rank, channels_first)
    return tuple(reach_of(local_timeline(f, x, dim)) for dim in dims)


def local_timeline(f: Callable[[Any], Any], x: jax.ShapeDtypeStruct, dim: int) -> Timeline:
    signal = jax.ShapeDtypeStruct(with_lengths(x.shape, [(dim, 1)]), x.dtype)
    with explained_for([dim]):
        timeline = read(Probes(f, [signal], [dim], []), remainders=[x.shape[dim]])
        _check_local(timeline, x.shape[dim])
    return timeline


def _check_local(timeline: Timeline, length: int) -> None:
    if fault := timeline.fault:
        is_polar = fault.node and POLES in fault.node.scope  # Its pieces look like a roll.
        reason = "crosses a pole, which lies half way round the globe" if is_polar else fault.reason
        raise Fault(reason, fault.node)
    if not timeline.results:
        raise ArgumentValueError("f returns no arrays; it must return a grid, or a tree of them")
    readers = {operand: step for step in timeline.steps for operand in step.operands}
    for step in timeline.steps:
        if isinstance(step, Positions | Diagonals | PositionTable):
            reason = (
                "differs from position to position whatever the input is, as a position code does"
            )
            raise Fault(reason, step.node).at(readers[step].node)
        if step.is_recurrent and step.kept:
            raise Fault("steps along the whole axis, as a recurrence does", step.node)
        borders = getattr(step, "strips", step.operands if isinstance(step, Joining) else [])
        if step.axes and any(strips_in(a) for a in step.operands if a not in borders):
            raise Fault("spreads one position over the whole axis", step.node)
    sample = Samples(timeline, timeline.probes).at(length)
    if sample.cause:
        raise Fault(sample.cause)


def reach_of(timeline: Timeline) -> Reach:
    """Every period is alike, so the first one tells what each needs of every value."""
    period, length, signal = timeline.period, timeline.length, timeline.signals[0]
    needs: dict[Step, Spans] = {r: (range(int(period * r.axes[0].rate)),) for r in timeline.results}
    lead = lag = 0  # The inputs that must lie before and after a tile, for no false edge to show.
    for step in (step for step in reversed(timeline.steps) if step.axes and step in needs):
        for operand, spans in step.wants(needs[step]):
            pairs = zip(spans, needs.get(operand, spans))
            needs[operand] = tuple(range(min(a[0], b[0]), max(a[-1], b[-1]) + 1) for a, b in pairs)
        for axis, span in zip(step.axes, needs[step]):
            holding = length + math.ceil((span.stop - axis.length(step.node)) / axis.rate)
            lead, lag = max(lead, math.ceil(-span.start / axis.rate)), max(lag, holding - period)
    (inputs,) = needs.get(signal, [range(1)])
    before = _true_reach(-inputs.start, lead, period, 0)
    after = _true_reach(inputs.stop - period, lag, period, length)
    return Reach(before, after, period, timeline.results[0].axes[0].rate)


def _true_reach(read: int, needed: int, multiple: int, remainder: int) -> int:
    """What the inputs show, unless a crop makes a tile need more than that, rounded up."""
    read = max(read, 0)
    return read if read + (remainder - read) % multiple >= needed else needed
