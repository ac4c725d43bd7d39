"""The program for one tile of a stage. It is the same for every tile, whose place is traced."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, arange, keep, part
from jaxpad._primitives.picking import last_writers, place
from jaxpad._program import rebind
from jaxpad._program.evaluate import compute
from jaxpad._program.filler import fill_of, harmless_value, neutral_value
from jaxpad._program.graph import Node
from jaxpad.tiling._stages import custom, tables
from jaxpad.tiling._stages.cuts import tile_shape
from jaxpad.tiling._stages.demands import Demands, Piece, Use


def compute_whole(node: Node, operands: Sequence[Any]) -> Any:
    if node.name == "table":
        return tables.apply(operands[0], node.params["tables"], node.dtype)
    if node.name == "unpool":
        regions = node.params["regions"]
        return place(operands[0], last_writers(operands[1], regions), regions)
    return compute(node, operands)


def is_a_literal(node: Node) -> bool:
    return node.name == "empty" or (node.name == "constant" and node.is_known and not node.shape)


def _product_with_the_tile_first(node: Node, whole: jax.Array, tile: jax.Array) -> jax.Array:
    """Otherwise XLA would turn attention's values for every tile, and all its weights too."""
    summed, batches = node.params["dimension_numbers"]
    changes = {"dimension_numbers": (summed[::-1], batches[::-1])}
    if isinstance(node.params["precision"], tuple):
        changes["precision"] = node.params["precision"][::-1]
    y = compute(node, [tile, whole], node.params | changes)
    first, count = len(batches[0]), whole.ndim - len(summed[0]) - len(batches[0])
    return jnp.moveaxis(y, range(y.ndim - count, y.ndim), range(first, first + count))


class Tile:
    """`indices` has the tile's number on each axis."""

    def __init__(self, demands: Demands, indices: jax.Array) -> None:
        self.demands, self.indices = demands, indices
        self.values: dict[Piece, Any] = {}

    def run(self, given: dict[Piece, Any]) -> list[jax.Array]:
        """`given` has the pieces that are read. Their shapes, and the outputs', are in factors."""
        for piece in self.demands.pieces:
            if piece.operands is not None:
                self.values[piece] = self._compute(piece, piece.operands)
            elif piece in given:
                shape = tile_shape(piece.node.shape, piece.cuts, piece.lengths)
                self.values[piece] = given[piece].reshape(shape) if piece.cuts else given[piece]
            else:
                self.values[piece] = compute(piece.node, [])
        return [self._in_factors(use, self._part(use)) for use in self.demands.outputs]

    def _own(self, axis: int, rows: Any) -> jax.Array:
        """This tile's row."""
        return jnp.asarray(rows)[self.indices[axis]]

    def _in_factors(self, use: Use, x: jax.Array) -> jax.Array:
        lengths = {axis: span.length for axis, span in use.spans.items()}
        return jnp.reshape(x, use.piece.factors.of_a_tile(lengths))

    def _part(self, use: Use) -> Any:
        piece, x = use.piece, self.values[use.piece]
        for axis, span in use.spans.items():
            if span.length == piece.spans[axis].length:
                continue
            if x is self.values[piece]:
                x = x.reshape(piece.factors.of_a_tile(piece.lengths))
            offsets, dim = span.starts - piece.spans[axis].starts, piece.factors.dims[axis]
            if np.ptp(offsets):
                x = part(x, self._own(axis, offsets), span.length, dim)
            else:
                x = lax.slice_in_dim(x, int(offsets[0]), int(offsets[0]) + span.length, axis=dim)
        if x is self.values[piece]:
            return x
        lengths = {axis: span.length for axis, span in use.spans.items()}
        return x.reshape(tile_shape(piece.node.shape, piece.cuts, lengths))

    def _masked(self, use: Use, x: Any, axes: Any, fill: Any) -> Any:
        """With `fill` where the positions on those axes lie outside the grid."""
        factors, shape = use.piece.factors, jnp.shape(x)
        for axis in axes:
            span, total, dim = use.spans[axis], factors.length(axis), factors.dims[axis]
            if span.is_inside(total):
                continue
            x = self._in_factors(use, x)
            positions = self._own(axis, span.starts) + arange(span.length)
            is_inside = along((positions >= 0) & (positions < total), dim, x.ndim)
            head, tail = -int(span.starts.min()), total - int(span.starts.max())
            if jnp.ndim(fill) or tail - head < span.length / 2 or self.demands.flows.is_traced:
                x = keep(is_inside, x, self._in_factors(use, fill) if jnp.ndim(fill) else fill)
                continue
            # Only these strips are ever outside, and XLA changes them in place.
            for start, stop in (0, head), (tail, span.length):
                if start < stop:
                    strip = partial(lax.slice_in_dim, start_index=start, limit_index=stop, axis=dim)
                    x = lax.dynamic_update_slice_in_dim(
                        x, keep(strip(is_inside), strip(x), fill), start, dim
                    )
        return x if jnp.shape(x) == shape else x.reshape(shape)

    def _compute(self, piece: Piece, uses: list[Use]) -> Any:
        node, operands = piece.node, list(map(self._part, uses))
        shape, flows = tile_shape(node.shape, piece.cuts, piece.lengths), self.demands.flows
        if piece.tables:
            return self._from_tables(piece, operands[0])
        if node.name == "table":
            return operands[0]
        if node.name == "concatenate" and any(use.windows for use in uses):
            y = jnp.zeros(shape, node.dtype)
            for use, x in zip(uses, operands):
                y = self._masked(use, x, use.windows, y) if use.windows else y
            return y

        for i, use in enumerate(uses):
            if summed := use.spans.keys() - piece.spans.keys():
                operands[i] = self._masked(use, operands[i], summed, neutral_value(node))
            elif flows.is_traced and (value := harmless_value(node, i)) is not None:
                operands[i] = self._masked(use, operands[i], use.spans, value)
        if node.name == "custom_call":
            return custom.on_a_tile(node, operands, shape)
        if node.name == "dot_general" and uses[1].spans and not uses[0].spans:
            return _product_with_the_tile_first(node, *operands)

        params = rebind.resized_params(node, operands, shape)
        windows = uses[0].windows if uses else {}
        if windows and node.name != "slice":
            operands[0] = self._masked(uses[0], operands[0], windows, fill_of(node, operands))
        for axis, link in windows.items():
            inputs, outputs = (
                range(int(span.starts[0]), int(span.starts[0]) + span.length)
                for span in (uses[0].spans[axis], piece.spans[axis])
            )
            dim = uses[0].piece.cuts[axis].dim
            params = rebind.windowed_params(node, params, link, dim, inputs, outputs)
        if windows and rebind.gives_taps(node):
            is_real = self._masked(uses[0], jnp.ones_like(operands[0], bool), windows, False)
            return rebind.winning_taps(node, params, operands[0], is_real)
        y = compute(node, operands, params)
        for axis, cut in piece.cuts.items():
            if node.name == "iota" and cut.dim == params["dimension"]:
                y = y + self._own(axis, piece.spans[axis].starts).astype(y.dtype)
        return y

    def _from_tables(self, piece: Piece, x: jax.Array) -> jax.Array:
        own = dict(piece.tables)
        for axis, cut in piece.cuts.items():
            if cut.dim in own:
                own[cut.dim] = jax.tree.map(lambda rows, a=axis: self._own(a, rows), own[cut.dim])
        return tables.apply(x, own, piece.node.dtype)
