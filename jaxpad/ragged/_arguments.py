"""The arrays that `apply` is given, and their sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.arguments import Sizes, as_array, as_positions
from jaxpad._arrays.checks import report_outside
from jaxpad._ops.sizes import Items, read_sizes
from jaxpad._plan.arguments import flag
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._program.lengths.domain import Point
from jaxpad._program.read.trees import is_array


class Grid(NamedTuple):
    x: jax.Array
    dims: range  # The spatial ones.
    items: Items
    known: np.ndarray | None  # Its sizes, unless they are traced.


def read_grids(x: Any, sizes: Any, channels_first: bool) -> tuple[Any, list[Grid]]:
    """Also the structure of `x`. One array of sizes serves all the arrays of a dictionary."""
    structure: Any
    leaves, structure = jax.tree.flatten(as_array("x", x) if _is_a_batch(x, sizes) else x)
    try:
        is_shared = is_array(sizes) or jax.tree_util.treedef_is_leaf(structure)
        given = [sizes] * len(leaves) if is_shared else structure.flatten_up_to(sizes)
    except ValueError:
        raise ArgumentValueError(
            f"sizes must be a tree like x, which is {structure}; give each array its own sizes"
        ) from None
    shapes = {as_positions("sizes", own).shape[:-1] for own in given if own is not None}
    if len(shapes) != 1:
        raise ArgumentValueError(
            f"sizes has the batch shapes {sorted(shapes)}; the arrays of x must share one batch"
        )
    (batch,), grids = shapes, []
    for leaf, own in zip(leaves, given):
        leaf = as_array("x", leaf)
        if own is None and leaf.shape[: len(batch)] == batch:
            nothing = np.zeros((*batch, 0), np.int32)
            grids.append(Grid(leaf, range(0), Items(jnp.asarray(nothing), None), nothing))
            continue
        dims = _read_dims(leaf, np.zeros((*batch, 0), int) if own is None else own, channels_first)
        storage = (leaf.shape[dim] for dim in dims)
        items = read_sizes(own, Layout((*batch, *storage, 1), len(dims), False))
        grids.append(Grid(leaf, dims, items, np.asarray(own) if items.is_wrong is None else None))
    return structure, grids


def _is_a_batch(x: Any, sizes: Any) -> bool:
    """Whether `x` is one array. It may be a list of items, each with a row of `sizes`."""
    if type(x) not in (list, tuple):
        return jax.tree_util.treedef_is_leaf(jax.tree.structure(x))
    has_arrays = all(is_array(leaf) and leaf.ndim for leaf in jax.tree.leaves(x))
    if not has_arrays or type(sizes) not in (list, tuple):
        return True
    is_a_row = (
        np.ndim(own) < 2
        if is_array(own)
        else isinstance(own, Sequence) and not any(map(np.ndim, own))
        for own in sizes
    )
    return all(is_a_row)


def joined_sizes(grids: list[Grid], axes: list[int]) -> tuple[Items, list[Point]]:
    """The sizes on each of the `axes`, and those of the items that are not empty, if known."""
    sizes = jnp.concatenate([grid.items.sizes for grid in grids], -1)
    leaders = np.array([axes.index(axis) for axis in axes])
    if all(grid.known is not None for grid in grids):
        rows = np.concatenate([grid.known for grid in grids], -1).reshape(-1, len(axes))
        if len(wrong := rows[(rows != rows[:, leaders]).any(1)]):
            raise ArgumentValueError(
                f"sizes holds {wrong[0].tolist()}, but f needs those arrays to be equally long"
            )
        known = {tuple(map(int, row)) for row in rows[:, np.unique(leaders)] if row.all()}
        return Items(sizes[..., np.unique(leaders)], None), sorted(known)
    faults = [grid.items.is_wrong for grid in grids if grid.items.is_wrong is not None]
    if len(set(axes)) < len(axes):
        faults.append((sizes != sizes[..., leaders]).any(-1))
        report_outside(faults[-1].astype(np.int32), 1)
        sizes = sizes[..., np.unique(leaders)]
    return Items(sizes, functools.reduce(jnp.logical_or, faults)), []


def _read_dims(x: jax.Array, sizes: Sizes, channels_first: bool) -> range:
    """The spatial ones."""
    *batch, rank = given = as_positions("sizes", sizes).shape or (0,)
    channels = x.ndim - len(batch) - rank
    if not rank or channels not in (0, 1) or tuple(batch) != x.shape[: len(batch)]:
        raise ArgumentValueError(
            f"sizes of shape {given} does not fit x of shape {x.shape}; it needs (*batch, rank), "
            "with an entry for each item and spatial axis"
        )
    first = len(batch) + (channels if flag("channels_first", channels_first) else 0)
    if 0 in x.shape[first : first + rank] or 0 in batch:
        raise ArgumentValueError(f"x of shape {x.shape} has no room for any item")
    return range(first, first + rank)
