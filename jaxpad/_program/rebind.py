"""Binds an operation again, on operands that have other lengths than it was traced with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.dtypes import lowest
from jaxpad._plan.border import Border
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.fir import Fir
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.window import Window
from jaxpad._program import plans, rules
from jaxpad._program.evaluate import compute
from jaxpad._program.filler import check_fill
from jaxpad._program.graph import Fault, Link, Node, Shape, Slide


def resized(node: Node, operands: Sequence[Any], shape: Shape) -> jax.Array:
    """For an operation that treats each position alone. `shape` is that of the result."""
    if node.name == "empty":
        return lax.full(shape, 0, node.dtype)
    return compute(node, operands, resized_params(node, operands, shape))


def resized_params(node: Node, operands: Sequence[Any], shape: Shape) -> dict[str, Any]:
    params = dict(node.params)
    for name in {"shape", "new_sizes"} & set(params):
        params[name] = shape
    for name in {"limit_indices", "slice_sizes"} & set(params):
        lengths = zip(params[name], node.inputs[0].shape, operands[0].shape)
        params[name] = tuple(now if entry == was else entry for entry, was, now in lengths)
    if node.name in plans.PRIMITIVES:
        was, now = (
            (node.shape, shape)
            if node.name == "jaxpad_fold"
            else (node.inputs[0].shape, operands[0].shape)
        )
        for plan in plans.plans_of(node):
            if was[plan.axis] != now[plan.axis]:
                positions = range(now[plan.axis])
                params = _with_plan(node, params, between(plan, positions, positions))
    return params


def windowed(
    node: Node, link: Link, dim: int, operands: Sequence[Any], inputs: range, outputs: range
) -> jax.Array:
    """The `outputs` of a window along `dim` of the first operand, which holds the `inputs`.

    The operation pads nothing: where the inputs lie past an end, they hold the border already.
    """
    if node.name == "split":
        return operands[0]
    return compute(node, operands, windowed_params(node, node.params, link, dim, inputs, outputs))


def windowed_params(
    node: Node, params: dict[str, Any], link: Link, dim: int, inputs: range, outputs: range
) -> dict[str, Any]:
    params, rule = dict(params), rules.RULES[node.name]
    if rule is rules.by_plan:
        if node.name in ("jaxpad_conv_transpose", "jaxpad_fold"):
            plan = _adjoint_between(link.window, inputs, outputs)
        else:
            plan = between(link.window, inputs, outputs)
        return _with_plan(node, params, plan)

    slide: Slide = link.window
    before = slide.before + inputs.start * slide.spacing - outputs.start * slide.stride
    span = (len(outputs) - 1) * slide.stride + slide.extent
    after = span - before - ((len(inputs) - 1) * slide.spacing + 1)
    if rule is rules.crop:
        params["start_indices"] = with_lengths(params["start_indices"], [(dim, 0)])
        params["limit_indices"] = with_lengths(params["limit_indices"], [(dim, len(inputs))])
    elif rule is rules.pad:
        params["padding_config"] = _replaced(
            params["padding_config"], dim, (before, after, slide.spacing - 1)
        )
    elif rule is rules.convolution:
        spatial = params["dimension_numbers"].lhs_spec.index(dim) - 2
        params["padding"] = _replaced(params["padding"], spatial, (before, after))
    else:
        params["padding"] = _replaced(params["padding"], dim, (before, after))
    return params


def winning_taps(node: Node, params: dict[str, Any], x: jax.Array, is_real: jax.Array) -> jax.Array:
    """Those of a pool over a border that is written out. It can tie, but must never win."""

    def search(index: int, x: jax.Array) -> jax.Array:
        return compute(replace(node, index=index), [x], params)

    first_real = search(1, jnp.broadcast_to(is_real, x.shape))
    return jnp.where(search(0, x) == lowest(x.dtype), first_real, search(1, x))


def gives_taps(node: Node) -> bool:
    return node.name == "jaxpad_window_max" and node.index == 1


def check_windowed(node: Node, link: Link) -> None:
    """Raises for a window that `windowed` cannot move."""
    plan = link.window.regions if isinstance(link.window, Mean) else link.window
    if not isinstance(plan, Slide | Window | Border | Resampling | Fir):
        raise Fault("divides the whole axis into bins")
    check_fill(node)
    if isinstance(plan, Resampling) and plan.to_bytes and (plan.overshoots or plan.exclude_outside):
        raise Fault("rounds its weights for bytes by the whole axis", way_out="resize floats")


def _replaced(entries: Sequence[Any], index: int, entry: Any) -> tuple[Any, ...]:
    return (*entries[:index], entry, *entries[index + 1 :])


def between(plan: Any, inputs: range, outputs: range) -> Any:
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
    return replace(plan, length=length, before=0, mode="constant").with_count(count)


def _adjoint_between(window: Window, inputs: range, outputs: range) -> Window:
    before = window.before + outputs.start - inputs.start * window.stride
    moved = replace(window, length=len(outputs), before=before, mode="constant")
    return moved.with_count(len(inputs))


def _with_plan(node: Node, params: dict[str, Any], plan: Any) -> dict[str, Any]:
    name = plans.PRIMITIVES[node.name]
    given = params[name]
    if isinstance(given, Convolution):
        windows = tuple(plan if w.axis == plan.axis else w for w in given.windows)
        return params | {name: replace(given, windows=windows)}
    return params | {name: tuple(plan if p.axis == plan.axis else p for p in given)}
