"""The table of rules, by kind of primitive.

A rule takes a node, the index of an operand, and where that operand has the axis. It returns the
`Link` to the result, or raises a `Fault`. To teach jaxpad a primitive, add its name to `_KINDS`.
rebind.py says how each kind is bound again at another length.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from jaxpad._program import plans
from jaxpad._program.graph import Fault, Link, Node, Slide, Track

Rule = Callable[[Node, int, Track], Link]
_SUMS = "sums over the whole axis, as a norm or a mean over it does"
_MIXES = (
    "mixes all positions, as attention, a dense layer over the axis and jax.image.resize do "
    "(jaxpad.resize with a scale does not)"
)


def rule_of(node: Node) -> Rule:
    if node.name == "scan":
        raise Fault("steps along the axis, as a recurrence does")
    if node.name not in RULES:
        raise Fault("is a primitive that jaxpad has no rule for")
    rule = RULES[node.name]
    if rule is not pointwise and (unknown := set(node.params) - _PARAMETERS[rule]):
        raise Fault(f"has the parameter {min(unknown)!r}, which jaxpad's rule does not know")
    return rule


def link_of(node: Node, operand: int, track: Track) -> Link:
    link = rule_of(node)(node, operand, track)
    changes_length = node.shape[link.dim] != node.inputs[operand].shape[track.dim]
    moves = changes_length or not link.keeps_positions
    if track.outer > 1 and link.window is not None and moves:
        raise Fault("slides along an axis that a reshape has merged with another")
    return link


def _moved(track: Track, dim: int | None = None) -> Link:
    return Link(track.dim if dim is None else dim, track.outer)


def _without(track: Track, dims: Iterable[int]) -> Link:
    return _moved(track, track.dim - sum(dim < track.dim for dim in dims))


def _sliding(track: Track, extent: int, stride: int, before: int, spacing: int = 1) -> Link:
    slide = Slide(extent, stride, before, spacing)
    return Link(track.dim, track.outer, Fraction(spacing, stride), slide.reach, window=slide)


def pointwise(node: Node, operand: int, track: Track) -> Link:
    if len(node.inputs[operand].shape) != len(node.shape):
        raise Fault(_SUMS)
    return _moved(track)


def reduction(node: Node, operand: int, track: Track) -> Link:
    axes = node.params["axes" if "axes" in node.params else "dimensions"]
    if track.dim in axes:
        raise Fault("takes out one position" if node.name == "squeeze" else _SUMS)
    return _without(track, axes)


def moments(node: Node, operand: int, track: Track) -> Link:
    if track.dim in node.params["axes"]:
        raise Fault(_SUMS)
    return _moved(track)


def axes_of(node: Node) -> Sequence[int]:
    """Those that an FFT, a sort, a flip or a running sum works along."""
    p, ndim = node.params, len(node.shape)
    if node.name == "fft":
        return range(ndim - len(p["fft_lengths"]), ndim)
    return p.get("dimensions", [p.get("axis", p.get("dimension", -1)) % ndim])


def along_an_axis(node: Node, operand: int, track: Track) -> Link:
    if track.dim in axes_of(node):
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


def bits(node: Node, operand: int, track: Track) -> Link:
    """A cast between types of different widths adds or takes a last axis."""
    if track.dim >= len(node.shape):
        raise Fault("joins neighbours on the axis into one number")
    return _moved(track)


def reshape(node: Node, operand: int, track: Track) -> Link:
    """In row-major order, the axis stays behind as many elements as it was."""
    old, new = node.inputs[0].shape, node.shape
    if order := node.params["dimensions"]:  # It transposes first.
        old, track = tuple(old[dim] for dim in order), replace(track, dim=order.index(track.dim))
    ahead = math.prod(old[: track.dim]) * track.outer
    dim = next((d for d in range(len(new)) if math.prod(new[: d + 1]) > ahead), None)
    if dim is None or ahead % math.prod(new[:dim]):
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


def sampling(node: Node, operand: int, track: Track) -> Link:
    """The batch, the channels and the axes of the positions pass; those of the grid do not."""
    plan = node.params["plan"]
    if track.dim < plan.batch_ndim:
        return _moved(track)
    if node.name == "jaxpad_sample" and operand == 1:
        if track.dim == plan.channel_dim(len(node.inputs[1].shape)):
            return _moved(track, plan.channel_dim(len(node.shape)))
    elif node.name == "jaxpad_sample" and plan.frame != "moves" and track.dim < len(node.shape) - 1:
        return _moved(track, track.dim + plan.channels_first)
    raise Fault("may read any position on the axis")


def by_plan(node: Node, operand: int, track: Track) -> Link:
    """jaxpad's own primitives have a plan for each spatial axis, which knows its reach."""
    return plans.link(node, operand, track)


# For each rule: its primitives, and the parameters that it knows. Those of a pointwise primitive
# cannot tell one position from another.
_KINDS: dict[Rule, tuple[str, str]] = {
    pointwise: (
        """
        abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
        bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
        cospi custom custom_call device_put digamma div element_loop eq eq_to erf erf_inv erfc
        exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag
        integer_pow is_finite jaxpad_affine jaxpad_with_value le le_to lgamma log log1p log2
        log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
        polygamma polynomial population_count pow real reduce_precision
        regularized_incomplete_beta rem reshard result round rsqrt select_n sharding_constraint
        shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square
        stop_gradient sub tan tanh tanpi xor zeta""",
        "",
    ),
    bits: ("bitcast_convert_type", "new_dtype"),
    reduction: (
        """
        argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
        reduce_xor squeeze""",
        "axes computation dimensions index_dtype jaxpr",
    ),
    moments: ("jaxpad_moments", "axes"),
    along_an_axis: (
        "cumlogsumexp cummax cummin cumprod cumsum fft rev sort top_k",
        "axis dimension dimensions fft_lengths fft_type is_stable k num_keys reverse",
    ),
    transpose: ("transpose", "permutation"),
    broadcast: ("broadcast_in_dim", "broadcast_dimensions shape"),
    stack: ("stack", "axis"),
    unstack: ("unstack", "axis"),
    tile: ("tile", "reps"),
    reshape: ("reshape", "dimensions new_sizes"),
    crop: ("slice split", "axis limit_indices sizes start_indices strides"),
    pad: ("pad", "padding_config"),
    concatenate: ("concatenate", "dimension"),
    indexing: (
        """
        dynamic_slice dynamic_update_slice gather scatter scatter-add scatter-max scatter-min
        scatter-mul scatter-sub""",
        """
        dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices
        update_consts update_jaxpr""",
    ),
    product: ("dot_general", "dimension_numbers precision preferred_element_type"),
    convolution: (
        "conv_general_dilated",
        """
        batch_group_count dimension_numbers feature_group_count lhs_dilation padding precision
        preferred_element_type rhs_dilation window_strides""",
    ),
    pool: (
        "reduce_window reduce_window_max reduce_window_min reduce_window_sum",
        "base_dilation consts jaxpr padding window_dilation window_dimensions window_strides",
    ),
    sampling: ("jaxpad_sample jaxpad_sample_slopes jaxpad_sample_spread", "plan"),
    by_plan: (
        " ".join(plans.PRIMITIVES),
        "axis p plan plans regions stacks stencils taps_first transposed windows with_taps",
    ),
}
RULES = {name: rule for rule, (names, _) in _KINDS.items() for name in names.split()}
_PARAMETERS = {
    rule: {"sharding", "out_sharding", *known.split()} for rule, (_, known) in _KINDS.items()
}
