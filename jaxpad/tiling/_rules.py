"""The table of rules, by kind of primitive.

A rule takes a node, the index of an operand, and where that operand has the axis. It returns the
`Link` to the result, or raises a `Fault`. To teach `tiling` a primitive, add its name to `RULES`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Upsampling
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.regions import Anywhere, Mean
from jaxpad.tiling._graph import Fault, Link, Node, Track

Rule = Callable[[Node, int, Track], Link]
_SUMS = "sums over the whole axis, as a norm or a mean over space does"
_MIXES = (
    "mixes all positions, as attention, a dense layer over space and jax.image.resize do "
    "(jaxpad.resize with a scale does not)"
)


def _moved(track: Track, dim: int | None = None) -> Link:
    return Link(track.dim if dim is None else dim, track.outer)


def _without(track: Track, dims: Iterable[int]) -> Link:
    return _moved(track, track.dim - sum(dim < track.dim for dim in dims))


def _sliding(track: Track, extent: int, stride: int, before: int, spacing: int = 1) -> Link:
    """Windows over an operand that has `spacing - 1` zeros between its entries."""
    if (extent, stride, before, spacing) != (1, 1, 0, 1) and track.outer > 1:
        raise Fault("slides along an axis that a reshape has merged with another")

    def reads(first: int, last: int) -> tuple[int, int]:
        return ceil_div(first * stride - before, spacing), (
            last * stride - before + extent - 1
        ) // spacing

    return Link(track.dim, track.outer, Fraction(spacing, stride), reads)


def pointwise(node: Node, operand: int, track: Track) -> Link:
    return _moved(track)


def reduction(node: Node, operand: int, track: Track) -> Link:
    axes = node.params["axes" if "axes" in node.params else "dimensions"]
    if track.dim in axes:
        raise Fault("takes out one position" if node.name == "squeeze" else _SUMS)
    return _without(track, axes)


def along_an_axis(node: Node, operand: int, track: Track) -> Link:
    p, ndim = node.params, len(node.shape)
    if node.name == "fft":
        axes = range(ndim - len(p["fft_lengths"]), ndim)
    else:
        axes = p.get("dimensions", [p.get("axis", p.get("dimension", -1)) % ndim])
    if track.dim in axes:
        raise Fault("works on the whole axis at once")
    return _moved(track)


def transpose(node: Node, operand: int, track: Track) -> Link:
    return _moved(track, node.params["permutation"].index(track.dim))


def broadcast(node: Node, operand: int, track: Track) -> Link:
    return _moved(track, node.params["broadcast_dimensions"][track.dim])


def stack(node: Node, operand: int, track: Track) -> Link:
    return _moved(track, track.dim + (node.params["axis"] <= track.dim))


def unstack(node: Node, operand: int, track: Track) -> Link:
    if node.params["axis"] == track.dim:
        raise Fault("steps along the axis, as a recurrence does")
    return _without(track, [node.params["axis"]])


def tile(node: Node, operand: int, track: Track) -> Link:
    return Link(track.dim, track.outer * node.params["reps"][track.dim])


def reshape(node: Node, operand: int, track: Track) -> Link:
    """In row-major order, the axis stays behind as many elements as it was."""
    old, new = node.inputs[0].shape, node.shape
    ahead = math.prod(old[: track.dim]) * track.outer
    dim = next((d for d in range(len(new)) if math.prod(new[: d + 1]) > ahead), None)
    if dim is None or node.params.get("dimensions") or ahead % math.prod(new[:dim]):
        raise Fault("scatters the axis over others")
    outer = ahead // math.prod(new[:dim])
    if new[dim] % outer:
        raise Fault("scatters the axis over others")
    was, now = math.prod(old[track.dim + 1 :]), math.prod(new[dim + 1 :])
    return Link(
        dim, outer, Fraction(was, now), lambda a, b: (a * now // was, ((b + 1) * now - 1) // was)
    )


def crop(node: Node, operand: int, track: Track) -> Link:
    p, dim = node.params, track.dim
    if node.name == "split":
        return _sliding(track, 1, 1, -sum(p["sizes"][: node.index]) * (p["axis"] == dim))
    return _sliding(track, 1, p["strides"][dim] if p["strides"] else 1, -p["start_indices"][dim])


def pad(node: Node, operand: int, track: Track) -> Link:
    before, _, interior = node.params["padding_config"][track.dim]
    return _sliding(track, 1, 1, before, interior + 1)


def concatenate(node: Node, operand: int, track: Track) -> Link:
    is_along = node.params["dimension"] == track.dim
    return _sliding(track, 1, 1, is_along * sum(a.shape[track.dim] for a in node.inputs[:operand]))


def indexing(node: Node, operand: int, track: Track) -> Link:
    """Only the other axes may be indexed."""
    numbers: Any = node.params.get("dimension_numbers")
    whole, dim = node.inputs[0].shape, track.dim
    if node.name == "gather" and operand == 0:
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        if dim not in dropped and node.params["slice_sizes"][dim] == whole[dim]:
            return _moved(track, numbers.offset_dims[_without(track, dropped).dim])
        if dim in numbers.operand_batching_dims:
            paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(dim)]
            return _moved(track, _others(len(node.shape), numbers.offset_dims)[paired])
    elif node.name == "gather" and dim < len(node.inputs[1].shape) - 1:  # A table is looked up.
        return _moved(track, _others(len(node.shape), numbers.offset_dims)[dim])
    elif node.name.startswith("scatter") and operand != 1:
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        for ours, theirs in zip(_others(len(whole), dropped), numbers.update_window_dims):
            if dim == (theirs if operand else ours) and node.inputs[2].shape[theirs] == whole[ours]:
                return _moved(track, ours)
    elif node.name.startswith("dynamic"):
        part = node.shape if node.name == "dynamic_slice" else node.inputs[1].shape
        if part[dim] == whole[dim]:
            return _moved(track)
    raise Fault("indexes the axis, as jax.image.resize does (jaxpad.resize with a scale does not)")


def _others(ndim: int, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(ndim) if dim not in dims]


def product(node: Node, operand: int, track: Track) -> Link:
    summed, batches = node.params["dimension_numbers"]
    if track.dim in summed[operand]:
        raise Fault(_MIXES)
    if track.dim in batches[operand]:
        return _moved(track, batches[operand].index(track.dim))
    free = [_others(len(a.shape), (*s, *b)) for a, s, b in zip(node.inputs, summed, batches)]
    return _moved(track, len(batches[0]) + operand * len(free[0]) + free[operand].index(track.dim))


def convolution(node: Node, operand: int, track: Track) -> Link:
    p = node.params
    inputs, kernel, outputs = p["dimension_numbers"]
    role = inputs.index(track.dim)
    if operand or role == 1 or (role == 0 and p["batch_group_count"] > 1):
        raise Fault(_MIXES)
    if role == 0:
        return _moved(track, outputs[0])
    i = role - 2
    extent = (node.inputs[1].shape[kernel[role]] - 1) * p["rhs_dilation"][i] + 1
    link = _sliding(track, extent, p["window_strides"][i], p["padding"][i][0], p["lhs_dilation"][i])
    return replace(link, dim=outputs[role])


def pool(node: Node, operand: int, track: Track) -> Link:
    p, i = node.params, track.dim
    extent = (p["window_dimensions"][i] - 1) * p["window_dilation"][i] + 1
    return _sliding(
        track, extent, p["window_strides"][i], p["padding"][i][0], p["base_dilation"][i]
    )


def by_plan(node: Node, operand: int, track: Track) -> Link:
    """jaxpad's own primitives have a plan for each spatial axis, which knows its reach."""
    p, axis = node.params, track.dim - len(node.inputs[operand].shape)
    if "plan" in p:
        if operand or p["plan"].is_ragged or axis == p["plan"].layout(()).channel_axis:
            raise Fault(_MIXES)
        plans = p["plan"].windows
    elif node.name == "jaxpad_pick" and operand:
        return _moved(track)
    else:
        plans = p.get("stencils") or p.get("regions") or p["windows"]
    plan: Any = next((plan for plan in plans if plan.axis == axis), None)
    plan = plan.regions if isinstance(plan, Mean) else plan
    if node.name == "jaxpad_unfold":  # The axes of taps come before the windows' or after them.
        track = replace(
            track,
            dim=track.dim
            + len(plans) * (axis > plans[-1].axis or (p["taps_first"] and axis >= plans[0].axis)),
        )
    if plan is None:
        return _moved(track)
    if isinstance(plan, Anywhere) or p.get("transposed") or track.outer > 1:
        raise Fault("indexes the whole axis")
    border = plan if isinstance(plan, Border) else getattr(plan, "border", None)
    copied = (border.before, border.after) if border and border.mode != "constant" else (0, 0)
    if border and border.mode == "wrap" and max(copied) > 0:
        raise Fault("wraps around, so that each end needs the other")
    plan = Upsampling(plan) if node.name == "jaxpad_upsample" else plan
    mirrors = tuple(n + 1 if n > 0 else 0 for n in copied)
    return Link(track.dim, 1, Fraction(*plan.period), plan.reach, mirrors)  # type: ignore[arg-type]


