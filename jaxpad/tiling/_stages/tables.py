"""Operations whose outputs may read any positions: wraps, rolls, flips, borders and resizes.

Each becomes a node "table", with a list of taps for every output of the dimensions that it changes.
Its operand is read from a store, so a tile can have whatever positions it lists.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.axes import along, keep, take
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.stencil import Stencil, only_copies
from jaxpad._plan.table import tabulate
from jaxpad._program.read.compute import value_of
from jaxpad._program.read.graph import Fault, Node
from jaxpad._program.rule import link_of, other_dims, rule_of
from jaxpad.tiling._stages.cuts import Cuts

NO_TAP = -1
_LONGEST_PERIOD = 64  # Outputs. A tile is lengthened to whole periods.
_MOST_GATHERS = 16  # A longer row of taps is gathered at once.
_WIDEST_BAND = 256  # Of a matrix that is taken for a resize, and not for a dense layer.


class Taps(NamedTuple):
    """A row for each output. Without weights, a row has one position, which it copies."""

    positions: Any
    weights: Any = None


Tables = dict[int, Taps]  # By dimension.


def table_node(like: Node, source: Node, tables: Tables) -> Node:
    """Copies of copies are read from their first source, so that nothing between is stored."""
    if all(taps.weights is None for taps in tables.values()):
        source, earlier = _as_copies(source)
        tables = _composed(earlier, tables)
    shape = [len(tables[d].positions) if d in tables else n for d, n in enumerate(source.shape)]
    params = {"tables": tables}
    return Node("table", tuple(shape), like.dtype, [source], params, sources=like.sources)


def copying(positions: np.ndarray) -> Taps:
    return Taps(np.asarray(positions, np.int32).reshape(-1, 1))


def has_windows(stencil: Node, cuts: Cuts) -> bool:
    """Whether its taps repeat soon along those axes, so that it needs no table."""
    try:
        for cut in cuts.values():
            link = link_of(stencil, 0, cut)
            if link.window is not None:
                rule_of(stencil).check_movable(stencil, link)
            if link.ratio.numerator > _LONGEST_PERIOD:
                return False
    except Fault:
        return False
    return True


def of_stencils(stencils: Sequence[Stencil], transposed: bool, ndim: int) -> Tables:
    weighing = [stencil for stencil in stencils if not only_copies(stencil)]
    if any(getattr(stencil, "to_bytes", False) for stencil in weighing):
        raise Fault("rounds bytes after each axis", way_out="resize floats")
    return {stencil.axis % ndim: _of_stencil(stencil, transposed) for stencil in stencils}


def _of_stencil(stencil: Stencil, transposed: bool) -> Taps:
    table = tabulate(stencil, transposed)
    rows, moved = table.locate(np.arange(table.count))
    places = table.ends[rows, None] + np.arange(max(np.diff(table.ends).max(), 1))
    exists = places < table.ends[rows + 1, None]
    positions = np.append(table.positions, 0).take(places, mode="clip") + moved[:, None]
    positions = np.where(exists, positions, NO_TAP).astype(np.int32)
    if only_copies(stencil) and not transposed:
        return Taps(positions)
    weights = np.append(table.weights, 0).take(places, mode="clip")
    return Taps(positions, weights / np.maximum(table.divisors[rows, None], 1))


def of_a_copy(node: Node) -> Tables | None:
    """For a slice or a flip."""
    shape = node.inputs[0].shape if node.inputs else ()
    if node.name == "rev":
        return {dim: copying(np.arange(shape[dim])[::-1]) for dim in node.params["dimensions"]}
    if node.name != "slice":
        return None
    starts, limits = node.params["start_indices"], node.params["limit_indices"]
    ranges = map(range, starts, limits, node.params["strides"] or [1] * len(shape))
    return {d: copying(np.array(kept)) for d, kept in enumerate(ranges) if len(kept) < shape[d]}


def of_a_join(node: Node) -> Node | None:
    """A concatenation of parts of one grid, as `jnp.roll` makes."""
    dim = node.params["dimension"]
    sources, parts = zip(*(_as_copies(part) for part in node.inputs))
    across = [{d: taps.positions.tobytes() for d, taps in p.items() if d != dim} for p in parts]
    if len(set(sources)) > 1 or any(other != across[0] for other in across):
        return None
    whole = copying(np.arange(sources[0].shape[dim]))
    joined = copying(np.concatenate([part.get(dim, whole).positions for part in parts]))
    return table_node(node, sources[0], parts[0] | {dim: joined})


def of_a_gather(node: Node) -> tuple[Tables, list[int]] | None:
    """If the known positions on each dimension vary along axes of their own, as `x[i[:, None], j]`.

    Also the order in which the result has the operand's dimensions.
    """
    (x, indices), numbers = node.inputs, node.params["dimension_numbers"]
    dims, collapsed = numbers.start_index_map, numbers.collapsed_slice_dims
    whole = other_dims(len(x.shape), dims)
    is_plain = sorted(dims) == sorted(collapsed) and not numbers.operand_batching_dims
    if not (indices.is_known and is_plain):
        return None
    if any(node.params["slice_sizes"][dim] != x.shape[dim] for dim in whole):
        return None
    columns = indices.inputs if len(dims) > 1 else [indices]
    if len(dims) > 1 and (indices.name != "concatenate" or len(columns) != len(dims)):
        return None
    batch = other_dims(len(node.shape), numbers.offset_dims)
    places, taps = dict(zip(whole, numbers.offset_dims)), {}
    varying: list[int] = []
    for dim, positions in zip(dims, map(_unspread, columns)):
        own = [batch[axis] for axis, length in enumerate(positions.shape[:-1]) if length > 1]
        is_a_run = not own or own == list(range(own[0], own[-1] + 1))
        if not is_a_run or positions.min() < 0 or positions.max() >= x.shape[dim]:
            return None
        places[dim], taps[dim], varying = min(own, default=-1), copying(positions), varying + own
    if sorted(varying) != [dim for dim in batch if node.shape[dim] > 1]:
        return None
    return taps, sorted(places, key=places.__getitem__)


def _unspread(node: Node) -> np.ndarray:
    """A known value, with one entry along each axis that it has only been broadcast along."""
    if node.name != "broadcast_in_dim":
        return value_of(node)
    x = _unspread(node.inputs[0])
    return x.reshape(
        with_lengths([1] * len(node.shape), zip(node.params["broadcast_dimensions"], x.shape))
    )


def of_a_band(matrix: np.ndarray) -> Taps | None:
    """`matrix` has a row for each output. `jax.image.resize` multiplies by such a matrix."""
    is_a_tap = matrix != 0
    width = int(is_a_tap.sum(1).max(initial=1))
    if width > _WIDEST_BAND:
        return None
    rows, columns = np.nonzero(is_a_tap)
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    positions = np.full((len(matrix), width), NO_TAP, np.int32)
    weights = np.zeros(positions.shape)
    positions[rows, places], weights[rows, places] = columns, matrix[rows, columns]
    return Taps(positions, weights)


def _as_copies(node: Node) -> tuple[Node, Tables]:
    own = node.params["tables"] if node.name == "table" else of_a_copy(node)
    if own is None or any(taps.weights is not None for taps in own.values()):
        return node, {}
    source, earlier = _as_copies(node.inputs[0])
    return source, _composed(earlier, own)


def _composed(first: Tables, second: Tables) -> Tables:
    both = first | second
    for dim in first.keys() & second.keys():
        positions = second[dim].positions
        both[dim] = Taps(np.where(positions < 0, NO_TAP, first[dim].positions[positions, 0]))
    return both


def apply(x: jax.Array, tables: Tables, dtype: np.dtype) -> jax.Array:
    weighs = any(taps.weights is not None for taps in tables.values())
    x = jnp.asarray(x).astype(accumulator(dtype) if weighs else dtype)
    for dim, (positions, weights) in tables.items():
        positions, terms = jnp.asarray(positions), []
        if weights is not None:
            weights = jnp.asarray(weights).astype(x.dtype)
        if positions.shape[1] > _MOST_GATHERS:
            trailing = tuple(range(2, x.ndim - dim + 1))
            exists, factors = (jnp.expand_dims(a, trailing) for a in (positions >= 0, weights))
            values = take(x, positions, dim)
            values = values * jnp.broadcast_to(factors, values.shape)
            x = keep(jnp.broadcast_to(exists, values.shape), values).sum(dim + 1)
            continue
        for tap in range(positions.shape[1]):
            values = take(x, positions[:, tap], dim)
            if weights is not None:
                values = values * along(weights[:, tap], dim, x.ndim)
            terms.append(keep(along(positions[:, tap] >= 0, dim, x.ndim), values))
        x = functools.reduce(jnp.add, terms)
    return x.astype(dtype)
