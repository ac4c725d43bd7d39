"""The arguments that `apply` and `blend` share: grids, which may be on disk, and `out`."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxpad._arrays.arguments import as_array
from jaxpad._plan.arguments import integer, is_sequence, on_host, rank_of
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._plan.layout import read_layout
from jaxpad.tiling._storage import is_of, overlaps, reserve

_WHEN_TRACED = {
    "out": "use the result instead",
    "memory": "the grids are then whole on the device, so give tile instead",
    "devices": "call it outside the transform, or shard the batch",
}
_WHEN_LAZY = {
    "devices": "each of Dask's workers uses its own default device",
    "scratch": "Dask's workers spill to their own local_directory",
    "progress": "use Dask's own bar while the result is computed",
}


def is_a_grid(value: Any) -> bool:
    """An array of any library that has NumPy's types, such as Zarr's or HDF5's."""
    return hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)


def read_grids(x: Any) -> tuple[list[Any], Any]:
    """The leaves of `x`, none of which is read yet, and its structure."""
    leaves, structure = jax.tree.flatten(x)
    for leaf in filter(is_a_grid, leaves):
        if any(length != length for length in leaf.shape):
            raise ArgumentValueError(
                f"x has the shape {leaf.shape}, with chunks of unknown size; call its "
                "compute_chunk_sizes() first"
            )
    if not any(is_a_grid(leaf) and leaf.shape for leaf in leaves):  # It may be lists of numbers.
        return jax.tree.flatten(as_array("x", x))
    return [leaf if is_a_grid(leaf) else as_array("x", leaf) for leaf in leaves], structure


def type_of(grid: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(grid.dtype.newbyteorder("="))
    return jax.ShapeDtypeStruct(tuple(grid.shape), dtype)


def as_traced(grid: Any) -> jax.Array:
    return (
        grid
        if isinstance(grid, jax.Array)
        else jax.numpy.asarray(np.asarray(grid, type_of(grid).dtype))
    )


def is_tracing(*arrays: Any) -> bool:
    """Whether a transform is at work, on the `arrays` or on whatever is computed here."""
    return any(isinstance(array, jax.core.Tracer) for array in (*arrays, lax.iota("int32", 1)))


def spatial_dims(x: Any, rank: int | None, channels_first: bool) -> list[int]:
    rank = max(len(x.shape) - 2, 1) if rank is None else integer("rank", rank, minimum=1)
    if len(x.shape) <= rank:
        raise ArgumentValueError(
            f"x of shape {x.shape} needs a channel axis beside {rank} spatial ones; add one, and "
            "count neither the batch nor the channels"
        )
    # Only a tile is ever an operand, so the limit on an axis does not apply.
    axes = read_layout((1,) * len(x.shape), rank, channels_first, "the tile").axes
    return [axis % len(x.shape) for axis in axes]


def read_lengths(name: str, value: Any, x: Any, channels_first: bool) -> dict[int, int]:
    """For each spatial dimension of `x`, the length that `value` gives it. None is all of it."""
    value = on_host(value)
    dims = spatial_dims(x, rank_of(name, value) if is_sequence(value) else None, channels_first)
    entries = value if is_sequence(value) else [value] * len(dims)
    return {
        dim: x.shape[dim] if entry is None else integer(name, entry, minimum=1)
        for dim, entry in zip(dims, entries)
    }


def slices(ndim: int, ranges: Iterable[tuple[int, Any, int]]) -> tuple[slice, ...]:
    """`ranges` has a dimension, a start and a length for each one that is not taken whole."""
    given = {dim: slice(int(start), int(start + size)) for dim, start, size in ranges}
    return tuple(given.get(dim, slice(None)) for dim in range(ndim))


def refuse_when_traced(**options: object) -> None:
    _refuse(options, _WHEN_TRACED, "under jit or grad")


def is_lazy(grids: list[Any], out: Any) -> bool:
    return out is None and any(is_of(grid, "dask.array", "Array") for grid in grids)


def refuse_when_lazy(**options: object) -> None:
    _refuse(options, _WHEN_LAZY, "when x is a Dask array and there is no out")


def _refuse(options: dict[str, object], ways_out: dict[str, str], when: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentValueError(f"{name} cannot be used {when}; {ways_out[name]}")


def targets_for(out: Any, types: Any, grids: list[Any], constants: list[Any]) -> list[Any]:
    """The arrays to fill, one for each result. `constants` are those that `f` closes over."""
    arrays, wanted = jax.tree.leaves(out), jax.tree.leaves(types)
    if out is None:
        return [np.empty(t.shape, t.dtype) for t in wanted]
    if not all(map(_is_writable, arrays)):
        raise ArgumentTypeError(
            "out must be a writable array, such as NumPy's, Zarr's or HDF5's, got "
            f"{type(out).__name__}"
        )
    fits = len(arrays) == len(wanted) and all(
        tuple(a.shape) == t.shape and np.can_cast(t.dtype, a.dtype) for a, t in zip(arrays, wanted)
    )
    if not fits:
        given, needed = (
            ", ".join(f"{a.dtype}{list(a.shape)}" for a in side) for side in (arrays, wanted)
        )
        raise ArgumentValueError(
            f"out holds {given}, but f gives {needed}; cast within f if need be"
        )
    if overlaps(arrays, []):
        raise ArgumentValueError("two arrays of out overlap; give each result one of its own")
    for name, sources in ("x", grids), ("an array that f closes over", constants):
        if overlaps(arrays, sources):
            raise ArgumentValueError(
                f"out overlaps {name} in memory, in a file or in a store, and later tiles still "
                "read that; give another array"
            )
    for array in arrays:
        reserve(array)
    return arrays


def _is_writable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    return is_a_grid(array) and hasattr(array, "__setitem__") and not isinstance(array, jax.Array)


def result_of(out: Any, targets: list[Any], types: Any) -> Any:
    if out is not None:
        return out
    return jax.tree.unflatten(jax.tree.structure(types), jax.device_put(targets))