_KINDS: dict[Rule, str] = {
    pointwise: """
        abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
        clamp clz complex conj convert_element_type copy cos cosh device_put digamma div eq erf
        erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma
        log log1p log2 logistic lt max min mul name ne neg nextafter not one_minus_square or
        polygamma population_count pow real reduce_precision rem reshard round rsqrt select_n
        sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh
        sqrt square stop_gradient sub tan tanh xor zeta""",
    reduction: """
        argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
        reduce_xor squeeze""",
    along_an_axis: "cumlogsumexp cummax cummin cumprod cumsum fft rev sort top_k",
    transpose: "transpose",
    broadcast: "broadcast_in_dim",
    stack: "stack",
    unstack: "unstack",
    tile: "tile",
    reshape: "reshape",
    crop: "slice split",
    pad: "pad",
    concatenate: "concatenate",
    indexing: "dynamic_slice dynamic_update_slice gather scatter scatter-add scatter-mul",
    product: "dot_general",
    convolution: "conv_general_dilated",
    pool: "reduce_window reduce_window_max reduce_window_min reduce_window_sum",
    by_plan: """
        jaxpad_downsample jaxpad_pick jaxpad_stencil jaxpad_unfold jaxpad_upsample
        jaxpad_window_max jaxpad_window_norm""",
}
RULES = {name: rule for rule, names in _KINDS.items() for name in names.split()}
