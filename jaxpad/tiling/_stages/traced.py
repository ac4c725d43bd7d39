"""Runs the stages under `jit` or `grad`. Each is a scan, and what it stores is an array."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxpad._accelerate.rewrite import Rewriter
from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.dtypes import accumulator
from jaxpad._program.derivatives import Arrays, with_derivative
from jaxpad._program.read.graph import Node, evaluate
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.reductions import NEUTRAL
from jaxpad.tiling._stages.demands import Demands, Piece, Use
from jaxpad.tiling._stages.flows import Flows
from jaxpad.tiling._stages.plan import Plan, inputs_of
from jaxpad.tiling._stages.tile import Tile, compute_whole


def run_traced(plan: Plan, arrays: Arrays) -> Arrays:
    stores = dict(zip(plan.arguments, arrays))
    calls: dict[int, Arrays] = {}

    def whole(node: Node, operands: list[jax.Array]) -> jax.Array:
        if node.name != "call":
            return compute_whole(node, operands)
        if id(node.inputs) not in calls:
            calls[id(node.inputs)] = _call_in_tiles(node, operands, plan.flows)
        return calls[id(node.inputs)][node.index]

    for demands in plan.stages:
        pieces = inputs_of(demands)
        sources = evaluate([piece.node for piece in pieces], stores, whole)
        stores.update(zip(demands.stage.outputs, _run_stage(demands, dict(zip(pieces, sources)))))
    return evaluate(plan.results, stores, whole)


def _call_in_tiles(call: Node, operands: Arrays, flows: Flows) -> Arrays:
    """Its custom derivative may do anything with whole arrays, so each part is tiled on its own."""

    def run(program: ClosedJaxpr, arrays: Arrays, _: None) -> Arrays:
        cuts = [call.params["cuts"].get(jnp.shape(array), {}) for array in arrays]
        own = Flows(flows.counts, is_differentiated=True, stores_freely=flows.stores_freely)
        return run_traced(Plan(program, cuts, own), arrays)

    return with_derivative(call.params["custom"], run, operands, None)


def _run_stage(demands: Demands, sources: Mapping[Piece, jax.Array]) -> list[jax.Array]:
    counts = demands.stage.counts
    # Each tile narrows what they all read again, so that its gradient is summed in a wide type.
    is_wide = demands.flows.is_differentiated
    shared = {p: _in_float32(a) if is_wide else a for p, a in sources.items() if not p.cuts}

    @partial(jax.checkpoint, prevent_cse=False)
    def run(indices: jax.Array) -> list[jax.Array]:
        given = {
            piece: _read(source, piece, indices) if piece.cuts else _like(shared[piece], source)
            for piece, source in sources.items()
        }
        return Rewriter().call(lambda: Tile(demands, indices).run(given, demands.outputs))

    def step(targets: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
        indices = jnp.stack(jnp.unravel_index(number, counts))
        outputs = zip(targets, run(indices), demands.outputs)
        return [_write(target, y, use, indices, demands) for target, y, use in outputs], None

    def blank(use: Use) -> jax.Array:
        lengths = {axis: int(span.starts[-1]) + span.length for axis, span in use.spans.items()}
        node, shape = use.piece.node, use.piece.factors.of_a_tile(lengths)
        if not demands.flows.of[node].summed:
            return jnp.zeros(shape, node.dtype)
        dtype = accumulator(node.dtype)
        return jnp.full(shape, NEUTRAL[rule_of(node).combiner(node)](dtype), dtype)

    filled = lax.scan(step, list(map(blank, demands.outputs)), arange(math.prod(counts)))[0]
    return [
        lax.slice(y, (0,) * y.ndim, use.piece.factors.shape)
        .reshape(use.piece.node.shape)
        .astype(use.piece.node.dtype)
        for y, use in zip(filled, demands.outputs)
    ]


def _in_float32(x: jax.Array) -> jax.Array:
    is_narrow = isinstance(x, jax.core.Tracer) and x.dtype in (jnp.bfloat16, jnp.float16)
    return x.astype(jnp.float32) if is_narrow else x


def _like(x: jax.Array, original: jax.Array) -> jax.Array:
    return x if x is original else x.astype(original.dtype)


def _read(source: jax.Array, piece: Piece, indices: jax.Array) -> jax.Array:
    """A gather's gradient is added in place. A slice's would go through an array of zeros."""
    factors = piece.factors
    axes = sorted(piece.cuts, key=factors.dims.__getitem__)
    positions = []
    for place, axis in enumerate(axes):
        if axis in piece.listed:
            own = jnp.asarray(piece.listed[axis], jnp.int32)[indices[axis]]
        else:
            span = piece.spans[axis]
            own = jnp.asarray(span.starts, jnp.int32)[indices[axis]] + arange(span.length)
        positions.append(along(own, place, len(axes)))
    dims = tuple(factors.dims[axis] for axis in axes)
    others = tuple(dim for dim in range(len(factors.shape)) if dim not in dims)
    return lax.gather(
        jnp.reshape(source, factors.shape),
        jnp.stack(jnp.broadcast_arrays(*positions), -1),
        lax.GatherDimensionNumbers(others, dims, dims),
        factors.of_a_tile(dict.fromkeys(axes, 1)),
        mode="clip",
    )


def _write(
    target: jax.Array, y: jax.Array, use: Use, indices: jax.Array, demands: Demands
) -> jax.Array:
    node, corner = use.piece.node, [jnp.zeros_like(indices[0])] * y.ndim
    for axis, span in use.spans.items():
        corner[use.piece.factors.dims[axis]] = jnp.asarray(span.starts, indices.dtype)[
            indices[axis]
        ]
    if demands.flows.of[node].summed:
        combiner = rule_of(node).combiner(node)
        for axis in demands.axes_without(use):
            y = keep(indices[axis] == 0, y, NEUTRAL[combiner](y.dtype))
        so_far = lax.dynamic_slice(target, corner, y.shape, allow_negative_indices=False)
        y = getattr(jnp, combiner)(so_far, y.astype(so_far.dtype))
    return lax.dynamic_update_slice(target, y, corner, allow_negative_indices=False)
