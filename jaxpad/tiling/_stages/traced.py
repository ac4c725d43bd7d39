"""Runs the stages under `jit` or `grad`. Each is a scan, and what it stores is an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.dtypes import accumulator
from jaxpad._program.graph import Node
from jaxpad.tiling._gradients import narrowed, when_differentiated, widened
from jaxpad.tiling._stages.custom import lost_derivative
from jaxpad.tiling._stages.demands import Demands, Piece, Use
from jaxpad.tiling._stages.plan import Plan, inputs_of
from jaxpad.tiling._stages.tile import Tile


def run_traced(plan: Plan, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    stores: dict[Node, Any] = dict(zip(plan.arguments, arrays))
    for demands in plan.stages:
        pieces = inputs_of(demands)
        sources = plan.evaluate([piece.node for piece in pieces], stores)
        stores.update(zip(demands.stage.outputs, _run_stage(demands, dict(zip(pieces, sources)))))
    results = plan.evaluate(plan.results, stores)

    def refuse() -> None:
        raise lost_derivative(plan.lost_derivatives[0])

    return when_differentiated(refuse, results) if plan.lost_derivatives else results


def _run_stage(demands: Demands, sources: dict[Piece, Any]) -> list[jax.Array]:
    counts = demands.stage.counts
    shared = {piece: widened(source) for piece, source in sources.items() if not piece.cuts}

    @partial(jax.checkpoint, prevent_cse=False)
    def run(indices: jax.Array) -> list[jax.Array]:
        given = {
            piece: _read(source, piece, indices) if piece.cuts else narrowed(shared[piece], source)
            for piece, source in sources.items()
        }
        return Tile(demands, indices).run(given)

    def step(targets: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
        indices = jnp.stack(jnp.unravel_index(number, counts))
        outputs = zip(targets, run(indices), demands.outputs)
        return [_write(target, y, use, indices, demands) for target, y, use in outputs], None

    def blank(use: Use) -> jax.Array:
        lengths = {axis: counts[axis] * span.length for axis, span in use.spans.items()}
        node = use.piece.node
        dtype = accumulator(node.dtype) if demands.flows.of[node].summed else node.dtype
        return jnp.zeros(use.piece.factors.of_a_tile(lengths), dtype)

    filled = lax.scan(step, list(map(blank, demands.outputs)), arange(math.prod(counts)))[0]
    return [
        lax.slice(y, (0,) * y.ndim, use.piece.factors.shape)
        .reshape(use.piece.node.shape)
        .astype(use.piece.node.dtype)
        for y, use in zip(filled, demands.outputs)
    ]


def _read(source: Any, piece: Piece, indices: jax.Array) -> Any:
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
    corner = [jnp.zeros_like(indices[0])] * y.ndim
    for axis, span in use.spans.items():
        corner[use.piece.factors.dims[axis]] = indices[axis] * span.length
    if demands.flows.of[use.piece.node].summed:
        for axis in demands.axes_without(use):
            y = keep(indices[axis] == 0, y)
        so_far = lax.dynamic_slice(target, corner, y.shape, allow_negative_indices=False)
        y = so_far + y.astype(so_far.dtype)
    return lax.dynamic_update_slice(target, y, corner, allow_negative_indices=False)
