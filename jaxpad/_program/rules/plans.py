"""What jaxpad's own primitives share. They have a plan for each spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import part
from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Upsampling
from jaxpad._plan.fir import Fir
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.regions import Anywhere, Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import Stencil
from jaxpad._plan.window import Window
from jaxpad._program.items import Item
from jaxpad._program.lengths.length import Values, lengths_in
from jaxpad._program.read.graph import Fault, Link, Node, Params, Shape, Track
from jaxpad._program.rule import Crossing, moved
from jaxpad._program.rules.windows import Windowed

INDEXES = "indexes the whole axis, as unpooling and the adjoint of a pad, a pool or a resize do"
NO_RULE_FOR_ITEMS = "is a gradient or takes sizes of its own, and has no rule for items"


class Planned(Windowed):
    """A link's `window` is the plan for the axis, if there is one.

    Attributes:
        holder: The parameter that holds the plans.
        is_adjoint: Whether the plans describe the way from its result to its operand.
    """

    holder: ClassVar[str]
    is_adjoint: ClassVar[bool] = False
    parameters = "axis p plan plans regions stacks stencils taps_first transposed windows with_taps"
    is_cheap, masks_items = False, True

    def plans(self, params: Params) -> Sequence[Any]:
        return params[self.holder]

    def with_plans(self, params: Params, plans: Sequence[Stencil]) -> Params:
        return params | {self.holder: tuple(plans)}

    def link(self, node: Node, place: int, track: Track) -> Link:
        return self.along(node, track, track.dim - len(node.inputs[place].shape))

    def along(self, node: Node, track: Track, axis: int) -> Link:
        """`track` is where the result has the `axis` of the plans."""
        plan = next((plan for plan in self.plans(node.params) if plan.axis == axis), None)
        if plan is None:
            return moved(track)
        if node.params.get("transposed") or isinstance(plan, Anywhere):
            raise Fault(INDEXES)
        mode = self._mode(plan)
        if isinstance(plan, Resampling):
            plan = _repeating(plan)
        reader: Any = plan.regions if isinstance(plan, Mean) else plan
        reader = Upsampling(reader) if self.is_adjoint else reader
        return Link(track.dim, track.outer, Fraction(*reader.period), reader.reach, plan, mode)

    def _mode(self, plan: Stencil) -> str:
        if isinstance(plan, Resampling):
            return "constant" if plan.exclude_outside and plan.method != "nearest" else "edge"
        border = border_of(plan)
        if border.mode == "constant" or max(border.before, border.after) <= 0:
            return "constant" if border.mode == "wrap" or self.is_adjoint else border.mode
        if border.mode == "wrap":
            raise Fault("wraps around, so that each end needs the other")
        if self.is_adjoint:
            raise Fault(f"adds its border back, as the adjoint of mode {border.mode!r} does")
        return border.mode

    def check_movable(self, node: Node, link: Link) -> None:
        plan = link.window.regions if isinstance(link.window, Mean) else link.window
        if not isinstance(plan, Window | Border | Resampling | Fir):
            raise Fault("divides the whole axis into bins")
        is_rounded = isinstance(plan, Resampling) and plan.to_bytes
        if is_rounded and (plan.overshoots or plan.exclude_outside):  # type: ignore[union-attr]
            raise Fault("rounds its weights for bytes by the whole axis", way_out="resize floats")

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        return self.on_grid(node, node.inputs[0].shape, operands[0].shape)

    def on_grid(self, node: Node, was: Shape, now: Shape) -> Params:
        """An axis whose plan keeps each position may have another length."""
        plans = [
            plan
            if was[plan.axis] == now[plan.axis]
            else between(plan, *[range(now[plan.axis])] * 2)
            for plan in self.plans(node.params)
        ]
        return self.with_plans(node.params, plans)

    def moved(self, node: Node, params: Params, crossing: Crossing) -> Params:
        move = _adjoint_between if self.is_adjoint else between
        new = move(crossing.link.window, crossing.inputs, crossing.outputs)
        return self.with_plans(
            params, [new if p.axis == new.axis else p for p in self.plans(params)]
        )

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if not lengths_in(self.plans(node.params)):  # Only its batch is ragged.
            return item.bind(node, operands)
        return self.for_ragged_grid(item, node, *operands)

    def for_ragged_grid(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        raise Fault(NO_RULE_FOR_ITEMS)


def border_of(plan: Stencil) -> Border:
    """The padding of a plan, as far as that copies the input."""
    nothing = Border(plan.axis, plan.length, 0, 0, "constant")
    return plan if isinstance(plan, Border) else getattr(plan, "border", nothing)


def _repeating(plan: Resampling) -> Resampling:
    if (exact := plan.without_rounding()) is None:
        raise Fault(
            "rounds its positions in float32, as PyTorch does, so that they do not repeat "
            "(jaxpad.resize with a scale does not)"
        )
    return exact


def between(plan: Any, inputs: range, outputs: range) -> Any:
    """The plan for some outputs, over some inputs that hold their border already."""
    length, count = len(inputs), len(outputs)
    if isinstance(plan, Mean):
        return replace(plan, regions=between(plan.regions, inputs, outputs))
    if isinstance(plan, Border):
        return replace(plan, length=length, before=0, after=0)
    if isinstance(plan, Resampling):
        start = plan.start + outputs.start * plan.step - inputs.start
        return replace(plan, length=length, count=count, start=start, exclude_outside=False)
    if isinstance(plan, Fir):
        before = plan.before + inputs.start * plan.up - outputs.start * plan.down
        after = (count - 1) * plan.down + len(plan.weights) - before - length * plan.up
        return replace(plan, length=length, before=before, after=after)
    before = plan.before + inputs.start - outputs.start * plan.stride
    return replace(plan, length=length, before=before, mode="constant").with_count(count)


def _adjoint_between(window: Any, inputs: range, outputs: range) -> Window:
    before = window.before + outputs.start - inputs.start * window.stride
    moved = replace(window, length=len(outputs), before=before, mode="constant")
    return moved.with_count(len(inputs))


def with_borders(item: Item, borders: Sequence[Border], x: jax.Array) -> jax.Array:
    for border in borders:
        if is_symbolic(border.before, border.after) or border.before or border.after:
            x = item.bordered(x, border)
    return x


def placed(
    item: Item, window: Window, x: jax.Array, fill: ArrayLike
) -> tuple[jax.Array, Values, Window]:
    """The operand, its item's length, and windows over it that give all the stored outputs."""
    x, moves = item.aligned(x, {(dim := x.ndim + window.axis): window.before}, fill)
    before, length = item.domain.extremes(window.before)[0], item.own(window.length) + moves[dim]
    if is_symbolic(window.size):  # It is the whole item.
        return x, length, Window(window.axis, x.shape[window.axis], x.shape[window.axis])
    stored = replace(window, length=x.shape[window.axis], before=before, after=0)
    return x, length, stored.with_count(item.stored(window.count))


def lengthened(item: Item, window: Window) -> tuple[Window, Values]:
    """For an adjoint: windows with the least padding, and where in their grid an item starts."""
    least, most = item.domain.extremes(window.before)
    stored = replace(
        window, length=item.stored(window.length) + most - least, before=least, after=0
    )
    start = item.own(window.before) - least if least < most else None
    return stored.with_count(item.stored(window.count)), start


def cropped(
    item: Item, y: jax.Array, windows: Sequence[Window], starts: Sequence[Values]
) -> jax.Array:
    for window, start in zip(windows, starts):
        if start is not None:
            y = part(y, start, item.stored(window.length), y.ndim + window.axis)
    return y
