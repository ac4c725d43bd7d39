"""The program for one tile of a stage. It is the same for every tile, whose place is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, keep, part, take
from jaxpad._plan.border import Border
from jaxpad._plan.regions import Mean
from jaxpad._primitives.moments import Axes
from jaxpad._primitives.picking import last_writers, place
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, Shape
from jaxpad._program.rule import Crossing, Outside, masked, rule_of
from jaxpad._program.rules import reductions, sources, windows
from jaxpad.tiling._stages import tables
from jaxpad.tiling._stages.cuts import Span, tile_shape
from jaxpad.tiling._stages.demands import Demands, Piece, Use

_FAR = 2**29  # An end that is this far from a tile does not matter to it, and fits in int32.
Ends = tuple[np.ndarray, np.ndarray]  # For each tile, where a part of it starts and where it ends.


def compute_whole(node: Node, operands: Sequence[jax.Array]) -> jax.Array:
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
        self.demands, self.indices = demands, list(indices)
        self.values: dict[Piece, jax.Array] = {}
        self._counted: dict[tuple[Piece, Axes], jax.Array] = {}
        self._rows: dict[tuple[int, bytes], jax.Array] = {}

    def run(self, given: Mapping[Piece, jax.Array], outputs: Sequence[Use]) -> list[jax.Array]:
        """`given` has the pieces that are read. Their shapes, and the outputs', are in factors."""
        for piece in self.demands.pieces:
            shape = tile_shape(piece.node.shape, piece.cuts, piece.lengths)
            if piece.operands is not None:
                self.values[piece] = self._compute(piece, piece.operands, shape)
            elif piece in given:
                self.values[piece] = given[piece].reshape(shape) if piece.cuts else given[piece]
            else:
                self.values[piece] = compute(piece.node, [])
        # Nothing is stored from where these have zeros, and so XLA can write those in place.
        self.values |= {piece: x for (piece, _), x in self._counted.items()}
        return [_in_factors(use, self._part(use)) for use in outputs]

    def _own(self, axis: int, numbers: np.ndarray) -> jax.Array:
        """This tile's, of a number for each tile. Many layers have the same."""
        numbers = np.clip(numbers, -_FAR, _FAR).astype(np.int32)
        if (key := (axis, numbers.tobytes())) not in self._rows:
            self._rows[key] = self._row(axis, numbers)
        return self._rows[key]

    def _row(self, axis: int, rows: np.ndarray) -> jax.Array:
        return lax.dynamic_index_in_dim(
            rows, self.indices[axis], 0, False, allow_negative_indices=False
        )

    def _ends(self, use: Use, axis: int) -> tuple[jax.Array, jax.Array]:
        """Those of the grid, counted from the start of what is used."""
        starts, ends = _grid_in(use, axis)
        return self._own(axis, starts), self._own(axis, ends)

    def _part(self, use: Use, value: jax.Array | None = None) -> jax.Array:
        """With the border written out, where its window copies one."""
        piece = use.piece
        x = value = self.values[piece] if value is None else value
        for axis, span in use.spans.items():
            link, held = use.windows.get(axis), piece.spans[axis]
            copies = (
                link and link.mode != "constant" and not span.is_inside(piece.factors.length(axis))
            )
            if span.length == held.length and not copies:
                continue
            if x is value:
                x = x.reshape(piece.factors.of_a_tile(piece.lengths))
            whole, offsets, dim = x, span.starts - held.starts, piece.factors.dims[axis]
            if np.ptp(offsets):
                x = part(x, self._own(axis, offsets), span.length, dim)
            else:
                x = lax.slice_in_dim(x, int(offsets[0]), int(offsets[0]) + span.length, axis=dim)
            if link and copies:
                x = self._with_copies(use, axis, x, whole, link.mode)
        if x is value:
            return x
        lengths = {axis: span.length for axis, span in use.spans.items()}
        return x.reshape(tile_shape(piece.node.shape, piece.cuts, lengths))

    def _with_copies(
        self, use: Use, axis: int, x: jax.Array, held: jax.Array, mode: str
    ) -> jax.Array:
        (start, end), dim = self._ends(use, axis), use.piece.factors.dims[axis]
        offset = self._own(axis, use.spans[axis].starts - use.piece.spans[axis].starts)
        border = Border(dim, end - start, start, 0, mode)  # type: ignore[arg-type]

        def copies(_: jax.Array, strip: range) -> jax.Array:
            return take(
                held, border.sources(arange(len(strip)) + strip.start) + start + offset, dim
            )

        return _overwritten(x, dim, *_grid_in(use, axis), copies)

    def _masked(self, use: Use, x: jax.Array, axes: Iterable[int], fill: ArrayLike) -> jax.Array:
        """With `fill` where the positions on those axes lie outside the grid."""
        factors, shape = use.piece.factors, jnp.shape(x)
        outer = [axis for axis in axes if not use.spans[axis].is_inside(factors.length(axis))]
        if outer and jnp.ndim(fill):
            fill = _in_factors(use, jnp.broadcast_to(fill, shape))
        for axis in outer:
            x = self._kept(_in_factors(use, x), axis, factors.dims[axis], _grid_in(use, axis), fill)
        return x.reshape(shape) if outer else x

    def _kept(self, x: jax.Array, axis: int, dim: int, ends: Ends, fill: ArrayLike) -> jax.Array:
        """With `fill` outside those ends."""
        start, end = (self._own(axis, own) for own in ends)

        def filled(x: jax.Array, strip: range) -> jax.Array:
            positions = along(arange(len(strip)) + strip.start, dim, x.ndim)
            cut = partial(
                lax.slice_in_dim, start_index=strip.start, limit_index=strip.stop, axis=dim
            )
            other = cut(jnp.asarray(fill)) if jnp.ndim(fill) else fill
            return keep((positions >= start) & (positions < end), cut(x), other)

        return _overwritten(x, dim, *ends, filled)

    def _sum(self, node: Node, use: Use) -> jax.Array:
        """It takes the halo too, as zeros. Cutting that off would copy each term."""
        axes = tuple(a for a in use.spans if use.piece.cuts[a].dim in node.params["axes"])
        held = use._replace(spans=use.spans | {axis: use.piece.spans[axis] for axis in axes})
        return compute(node, [self._part(held, self._own_terms(use.piece, axes))])

    def _own_terms(self, piece: Piece, axes: Axes) -> jax.Array:
        """With zeros in place of what is another tile's on those axes, or no tile's."""
        if (piece, axes) in self._counted:
            return self._counted[piece, axes]
        x, factors = self.values[piece], piece.factors
        if piece.operands and _keeps_zeros(piece, piece.operands):
            terms = self._part(piece.operands[0], self._own_terms(piece.operands[0].piece, axes))
            operands = [terms] * len(piece.operands)
            return rule_of(piece.node).for_piece(piece.node, operands, x.shape, [])
        y = jnp.reshape(x, factors.of_a_tile(piece.lengths))
        for axis in axes:
            total, first = factors.length(axis), piece.spans[axis].starts
            starts, length = Span.evenly(total, self.demands.stage.counts[axis])
            ends = starts - first, np.minimum(starts + length, total) - first
            y = self._kept(y, axis, factors.dims[axis], ends, 0)
        return self._counted.setdefault((piece, axes), y.reshape(x.shape))

    def _compute(self, piece: Piece, uses: list[Use], shape: Shape) -> jax.Array:
        node, rule = piece.node, rule_of(piece.node)
        if node.name == "reduce_sum" and self.demands.flows.of[node].summed:
            return self._sum(node, *uses)
        operands = list(map(self._part, uses))
        if piece.tables or node.name == "table":
            return self._from_tables(piece, operands[0])
        if isinstance(rule, windows.Join) and any(use.windows for use in uses):
            y = jnp.zeros(shape, node.dtype)
            for use, x in zip(uses, operands):
                y = self._masked(use, x, use.windows, y) if use.windows else y
            return y

        def fill(place: int, x: jax.Array, outside: Outside) -> jax.Array:
            use = uses[place]
            if outside.dims is not None:
                axes = [axis for axis in use.spans if use.piece.cuts[axis].dim in outside.dims]
            elif outside.is_for_gradients:
                axes = list(use.spans)
            else:
                axes = [axis for axis, link in use.windows.items() if link.mode == "constant"]
            return self._masked(use, x, axes, outside.among(operands))

        operands = masked(node, operands, fill, self.demands.flows.is_differentiated)
        if isinstance(rule, reductions.Product) and uses[1].spans and not uses[0].spans:
            return _product_with_the_tile_first(node, *operands)
        crossings = (
            [self._crossing(piece, uses[0], axis) for axis in uses[0].windows] if uses else []
        )
        y = rule.for_piece(node, operands, shape, crossings)
        for axis, cut in piece.cuts.items():
            if isinstance(rule, sources.Iota) and cut.dim == node.params["dimension"]:
                y = y + self._row(axis, piece.spans[axis].starts).astype(y.dtype)
        return y

    def _crossing(self, piece: Piece, use: Use, axis: int) -> Crossing:
        """Every tile counts positions as the first does."""
        inputs, outputs = (
            range(int(span.starts[0]), int(span.starts[0]) + span.length)
            for span in (use.spans[axis], piece.spans[axis])
        )
        link, (start, end) = use.windows[axis], (n + inputs.start for n in self._ends(use, axis))
        after = getattr(link.window.regions, "after", 0) if isinstance(link.window, Mean) else 0
        return Crossing(link, use.piece.cuts[axis].dim, inputs, outputs, start, end, end + after)

    def _from_tables(self, piece: Piece, x: jax.Array) -> jax.Array:
        own = dict(piece.tables)
        for axis, cut in piece.cuts.items():
            if cut.dim in own:
                own[cut.dim] = jax.tree.map(lambda rows, a=axis: self._row(a, rows), own[cut.dim])
        return tables.apply(x, own, piece.node.dtype)


