"""The rule for jaxpad's own primitives, which have a plan for each spatial axis."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Convolution, Upsampling
from jaxpad._plan.regions import Anywhere, Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._program.graph import Fault, Link, Node, Track

# The parameter that holds each primitive's plans.
PRIMITIVES = {
    "jaxpad_channel_sums": "axis",
    "jaxpad_conv": "plan",
    "jaxpad_fold": "windows",
    "jaxpad_item_bands": "plans",
    "jaxpad_item_max": "plans",
    "jaxpad_item_stencil": "plans",
    "jaxpad_conv_kernel_gradient": "plan",
    "jaxpad_last_writers": "regions",
    "jaxpad_norm_slopes": "windows",
    "jaxpad_pick": "regions",
    "jaxpad_place": "regions",
    "jaxpad_stencil": "stencils",
    "jaxpad_unfold": "windows",
    "jaxpad_conv_transpose": "plan",
    "jaxpad_window_max": "regions",
    "jaxpad_window_norm": "windows",
}
_SUMS = "sums over the whole axis"
_INDEXES = "indexes the whole axis, as unpooling and the adjoint of a pad, a pool or a resize do"


def plans_of(node: Node) -> tuple[Any, ...]:
    plans = node.params[PRIMITIVES[node.name]]
    return plans.windows if isinstance(plans, Convolution) else plans


def link(node: Node, operand: int, track: Track) -> Link:
    """The link's `window` is the plan for the axis, if there is one."""
    name, axis = node.name.removeprefix("jaxpad_"), track.dim - len(node.inputs[operand].shape)
    if name in ("channel_sums", "conv_kernel_gradient"):
        raise Fault(_SUMS)
    plans, unmoved = plans_of(node), Link(track.dim, track.outer)
    is_convolution = name in ("conv", "conv_transpose")
    is_ragged = name.startswith("item") or (is_convolution and node.params["plan"].is_ragged)
    if operand > 0 and (is_ragged or is_convolution):  # Sizes share only the batch with the grid.
        is_stacked = is_convolution and track.dim < node.params["plan"].stacks
        if is_stacked or (is_ragged and node.inputs[operand].dtype == "int32" and track.dim == 0):
            return unmoved
        raise Fault(_SUMS)
    if is_convolution and axis == node.params["plan"].layout(()).channel_axis:
        raise Fault(_SUMS)

    dim = track.dim
    if name == "unfold":
        dim += len(plans) * _follows_the_taps(axis, plans, node.params["taps_first"])
    if name == "fold":
        dim, axis = _folded(track.dim, axis, plans, node.params["taps_first"])
    plan = next((plan for plan in plans if plan.axis == axis), None)
    if plan is None or (name == "pick" and operand == 1):
        return replace(unmoved, dim=dim)
    if is_ragged:
        raise Fault("takes the sizes of whole items")
    scatters = node.params.get("transposed") or name in ("place", "norm_slopes")
    if scatters or isinstance(plan, Anywhere):
        raise Fault(_INDEXES)
    return _through(
        plan, Track(dim, outer=track.outer), is_adjoint=name in ("conv_transpose", "fold")
    )


def _follows_the_taps(axis: int, windows: Any, taps_first: bool) -> bool:
    return axis >= windows[0].axis if taps_first else axis > windows[-1].axis


def _folded(dim: int, axis: int, windows: Any, taps_first: bool) -> tuple[int, int]:
    """Where an axis of the patches lies in the grid, counted from the start and from the end."""
    rank = len(windows)
    first_tap = windows[0].axis - rank * taps_first
    if first_tap <= axis < first_tap + rank:
        raise Fault(_SUMS)
    return (dim, axis + rank) if axis < first_tap else (dim - rank, axis)


def border_of(plan: Any) -> Border | None:
    """The border of a plan, if that copies the input."""
    border = plan if isinstance(plan, Border) else getattr(plan, "border", None)
    return border if border and border.mode != "constant" else None


def _through(plan: Any, track: Track, is_adjoint: bool) -> Link:
    border = border_of(plan)
    copied = (border.before, border.after) if border else (0, 0)
    if border and max(copied) > 0:
        if border.mode == "wrap":
            raise Fault("wraps around, so that each end needs the other")
        if is_adjoint:
            raise Fault(f"adds its border back, as the adjoint of mode {border.mode!r} does")
    if isinstance(plan, Resampling):
        plan = _repeating(plan)
    reader = Upsampling(plan) if is_adjoint else plan.regions if isinstance(plan, Mean) else plan
    before, after = (count + 1 if count > 0 else 0 for count in copied)
    return Link(
        track.dim, track.outer, Fraction(*reader.period), reader.reach, (before, after), plan
    )


def _repeating(plan: Resampling) -> Resampling:
    if (exact := plan.without_rounding()) is None:
        raise Fault(
            "rounds its positions in float32, as PyTorch does, so that they do not repeat "
            "(jaxpad.resize with a scale does not)"
        )
    return exact
