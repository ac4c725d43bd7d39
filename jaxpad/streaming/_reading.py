"""Chooses the lengths at which a function is traced, and the axis that is time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.errors import described
from jaxpad._program.lengths.probes import Probes, bulk_of
from jaxpad._program.read.graph import Fault
from jaxpad._program.read.walk import Walk
from jaxpad.streaming._samples import SHORT
from jaxpad.streaming._steps.base import OutOfStep
from jaxpad.streaming._steps.indexing import hops
from jaxpad.streaming._timeline import Timeline

# Lengths are multiples of one of these. Most strides divide the first; the second is for very wide
# windows, and the rest are for models with a longest signal, such as a table of positions.
_UNITS = (1920, 1920 * 64, 512, 128, 32, 8, 2, 1)
_REMAINDERS = range(64)  # Layers that crop may need one before a reshape or a skip connection.
_FEWEST_FRAMES = 32  # That the slowest value should have in a trace, for its borders to show.
_MOST_STRIDES = 12  # That are found one by one, as no unit holds them.
_LONGEST_HOP = 2**13  # Of frames that are cut with indices.
_LONG = 2**20  # The indices of a longer trace could fill the memory, so the hop is sought first.

Choose = Callable[[Sequence[int]], int]  # It picks one of some axes, or raises.


class OneLengthOnly(Fault):
    """`f` took no other length of an axis."""


def read(probes: Probes, remainders: Sequence[int] = _REMAINDERS, least: int = 1) -> Timeline:
    """The traces have at least twice the `least` frames, and one of the `remainders` more."""
    multiple, stretch = probes.frames, 1
    most = max(_affordable(probes, 2 * math.lcm(multiple, _UNITS[0])), 4 * least)
    whole = math.lcm(*(rate.denominator for rate in probes.rates))
    if limit := probes.max_length:
        most = min(most, limit)
        parts = (n for n in range(min(multiple, limit // 3), 0, -1) if multiple % n == 0)
        multiple = math.lcm(next(parts, 1), whole)
    if min(math.lcm(multiple, _UNITS[0]), most) > _LONG:
        length = multiple * ceil_div(4 * _LONGEST_HOP, multiple)
        hop = _hop(probes, length, 2 * length)
        multiple = math.lcm(whole, hop) if multiple % hop else multiple
    culprit = None
    for _ in range(_MOST_STRIDES):
        length, longer = _lengths(probes, multiple, stretch, remainders, range(least, most))
        try:
            timeline = Timeline(probes, length, longer, _batch_dims(probes))
        except OutOfStep as error:
            multiple, culprit = math.lcm(multiple, error.stride), error.node
            continue
        if timeline.fault and (longer - length) % (hop := _hop(probes, length, longer)):
            multiple = math.lcm(whole, hop)
            continue
        slowest = min(axis.rate for step in timeline.all_steps for axis in step.axes)
        if slowest * length >= _FEWEST_FRAMES or stretch > 1:
            return timeline
        stretch = math.ceil(_FEWEST_FRAMES / (slowest * length))
    raise Fault(
        "has more strides the longer the signal is, as lax.associative_scan has",
        culprit,
        "write a recurrence with lax.scan",
    )


def _hop(probes: Probes, *lengths: int) -> int:
    """Only a hint for the lengths to trace, as a pattern of indices shows over whole hops."""
    try:
        programs = [Walk().program(probes.trace(length)[0]) for length in lengths]
    except Exception:  # A function may refuse a shape in any way.
        return 1
    each = (set(hops(program.results, length)) for program, length in zip(programs, lengths))
    hop = math.lcm(*set.intersection(*each))  # Those along another axis differ with the length.
    return hop if hop <= _LONGEST_HOP else 1


def _affordable(probes: Probes, witness: int) -> int:
    """Short traces show at once whether long ones would be costly."""
    for length in SHORT, probes.frames * max(ceil_div(SHORT, probes.frames), 2):
        with contextlib.suppress(Exception):  # A function may refuse a shape in any way.
            short, symbolic = probes.trace(length)[0], probes.symbolic(witness).traced
            if not symbolic or (bulk_of(short) > bulk_of(symbolic[0])).any():
                return probes.affordable(length, 2 * length)
            break
    return 2**62


def _lengths(
    probes: Probes, multiple: int, stretch: int, remainders: Sequence[int], room: range
) -> tuple[int, int]:
    def candidates() -> Iterator[tuple[int, int]]:
        for unit in (math.lcm(multiple, unit) for unit in _UNITS):
            if 3 * unit > room.stop:
                unit = multiple * max(room.stop // (3 * multiple), 1)
            unit *= ceil_div(room.start, unit)
            if stretch > 1:
                yield unit * stretch, remainders[0]
            yield unit, remainders[0]
        for remainder in remainders[1:]:
            unit, room_left = math.lcm(multiple, _UNITS[0]), (probes.max_length or inf) - remainder
            yield (
                unit if 3 * unit <= room_left else int(room_left // (3 * multiple)) * multiple,
                remainder,
            )

    errors = []
    for unit, remainder in dict.fromkeys(candidates()):
        lengths = 2 * unit + remainder, 3 * unit + remainder
        try:
            for length in reversed(lengths):
                if any(result.size == 0 for result in probes.trace(length)[0].out_avals):
                    raise ValueError(f"a result is empty for a signal of {length} frames")
            return lengths
        except Exception as error:  # A function may refuse a shape in any way.
            errors.append(error)
    raise OneLengthOnly(
        f"it takes no longer signal than the chunk, as {described(errors[0])}",
        way_out="write it for whole signals of any length",
    ) from errors[0]


def batch_dim(ndim: int, time: int) -> int | None:
    """The first axis is the batch. If that is time, it is the next, unless those are channels."""
    return 0 if time > 0 else 1 if ndim > 2 else None


def _batch_dims(probes: Probes) -> list[int] | None:
    dims = [batch_dim(s.ndim, time) for s, time in zip(probes.signals, probes.dims)]
    sizes = {None if dim is None else s.shape[dim] for s, dim in zip(probes.signals, dims)}
    # A batch of one needs no following, and a reshape would hide it.
    return None if len(sizes) > 1 or sizes <= {None, 1} else [dim or 0 for dim in dims]


def find_time(probes: Probes, choose: Choose) -> Timeline:
    """Reads `f` along each axis. `choose` is asked if several could be time."""
    ndim = min(signal.ndim for signal in probes.signals)
    timelines = _along_each_axis(probes, ndim)

    def looking_at(what: str) -> set[int]:
        steps = ((axis, step) for axis, line in timelines.items() for step in line.all_steps)
        return {axis for axis, step in steps if step.looks_at == what}

    faulty = {axis for axis, timeline in timelines.items() if timeline.fault}
    after_the_batch = set(timelines) - {0} or {0}
    # Most models mix their channels, and some their batch, so a fault there is no sign of time.
    likely = looking_at("neighbours") | (faulty - {0, ndim - 1})
    likely = likely or looking_at("positions") - faulty
    if not likely:
        # With channels first, though, a norm over time looks just like one over the channels.
        likely = after_the_batch if ndim - 1 in faulty else {min(after_the_batch)}
    return timelines[choose(sorted(likely)) if len(likely) > 1 else min(likely)]


def _along_each_axis(probes: Probes, ndim: int) -> dict[int, Timeline]:
    """Those axes whose length `f` lets change. Its weights usually fix that of the channels."""
    timelines: dict[int, Timeline] = {}
    errors = []
    for remainders in [0], _REMAINDERS:
        for axis in sorted(set(range(ndim)) - set(timelines), reverse=True):
            if axis == 0 and any(timeline.items for timeline in timelines.values()):
                continue  # Its items are known to be independent.
            along = replace(probes, dims=[axis] * len(probes.signals))
            try:
                timelines[axis] = read(along, remainders)
            except OneLengthOnly as error:
                errors.append(error)
        if set(timelines) - {0} or (timelines and ndim < 3 and _looks_around(timelines[0])):
            break
    if not timelines or (set(timelines) == {0} and ndim > 2 and not _looks_around(timelines[0])):
        raise errors[0]  # Only the batch may change, so f takes signals of one length.
    return timelines


def _looks_around(timeline: Timeline) -> bool:
    return any(step.looks_at for step in timeline.all_steps)


def ask_for_axis(axes: Sequence[int]) -> int:
    names = " or ".join(f"axis={axis}" for axis in axes)
    raise ArgumentValueError(
        f"f looks along several axes, so any of them could be time; give {names}"
    )