def _in_factors(use: Use, x: jax.Array) -> jax.Array:
    lengths = {axis: span.length for axis, span in use.spans.items()}
    return jnp.reshape(x, use.piece.factors.of_a_tile(lengths))


def _grid_in(use: Use, axis: int) -> Ends:
    starts = use.spans[axis].starts
    return -starts, use.piece.factors.length(axis) - starts


def _keeps_zeros(piece: Piece, uses: Sequence[Use]) -> bool:
    """Whether it has the positions of one operand, and is zero where that is."""
    node, source = piece.node, uses[0].piece
    is_a_power = node.name == "integer_pow" and node.params["y"] > 0
    if not (is_a_power or node.name in ("mul", "reshape", "square")) or len(set(node.inputs)) > 1:
        return False
    return all(
        axis in source.spans and source.factors.length(axis) == piece.factors.length(axis)
        for axis in piece.spans
    )


def _overwritten(
    x: jax.Array,
    dim: int,
    starts: np.ndarray,
    ends: np.ndarray,
    values: Callable[[jax.Array, range], jax.Array],
) -> jax.Array:
    """With new `values` in the strips that any tile has outside its ends. XLA writes in place."""
    length = x.shape[dim]
    head, tail = np.clip([starts.max(), ends.min()], 0, length).tolist()
    if tail - head < length / 2:
        return values(x, range(length))
    for strip in filter(None, [range(head), range(tail, length)]):
        x = lax.dynamic_update_slice_in_dim(x, values(x, strip), strip.start, dim)
    return x
