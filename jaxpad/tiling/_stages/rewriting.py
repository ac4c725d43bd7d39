"""Walks a program, and puts the few kinds of node that stages know in the place of the others."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._accelerate.rewrite import suspended
from jaxpad._plan.regions import Anywhere, global_axes
from jaxpad._program.derivatives import Custom, custom_of
from jaxpad._program.read import nearest
from jaxpad._program.read.calls import Loop, types_of
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Node, Params, Program, Shape, Sources, Track
from jaxpad._program.read.walk import MOST_LAYERS
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import gathers, reductions
from jaxpad._program.rules.pointwise import Pointwise, is_elementwise, is_linear
from jaxpad._program.spelling import Speller
from jaxpad.tiling._stages import by_sums, tables
from jaxpad.tiling._stages.cuts import Factors
from jaxpad.tiling._stages.flows import SMALL, Flows, is_far, size_in_bytes

_LARGEST_MATRIX = 2**22  # Of `jax.image.resize`, to be computed. Its rounding is then kept.
_MOST_RANKS = 64  # Of a sorted axis. Each takes comparisons of its own.
_GLOBAL_POOLS = {
    "reduce_window_sum": "reduce_sum",
    "reduce_window_max": "reduce_max",
    "reduce_window_min": "reduce_min",
    "jaxpad_window_max": "reduce_max",
}


def is_being_read() -> bool:
    """Whether the tiles are traced for a stream or a ragged batch, which reads their program."""
    return suspended.value or resuming_format_2.value


class Rewriting(Speller):
    """It follows the axes as it goes, to know which values are grids."""

    def __init__(self, flows: Flows) -> None:
        super().__init__()
        self.flows = flows

    def add(self, node: Node) -> Node:
        if node.name == "concatenate" and 0 not in node.shape:
            node.inputs = [part for part in node.inputs if part.name != "empty"]
        is_a_total = type(rule_of(node)) is reductions.Reduction
        if is_a_total and (x := self._unsorted(node.inputs[0], node.params["axes"])):
            node = _changed(node, [x], node.shape, node.params)
        node = super().add(node)
        if not any(self.flows.of[a].cuts or a.name == "sort" for a in node.inputs):
            return node
        try:
            other = self._rewritten(node)
        except Fault as fault:
            node.fault, other = fault.at(node), None
        return other or self._followed(node)

    def _followed(self, node: Node) -> Node:
        with contextlib.suppress(Fault):  # It is found again, if a result needs the node.
            self.flows.follow(node)
        return node

    def steps_to_unroll(self, equation: JaxprEqn, loop: Loop, inputs: Sequence[Node]) -> int:
        stacks = [self.flows.cuts(stack) for stack in loop.of_role("stacked", inputs)]
        is_along_an_axis = any(cut.dim == 0 for cuts in stacks for cut in cuts.values())
        has_grids = any(self.flows.of[node].cuts for node in inputs)
        is_over_layers = has_grids and not is_along_an_axis and loop.length <= MOST_LAYERS
        return loop.length if is_over_layers else 0

    def opens_branches(self, equation: JaxprEqn, inputs: Sequence[Node]) -> bool:
        return any(self.flows.of[node].cuts for node in inputs)

    def keeps_resize(self, equation: JaxprEqn) -> bool:
        """Nearest neighbours cost less as taps, but those hide their ties from a stream."""
        old, new = types_of([equation.invars[0], *equation.outvars])
        is_small = all(a == b or a * b <= _LARGEST_MATRIX for a, b in zip(old.shape, new.shape))
        return is_small and (is_being_read() or not nearest.divisions_in(equation))

    def custom_call(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        """If the tiles' derivatives might not add up to its own, it is a "call" between stages."""
        if not self.flows.is_differentiated:
            return self.call(body, inputs, here)
        custom = custom_of(equation, body, _Elementwise().program)
        if not any(self.flows.of[node].cuts for node in inputs) and not is_elementwise(custom.body):
            return self.nodes("untiled_call", equation, inputs, equation.params, here)
        if _adds_up(custom):
            return self.nodes("custom_call", equation, inputs, {"custom": custom}, here)
        grids = [*self.call(body, inputs, here), *inputs]
        cuts = {node.shape: self.flows.of[node].cuts for node in grids if self.flows.of[node].cuts}
        params = {"custom": custom_of(equation, body, lambda jaxpr: jaxpr), "cuts": cuts}
        return self.nodes("call", equation, inputs, params, here)

    def _whole(self, node: Node) -> Node:
        self.flows.take_whole(node)
        return node

    def _table(self, like: Node, source: Node, taps: tables.Tables) -> Node:
        return self._followed(tables.table_node(like, source, taps))

    def _made(self, like: Node, name: str, x: Node, shape: Shape, /, **params: object) -> Node:
        """A node of one of lax's primitives, which has no equation."""
        return self.add(Node(name, shape, like.dtype, [x], params, sources=like.sources))

    def _rewritten(self, node: Node) -> Node | None:
        x, name, rule = node.inputs[0], node.name, rule_of(node)
        dims = {cut.dim: axis for axis, cut in self.flows.cuts(x).items()}
        if name == "jaxpad_stencil" and not tables.has_windows(node, self.flows.cuts(x)):
            taps = tables.of_stencils(**node.params, ndim=len(x.shape))
            return self._table(node, x, taps)
        if name in ("jaxpad_conv", "jaxpad_conv_transpose"):
            return self._without_borders(node)
        if name in ("rev", "slice") and self._goes_far(node, dims):
            return self._table(node, x, tables.of_a_copy(node) or {})
        if name == "concatenate":
            if not any(self._is_cut(part, node.params["dimension"]) for part in node.inputs):
                return None
            if joined := tables.of_a_join(node):
                return self._followed(joined)
            is_flat = any(len(self._factors(a, node.params["dimension"])) > 1 for a in node.inputs)
            # A class token joins the flattened grid. Attention holds as much for its keys anyway.
            fits = size_in_bytes(node) <= SMALL or all(map(self.flows.has_shrunk, node.inputs))
            return self._whole(node) if is_flat and fits else None
        if x.name == "sort" and name in by_sums.BY_RANK and (y := self._as_a_selection(node)):
            return y
        if isinstance(rule, reductions.Search) and self._is_cut(x, dim := node.params["axes"][0]):
            return self.in_place_of(
                node, partial(by_sums.index_of_extreme, node, self._factors(x, dim)), [x]
            )
        if isinstance(rule, reductions.Running) and self._is_cut(x, node.params["axis"]):
            return self._in_blocks(node)
        if name == "gather" and set(node.params["dimension_numbers"].start_index_map) & set(dims):
            return self._as_copies(node)
        if isinstance(rule, gathers.Scatter | gathers.DynamicUpdate):
            return self._as_a_pad(node)
        if name == "reshape" and (order := node.params["dimensions"]):
            return self.in_place_of(node, lambda x: x.transpose(order).reshape(node.shape), [x])
        if name == "dot_general":
            return self._as_a_resize(node)
        if name in _GLOBAL_POOLS:
            return self._as_a_reduction(node)
        if name == "jaxpad_place" and isinstance(node.params["regions"][0], Anywhere):
            return self._as_unpooling(node)
        return None

    def _is_cut(self, node: Node, dim: int) -> bool:
        return any(cut.dim == dim for cut in self.flows.of[node].cuts.values())

    def _factors(self, node: Node, dim: int) -> Shape:
        """Those of one dimension, into which a reshape may have merged tiled axes."""
        cuts = {
            a: Track(0, outer=c.outer) for a, c in self.flows.of[node].cuts.items() if c.dim == dim
        }
        return Factors.of((node.shape[dim],), cuts).shape

    def _as_copies(self, node: Node) -> Node | None:
        if not (found := tables.of_a_gather(node)):
            return None
        taps, order = found
        copies = self._table(node, node.inputs[0], taps)
        shape = tuple(copies.shape[dim] for dim in order)
        if order != sorted(order):
            copies = self._made(node, "transpose", copies, shape, permutation=tuple(order))
        params = {"new_sizes": node.shape, "dimensions": None}
        return (
            copies
            if shape == node.shape
            else self._made(node, "reshape", copies, node.shape, **params)
        )

    def _as_a_pad(self, node: Node) -> Node | None:
        """For a write of one known box, as in `x.at[:, 5:].add(y)`."""
        is_an_apply = node.name == "scatter" and node.params["update_jaxpr"] is not None
        if is_an_apply or not (box := gathers.written_box(node)):
            return None
        x, (updates, widths) = node.inputs[0], box
        has_a_cut_side = any(self._is_cut(x, dim) and any(own) for dim, own in enumerate(widths))
        if self.flows.of[x].cuts and not has_a_cut_side:
            return None

        def written(x: jax.Array, updates: jax.Array) -> jax.Array:
            updates = updates.reshape([n - sum(own) for n, own in zip(x.shape, widths)])
            is_new = jnp.pad(jnp.ones(updates.shape, bool), widths)
            combine = gathers.COMBINERS[node.name]
            return jnp.where(is_new, combine(x, jnp.pad(updates, widths)), x)

        return self.in_place_of(node, written, [x, updates])

    def _in_blocks(self, node: Node) -> Node:
        (x,), dim = node.inputs, node.params["axis"]
        if self.flows.is_small(x) or x.shape[dim] <= by_sums.BLOCK:
            return self._whole(node)
        *others, last = self._factors(x, dim)
        block = last if others else by_sums.BLOCK
        return self.in_place_of(node, partial(by_sums.running_total, node, block), [x])

    def _unsorted(self, node: Node, dims: Sequence[int]) -> Node | None:
        """Its elements in any order along the `dims`, as when `nanmedian` counts its numbers."""
        steps = []
        while len(set(node.inputs)) == 1 and isinstance(rule_of(node), Pointwise):
            steps.append(node)
            node = node.inputs[0]
        if node.name != "sort" or len(node.inputs) > 1:
            return None
        x, dim = node.inputs[0], node.params["dimension"]
        if dim not in dims or not self._is_cut(x, dim):
            return None
        for step in reversed(steps):
            x = self.add(_changed(step, [x] * len(step.inputs), step.shape, step.params))
        return x

    def _as_a_selection(self, node: Node) -> Node | None:
        """For a few elements of a sorted axis, as a percentile takes."""
        sort, *indices = node.inputs
        x, dim, params = sort.inputs[0], sort.params["dimension"], node.params
        is_real = jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)
        if len(sort.inputs) > 1 or not (is_real and self._is_cut(x, dim)) or self.flows.is_small(x):
            return None
        if self.flows.is_differentiated:  # The gradient goes to one of the ties.
            self.flows.take_whole(sort, {})
            return None
        if node.name == "gather":
            is_indexed = dim in params["dimension_numbers"].start_index_map
            is_of_ranks = is_indexed and params["slice_sizes"][dim] == 1
            count = math.prod(by_sums.ranks_of_a_row(node))
        else:
            is_of_ranks, count = not params.get("strides"), node.shape[dim]
        if not is_of_ranks or count > _MOST_RANKS:
            return None
        return self.in_place_of(node, partial(by_sums.BY_RANK[node.name], node, dim), [x, *indices])

    def _goes_far(self, node: Node, dims: dict[int, int]) -> bool:
        if node.name == "rev":
            return bool(set(node.params["dimensions"]) & set(dims))
        starts, limits = node.params["start_indices"], node.params["limit_indices"]
        shape, counts = node.inputs[0].shape, self.flows.counts
        return self.flows.stores_freely and any(
            is_far(shape[dim] - limits[dim] + starts[dim], shape[dim], counts[axis])
            for dim, axis in dims.items()
        )

    def _without_borders(self, node: Node) -> Node:
        plan, (x, *others) = node.params["plan"], node.inputs
        plan = plan.as_a_part()
        is_a_window = node.name == "jaxpad_conv" and all(w.mode != "wrap" for w in plan.windows)
        if plan.inner == plan or is_a_window:
            return self._followed(_changed(node, node.inputs, node.shape, {"plan": plan}))
        borders, params = [window.border for window in plan.windows], {"plan": plan.inner}
        taps = tables.of_stencils(borders, node.name != "jaxpad_conv", len(x.shape))
        if node.name == "jaxpad_conv":
            inputs = [self._table(node, x, taps), *others]
            return self._followed(_changed(node, inputs, node.shape, params))
        shape = plan.inner.grid_shape(x.shape, others[0].shape, is_fine=True)
        y = self._table(node, self._followed(_changed(node, [x, others[0]], shape, params)), taps)
        if len(others) == 1:
            return y
        channels = plan.layout(()).channel_axis % len(shape)
        spread = {"shape": y.shape, "broadcast_dimensions": (channels,)}
        bias = self._made(node, "broadcast_in_dim", others[1], y.shape, **spread)
        return self.add(Node("add", y.shape, y.dtype, [y, bias], sources=node.sources))

    def _as_a_resize(self, node: Node) -> Node | None:
        summed, (batch, _) = node.params["dimension_numbers"]
        for place, (x, matrix) in enumerate([node.inputs, node.inputs[::-1]]):
            if batch or len(summed[0]) != 1 or len(matrix.shape) != 2 or not matrix.is_known:
                continue
            (dim,), (inner,) = summed[place], summed[1 - place]
            own = [cut for cut in self.flows.cuts(x).values() if cut.dim == dim]
            if [cut.outer for cut in own] != [1]:
                continue
            if taps := tables.of_a_band(np.moveaxis(value_of(matrix), inner, 1)):
                resized = self._table(node, x, {dim: taps})
                order = [other for other in range(len(x.shape)) if other != dim]
                permutation = (*order, dim) if place == 0 else (dim, *order)
                return self._made(node, "transpose", resized, node.shape, permutation=permutation)
        return None

    def _as_a_reduction(self, node: Node) -> Node | None:
        """For a pool with one window, which is the whole of its axes."""
        (x,), params = node.inputs, node.params
        if node.name == "jaxpad_window_max":
            dims = () if params["with_taps"] else global_axes(params["regions"])
        else:
            sizes = params["window_dimensions"]
            dims = tuple(dim for dim, size in enumerate(sizes) if size > 1)
            is_global = all(x.shape[d] == sizes[d] and node.shape[d] == 1 for d in dims)
            keeps_others = np.prod(node.shape) * np.prod(sizes) == np.prod(x.shape)
            is_plain = not np.any(params["padding"]) and max(params["base_dilation"]) == 1
            dims = dims if is_global and keeps_others and is_plain else ()
        dims = tuple(dim % len(x.shape) for dim in dims)
        if not any(self._is_cut(x, dim) for dim in dims):
            return None
        if self.flows.is_differentiated:  # A pool gives its gradient to the first of its ties.
            return self._whole(node)
        shape = tuple(n for dim, n in enumerate(x.shape) if dim not in dims)
        reduced = self._made(node, _GLOBAL_POOLS[node.name], x, shape, axes=dims)
        params = {"new_sizes": node.shape, "dimensions": None}
        return self._made(node, "reshape", reduced, node.shape, **params)

    def _as_unpooling(self, node: Node) -> Node | None:
        x, writers = node.inputs
        if writers.name != "jaxpad_last_writers":
            return None
        return self._followed(
            _changed(node, [x, writers.inputs[0]], node.shape, node.params, "unpool")
        )


class _Elementwise(Speller):
    def custom_call(
        self, equation: JaxprEqn, body: ClosedJaxpr, inputs: list[Node], here: Sources
    ) -> list[Node]:
        custom = custom_of(equation, body, self.program)
        name = "custom_call" if is_elementwise(custom.body) else "call"
        return self.nodes(name, equation, inputs, {"custom": custom}, here)


def _adds_up(custom: Custom[Program]) -> bool:
    """Whether it and its derivative are elementwise. As tiles overlap, that must be linear too."""
    try:
        if not is_elementwise(custom.body):
            return False
        results, changes = (custom.rule(part, custom.varying) for part in ("results", "changes"))
    except Exception:  # A rule may refuse in any way. It does so again if it is needed.
        return False
    cotangents = changes.arguments[len(results.arguments) :]
    is_alone = is_elementwise(results) and is_elementwise(changes)
    return is_alone and (custom.is_forward or is_linear(changes, cotangents))


def _changed(node: Node, inputs: list[Node], shape: Shape, params: Params, name: str = "") -> Node:
    return Node(
        name or node.name,
        shape,
        node.dtype,
        inputs,
        params,
        node.equation,
        node.index,
        node.sources,
    )
