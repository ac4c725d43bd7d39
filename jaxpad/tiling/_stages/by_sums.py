"""Operations on a whole axis, written with the sums and the maxima that tiles can share."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.layout import with_lengths
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, Shape
from jaxpad._program.rule import replaced, rule_of
from jaxpad._program.rules.reductions import neutral_value

BLOCK = 16  # Positions that a running total is first taken over.
_BITS = 2  # Of a sorted element, that one pass over the tiles finds.


def index_of_extreme(node: Node, factors: Shape, x: jax.Array) -> jax.Array:
    """`factors` are those of the axis that the search goes along. The first NaN wins."""
    (dim,), dtype = node.params["axes"], node.dtype
    extreme = (jnp.max if node.name == "argmax" else jnp.min)(x, dim, keepdims=True)
    is_it = jnp.where((x != x).any(dim, keepdims=True), x != x, x == extreme)
    strides = (math.prod(factors[i + 1 :]) for i in range(len(factors)))
    places = sum(lax.broadcasted_iota(dtype, factors, i) * n for i, n in enumerate(strides))
    places = jnp.broadcast_to(along(jnp.ravel(places), dim, x.ndim), x.shape)
    return jnp.where(is_it, places, x.shape[dim]).min(dim)


def running_total(node: Node, block: int, x: jax.Array) -> jax.Array:
    """That within each block, joined to that of the blocks before it."""
    dim, is_reversed, combiner = (
        node.params["axis"],
        node.params["reverse"],
        rule_of(node).combiner(node),
    )
    length, wide = x.shape[dim], accumulator(x.dtype)
    neutral = neutral_value(node, combiner).astype(wide)

    def padded(x: jax.Array, before: int, after: int) -> jax.Array:
        return lax.pad(
            x, neutral, [(before * (d == dim), after * (d == dim), 0) for d in range(x.ndim)]
        )

    x = padded(x.astype(wide), 0, -length % block)
    blocks = x.reshape(*x.shape[:dim], -1, block, *x.shape[dim + 1 :])
    within = compute(node, [blocks], node.params | {"axis": dim + 1})
    totals = compute(node, [_TOTALS[combiner](blocks, dim + 1)])
    earlier = padded(totals, -1, 1) if is_reversed else padded(totals, 1, -1)
    y = getattr(jnp, combiner)(jnp.expand_dims(earlier, dim + 1), within).reshape(x.shape)
    return lax.slice_in_dim(y, 0, length, axis=dim).astype(node.dtype)


_TOTALS: dict[str, Callable[[jax.Array, int], jax.Array]] = {
    "add": jnp.sum,
    "multiply": jnp.prod,
    "maximum": jnp.max,
    "minimum": jnp.min,
    "logaddexp": jax.nn.logsumexp,
}


def _slice(node: Node, dim: int, x: jax.Array) -> jax.Array:
    params, count = node.params, node.shape[dim]
    ranks = along(jnp.arange(count) + params["start_indices"][dim], dim, x.ndim)
    ends = {"start_indices": 0, "limit_indices": count}
    box = {name: replaced(params[name], dim, n) for name, n in ends.items()}
    return compute(node, [_at_ranks(x, ranks, dim)], params | box)


def _dynamic_slice(node: Node, dim: int, x: jax.Array, *starts: jax.Array) -> jax.Array:
    count = node.shape[dim]
    ranks = along(jnp.arange(count) + starts[dim].clip(0, x.shape[dim] - count), dim, x.ndim)
    return compute(node, [_at_ranks(x, ranks, dim), *starts])  # The start on `dim` clamps to 0.


def ranks_of_a_row(gather: Node) -> Shape:
    """The shape of the indices that it applies to each row."""
    batch = gather.params["dimension_numbers"].start_indices_batching_dims
    return with_lengths(gather.inputs[1].shape[:-1], [(dim, 1) for dim in batch])


def _gather(node: Node, dim: int, x: jax.Array, indices: jax.Array) -> jax.Array:
    numbers, shape = node.params["dimension_numbers"], ranks_of_a_row(node)
    column, count = numbers.start_index_map.index(dim), math.prod(shape)
    ranks = indices[..., column].clip(0, x.shape[dim] - 1)
    places = jnp.arange(count, dtype=ranks.dtype).reshape(shape)
    if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        places = jnp.where(ranks == indices[..., column], places, count)
    batch = len(numbers.operand_batching_dims)
    rows = jnp.moveaxis(ranks, numbers.start_indices_batching_dims, range(batch))
    rows = rows.reshape(*rows.shape[:batch], count, *[1] * (x.ndim - batch - 1))
    rows = jnp.moveaxis(rows, range(batch + 1), (*numbers.operand_batching_dims, dim))
    return compute(node, [_at_ranks(x, rows, dim), indices.at[..., column].set(places)])


# Each does what its node does to `jnp.sort(x, dim)`.
BY_RANK: dict[str, Callable[..., jax.Array]] = {
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "slice": _slice,
}


def _at_ranks(x: jax.Array, ranks: jax.Array, dim: int) -> jax.Array:
    """The elements with those ranks along `dim`. Each pass counts, to find a few more bits."""
    keys, width = _in_order(x), 8 * x.dtype.itemsize
    found = jnp.zeros(with_lengths(x.shape, [(dim, ranks.shape[dim])]), keys.dtype)
    for shift in range(width - _BITS, -1, -_BITS):
        digits = jnp.zeros_like(found)
        for digit in range(1, 2**_BITS):
            bounds = jnp.unstack(found | np.array(digit << shift, keys.dtype), axis=dim)
            counts = [(keys < jnp.expand_dims(bound, dim)).sum(dim) for bound in bounds]
            digits += (jnp.stack(counts, dim) <= ranks).astype(keys.dtype)
        found |= digits << shift
    return _from_keys(found, x.dtype)


def _in_order(x: jax.Array) -> jax.Array:
    """Unsigned integers that sort as `x` does. Every NaN comes last."""
    unsigned, top = _unsigned(x.dtype)
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger):
        return x
    bits = lax.bitcast_convert_type(x, unsigned)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return bits ^ top
    return jnp.where(x != x, top | ~top, jnp.where(bits >= top, ~bits, bits | top))


def _from_keys(keys: jax.Array, dtype: np.dtype) -> jax.Array:
    _, top = _unsigned(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return lax.bitcast_convert_type(jnp.where(keys >= top, keys ^ top, ~keys), dtype)
    return keys if dtype == keys.dtype else lax.bitcast_convert_type(keys ^ top, dtype)


def _unsigned(dtype: np.dtype) -> tuple[np.dtype, np.ndarray]:
    """The type of that width, and its highest bit."""
    unsigned = np.dtype(f"uint{8 * dtype.itemsize}")
    return unsigned, np.array(1 << (8 * dtype.itemsize - 1), unsigned)
