"""Reads a function as a step for each of its values.

It is traced at two lengths. An axis that grows between them is time, and whatever else differs is a
fault, as `x / x.shape[1]` is.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxpad._plan.border import Border
from jaxpad._program.lengths.probes import MOST_FRAMES, Probes
from jaxpad._program.lengths.twins import (
    DIFFERS,
    FIXED,
    LENGTHS,
    grown_dims,
    has_same_form,
    pair_up,
)
from jaxpad._program.read.graph import (
    Fault,
    Link,
    Node,
    Program,
    Track,
    ancestors,
    crops_the_end,
    scalar_behind,
)
from jaxpad._program.read.walk import argument, constant
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import gathers, moves, reductions, windows
from jaxpad.streaming._demands import in_order
from jaxpad.streaming._spelling import Choices, Reader
from jaxpad.streaming._steps.attention import OverKeys
from jaxpad.streaming._steps.base import End, OutOfStep, Step, TimeAxis
from jaxpad.streaming._steps.borders import Excerpt, Joining, Patching, strips_in
from jaxpad.streaming._steps.custom import WithDerivative
from jaxpad.streaming._steps.framewise import Framewise, Regrouping, Result, Signal, Timeless
from jaxpad.streaming._steps.indexing import Gathering, Overwriting, Scattering
from jaxpad.streaming._steps.positions import (
    ONE_LENGTH,
    Diagonals,
    Positions,
    PositionTable,
    Unknown,
)
from jaxpad.streaming._steps.recurrences import BACKWARDS, FORWARDS_ONLY, Recurrence, RunningTotal
from jaxpad.streaming._steps.windows import Windowing

_PASS_IT_IN = (
    "if it uses the length of the signal, pass that number in, and if it loops over time, write "
    "that with lax.scan"
)
_PER_FRAME = (
    "normalise each frame alone, as nn.LayerNorm does, or by fixed or running statistics, or move "
    "the layer out of f"
)


class Timeline:
    """The steps of a function, as traced at `length` and at `longer`.

    Attributes:
        fault: Why it cannot be streamed, if it cannot.
        period: The frames of input after which all strides line up again.
        base: The whole periods in `length`, in frames.
        max_length: The probes' own, or else the length that a table was made for, if any was.
        items: The size of the batch, if its items are independent. Otherwise `mixer` says why not.
    """

    def __init__(
        self, probes: Probes, length: int, longer: int, batch_dims: Sequence[int] | None
    ) -> None:
        self.probes, self.length, self.longer = probes, length, longer
        self._growth = longer - length
        (program, self.structure), other = probes.trace(length), probes.trace(longer)[0]
        self._choices, self.max_length = Choices.of(program, other), probes.max_length
        self.arguments = list(map(argument, program.in_avals))
        for node, dim in zip(self.arguments, batch_dims or ()):
            node.track = Track(dim)
        self._reader = Reader(program, self._choices)
        self.result_nodes = self._reader.results(program, self.arguments)
        self._twins = self.twins_in(*self.read(other))

        signals = zip(self.arguments, probes.dims, probes.rates)
        self.signals = [Signal(node, TimeAxis(dim, 1, rate)) for node, dim, rate in signals]
        self._steps: dict[Node, Step | Fault] = {signal.node: signal for signal in self.signals}
        self._live = set(self._steps)
        for node in ancestors(self.result_nodes):
            self._live.update([] if self._live.isdisjoint(node.inputs) else [node])
            if node not in self._steps:
                self._steps[node] = self._step_or_fault(node)
        found = [self._steps[node] for node in self.result_nodes]
        self.results = [each for each in found if isinstance(each, Step)]
        self.all_steps = [step for step in self._steps.values() if isinstance(step, Step)]
        self.steps = in_order([*self.signals, *self.results])
        edges = ((operand, step) for step in self.steps for operand in step.operands)
        faults = [*found, *(a.fault.at(b.node) for a, b in edges if isinstance(a, Unknown))]
        self.fault = next((each for each in faults if isinstance(each, Fault)), None)
        strides = (axis.rate.denominator for step in self.steps for axis in step.axes)
        self.period = math.lcm(*strides, *(step.period for step in self.steps))
        self.base = length - length % self.period
        _share_ends(self.steps)
        self.mixer = next(self._mixers(), None)
        self.items = (
            self.arguments[0].shape[batch_dims[0]] if batch_dims and not self.mixer else None
        )

    def read(self, program: ClosedJaxpr) -> Program:
        """Another trace, in the spelling of this one."""
        arguments = list(map(argument, program.in_avals))
        return Program(arguments, Reader(program, self._choices).results(program, arguments))

    def twins_in(self, arguments: list[Node], results: list[Node]) -> dict[Node, Node]:
        """The node of another trace that stands for each of this one's."""
        if len(results) != len(self.result_nodes):
            return {}
        twins = pair_up(self.result_nodes, results)
        for node, twin in zip(self.arguments, arguments):
            if twins.setdefault(node, twin) is not twin and twins[node].name == "input":
                twins[node] = Node("another input", node.shape, node.dtype)
        return twins

    def _step_or_fault(self, node: Node) -> Step | Fault:
        twin = self._twins.get(node)
        try:
            if twin is None or not has_same_form(node, twin):
                raise Fault(DIFFERS)
            step = self._step(node, twin)
            if not step.agrees(twin, LENGTHS):
                raise Fault(DIFFERS)
            takes_borders = isinstance(step, Gathering | Joining | Windowing) or not step.axes
            if not takes_borders and any(s.is_last for o in step.operands for s in strips_in(o)):
                raise Fault("uses the last frames of the signal for all of it")
            return step
        except Fault as fault:
            if fault.reason == DIFFERS:
                fault.way_out = _PASS_IT_IN
            return self._stand_in(node, twin, fault.at(node))

    def _stand_in(self, node: Node, twin: Node | None, fault: Fault) -> Step | Fault:
        """A fault in a mask must not hide one in the layer that the mask is for."""
        if node in self._live or node.name == "result" or not (twin and has_same_form(node, twin)):
            return fault
        if len(grown_dims(node, twin)) != 1:
            return fault
        with contextlib.suppress(Fault):
            return Unknown(
                node, [self._new_axis(node, twin, d) for d in grown_dims(node, twin)], fault
            )
        return fault

    def _operands(self, nodes: Sequence[Node]) -> list[Step]:
        steps = [self._steps[node] for node in nodes]
        if fault := next((step for step in steps if isinstance(step, Fault)), None):
            raise fault
        return [step for step in steps if isinstance(step, Step)]

    def _step(self, node: Node, twin: Node) -> Step:
        grown, rule = grown_dims(node, twin), rule_of(node)
        if node.name == "custom":
            return self._custom(node, twin)
        if step := self._indexing(node, twin):
            return step
        operands = self._operands(node.inputs)
        timed = [operand for operand in operands if operand.axes]
        if node.name == "result":
            return Result(node, operands[0])
        if not grown and not timed:
            return Timeless(node, operands)
        if node.name == "scan":
            tracks = self._reader.tracks_in_loop(node)
            return Recurrence(node, operands, tracks)
        if not timed:
            return self._source(node, twin, operands)
        if node.name == "cumsum" and len(grown) == 2 and node.params["axis"] in grown:
            term = scalar_behind(node.inputs[0])
            if term is not None and not node.params["reverse"]:
                term = term.real.astype(node.dtype)
                return Positions(node, timed[0].axes, node.params["axis"], term, term)
        if len(timed[0].axes) == 1 and timed[0].axes[0].outer == 1:
            axis, dimension = timed[0].axes[0], node.params.get("dimension")
            if isinstance(rule, reductions.Running) and node.params["axis"] == axis.dim:
                return RunningTotal(node, axis, operands[0])
            if isinstance(rule, windows.Join) and dimension == axis.dim:
                return Joining(node, operands)
            if isinstance(rule, windows.Crop) and not grown:
                return Excerpt(node, operands[0], twin)
        return self._by_rules(node, twin, operands)

    def _custom(self, node: Node, twin: Node) -> Step:
        assert node.equation
        (result,) = self._operands([node.inputs[node.index]])
        operands = self._operands(node.inputs[len(node.equation.outvars) :])
        if any(step.axes for step in (result, *operands)):
            return WithDerivative(node, twin, result, operands) if result.axes else result
        return Timeless(node, operands)

    def _source(self, node: Node, twin: Node, operands: list[Step]) -> Step:
        """A value that has the axis, though none of its operands do."""
        grown = grown_dims(node, twin)
        axes = [self._new_axis(node, twin, dim) for dim in grown]
        if node.name == "constant":
            return self._made_for_the_length(node, twin, axes)
        if node.name == "iota" and (dim := node.params["dimension"]) in grown:
            return Positions(node, axes, dim, *np.arange(2).astype(node.dtype))
        if node.name == "slice":
            return PositionTable(node, axes, operands[0])
        if node.name in ("broadcast_in_dim", "empty", "iota"):
            return Framewise(node, axes, operands, [()] * len(operands))
        raise Fault(
            "makes values for the whole axis at once, as random noise does",
            way_out="pass them in as a signal",
        )

    def _made_for_the_length(self, node: Node, twin: Node, axes: list[TimeAxis]) -> Step:
        """If it follows no pattern, it may still be the start of that for the longest signal."""

        def candidates() -> Iterator[Step]:
            if len(axes) == 1 and node.dtype != bool:
                first, second = (np.take(np.asarray(node.value), [i], axes[0].dim) for i in (0, 1))
                yield Positions(node, axes, axes[0].dim, first, second - first)
            if len(axes) == 2 and axes[0].rate == axes[1].rate:
                yield Diagonals(node, axes)
            is_cut = PositionTable(node, axes, Timeless(twin, [])).agrees(node, LENGTHS)
            if is_cut and (len(axes) == 1 or self.probes.max_length):
                table = self._longest_twins.get(node, twin)
                yield PositionTable(node, axes, Timeless(constant(table.value), []))

        for step in candidates() if node.is_known and twin.is_known else ():
            if step.agrees(node, LENGTHS) and step.agrees(twin, LENGTHS):
                return step
        raise Fault(ONE_LENGTH, way_out="build it from jnp.arange, or give the stream a max_length")

    @functools.cached_property
    def _longest_twins(self) -> dict[Node, Node]:
        """Those in the longest trace that there is room for."""
        most = self.probes.max_length or MOST_FRAMES
        room = self.probes.affordable(self.length, self.longer) * (4 if most < MOST_FRAMES else 1)
        self.max_length = self.longer
        for unit in 1, self._growth:
            length = max(self.longer + (min(most, room) - self.longer) // unit * unit, self.longer)
            with contextlib.suppress(Exception):  # A function may refuse a shape in any way.
                twins = self.twins_in(*self.read(self.probes.trace(length)[0]))
                self.max_length = length
                return twins
        return {}

    def _new_axis(self, node: Node, twin: Node, dim: int) -> TimeAxis:
        if twin.shape[dim] < node.shape[dim]:
            raise Fault(DIFFERS)
        return TimeAxis(dim, 1, Fraction(twin.shape[dim] - node.shape[dim], self._growth))

    def _indexing(self, node: Node, twin: Node) -> Step | None:
        """For one that moves along time. Its indices are computed now, and not in the stream."""
        if not isinstance(rule_of(node), gathers.DynamicUpdate | gathers.Gather | gathers.Scatter):
            return None
        (target,) = self._operands(node.inputs[:1])
        if len(target.axes) != 1 or target.axes[0].outer > 1:
            return None
        dim = target.axes[0].dim
        numbers = node.params.get("dimension_numbers", ())
        if node.name == "gather":
            is_whole = node.params["slice_sizes"][dim] == target.node.shape[dim]
            if dim not in numbers.start_index_map or is_whole or len(grown_dims(node, twin)) != 1:
                return None
            axis = self._new_axis(node, twin, *grown_dims(node, twin))
            return Gathering(node, axis, target, twin)
        is_a_slice = node.name == "dynamic_update_slice"
        (updates,) = self._operands([node.inputs[1 if is_a_slice else 2]])
        indexes_time = is_a_slice or dim in numbers.scatter_dims_to_operand_dims
        if indexes_time and not updates.axes:
            return Patching(node, self._operands(node.inputs))
        is_served = node.name in ("dynamic_update_slice", "scatter", "scatter-add")
        is_an_apply = node.name == "scatter" and node.params["update_jaxpr"] is not None
        if len(updates.axes) != 1 or is_an_apply or not (indexes_time and is_served):
            return None
        if not is_a_slice and len(node.inputs[1].shape) > 1:
            return Scattering(node, target, updates, twin)
        is_whole = updates.axes[0].length(updates.node) == node.shape[dim]
        return None if is_whole else Overwriting(node, target, updates)

    def _by_rules(self, node: Node, twin: Node, operands: list[Step]) -> Step:
        axes: dict[int, TimeAxis] = {}
        links: list[list[Link]] = [[] for _ in operands]
        has_pairs, sums = any(len(operand.axes) > 1 for operand in operands), False
        for index, operand in enumerate(operands):
            for own in operand.axes:
                if has_pairs and own.dim in rule_of(node).summed_dims(node, index):
                    sums = True
                    continue
                link = self._link(node, twin, index, own)
                axis = TimeAxis(link.dim, link.outer, own.rate * link.ratio)
                if (self._growth * axis.rate).denominator > 1:
                    raise OutOfStep(axis.rate.denominator, node)
                keeps_its_rate = axis.length(twin) - axis.length(node) == self._growth * axis.rate
                if axes.setdefault(link.dim, axis) != axis or not keeps_its_rate:
                    raise Fault(FIXED)
                links[index].append(link)
        for dim in set(grown_dims(node, twin)) - set(axes):
            if node.name != "broadcast_in_dim":
                raise Fault(FIXED)
            axes[dim] = self._new_axis(node, twin, dim)
        dims = sorted(axes)
        if len(dims) > 2 or (sums and len(dims) != 1):
            raise Fault("sums over the whole axis" if sums else "has the axis more than twice")
        if sums:
            return self._over_keys(node, axes[dims[0]], operands)

        moving = [
            (index, link)
            for index, operand in enumerate(operands)
            for own, link in zip(operand.axes, links[index])
            if not link.keeps_positions or own.length(operand.node) != axes[link.dim].length(node)
        ]
        is_plain = len(dims) == 1 and axes[dims[0]].outer == 1 and bool(links[0])
        window = links[0][0].window if is_plain else None
        if window and (moving or node.name == "pad" or isinstance(window, Border)):
            return Windowing(node, axes[dims[0]], operands, links[0][0])
        if moving and node.name == "reshape" and len(dims) == 1:
            return Regrouping(node, axes[dims[0]], operands[0], links[0][0])
        if moving and not (len(dims) == 2 and crops_the_end(node)):  # As a mask is cut to its keys.
            raise Fault("slides along one of two axes that both follow time")
        places = [[dims.index(link.dim) for link in own] for own in links]
        return Framewise(node, [axes[dim] for dim in dims], operands, places)

    def _over_keys(self, node: Node, axis: TimeAxis, operands: list[Step]) -> Step:
        limit, excess = self.probes.max_length, axis.length(node) / axis.rate - self.length
        step = OverKeys(
            node,
            axis,
            operands,
            limit + excess if limit else None,
            self.probes.frames if self.probes.aligns_blocks else 1,
        )
        if self._growth % step.period:
            raise OutOfStep(step.period, node)
        return step

    def _link(self, node: Node, twin: Node, index: int, axis: TimeAxis) -> Link:
        try:
            link, other = axis.link(node, index), axis.link(twin, index)
        except Fault as fault:
            if isinstance(rule_of(node), moves.Flip):
                raise Fault(BACKWARDS, way_out=FORWARDS_ONLY) from None
            if isinstance(rule_of(node), reductions.Reduction):
                fault.way_out = _PER_FRAME
            raise
        if link.ratio != other.ratio:
            raise Fault(FIXED)
        return link

    def _mixers(self) -> Iterator[Fault]:
        """What keeps the items of the batch from being independent."""
        for step in self.steps:
            node, track = step.node, step.node.track
            if node.fault:
                yield node.fault
            elif track and any(a.dim == track.dim and a.outer <= track.outer for a in step.axes):
                yield Fault("puts time before the batch in one axis", node)
            elif isinstance(step, Result) and track and (track.scale, track.outer) != (1, 1):
                yield Fault("merges the batch with another axis", node)


def _share_ends(steps: Sequence[Step]) -> None:
    """Values that are made from each other frame by frame end together."""
    leaders: dict[tuple[Node, int], tuple[Node, int]] = {}

    def leader(axis: tuple[Node, int]) -> tuple[Node, int]:
        while axis in leaders:
            axis = leaders[axis]
        return axis

    for step in steps:
        for operand, places in zip(step.operands, step.places):
            for theirs, place in zip(operand.axes, places):
                a, b = leader((step.node, step.axes[place].dim)), leader((operand.node, theirs.dim))
                if a != b and theirs.length(operand.node) == step.axes[place].length(step.node):
                    leaders[a] = b
    ends: dict[tuple[Node, int], list[End]] = {}
    for end in (end for step in steps for end in step.ends):
        if end.of:
            ends.setdefault(leader(end.of), []).append(end)
    for step in steps:
        step.known_ends = [ends.get(leader((step.node, axis.dim)), []) for axis in step.axes]
