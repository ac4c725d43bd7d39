"""A stream's arguments as flat lists of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._program.read import trees
from jaxpad._program.read.trees import Form, is_array


def has_structure(tree: Any, structure: Any) -> bool:
    return bool(structure == jax.tree.structure(tree))


def has_types(tree: Any, types: Any) -> bool:
    return has_structure(tree, jax.tree.structure(types)) and all(
        is_array(leaf) and (leaf.shape, leaf.dtype) == (t.shape, t.dtype)
        for leaf, t in zip(jax.tree.leaves(tree), jax.tree.leaves(types))
    )


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    """Without a sharding."""
    if isinstance(array, jax.ShapeDtypeStruct):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(array.shape, dtype, weak_type=array.weak_type)
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def placed_type(signal: Any) -> jax.ShapeDtypeStruct:
    """With its sharding."""
    if isinstance(signal, jax.ShapeDtypeStruct):
        return signal
    is_placed = isinstance(signal, jax.Array) and not isinstance(signal, jax.core.Tracer)
    sharding = signal.sharding if is_placed else jax.typeof(signal).sharding
    return jax.ShapeDtypeStruct(signal.shape, signal.dtype, sharding=sharding)


def describe(types: Sequence[jax.ShapeDtypeStruct]) -> str:
    return ", ".join(f"{t.dtype}{list(t.shape)}" for t in types)


def signal_types(chunk: Any) -> list[jax.ShapeDtypeStruct]:
    leaves = jax.tree.leaves(chunk)
    if not leaves or not all(is_array(leaf) and leaf.shape for leaf in leaves):
        raise ArgumentTypeError(
            "chunk must be an array with an axis of time, or a tree of such arrays, got "
            f"{type(chunk).__name__}; turn a list of numbers into an array"
        )
    return [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(type_of, leaves)]


def read_dims(axis: Any, chunk: Any) -> list[int]:
    """Where each signal has time. `axis` is one for all, or a tree like the chunk."""
    signals, axes = signal_types(chunk), jax.tree.leaves(axis)
    if len(axes) > 1 and not has_structure(axis, jax.tree.structure(chunk)):
        raise ArgumentValueError(f"axis {axis!r} must be one int, or a tree like the chunk")
    dims = []
    for signal, given in zip(signals, axes * len(signals) if len(axes) == 1 else axes):
        dim = integer("axis", given)
        if not -signal.ndim <= dim < signal.ndim:
            raise ArgumentValueError(
                f"a chunk of shape {signal.shape} has no axis {dim}; give the axis of time"
            )
        dims.append(dim % signal.ndim)
    return dims


def split(args: Sequence[Any]) -> tuple[Form, list[Any]]:
    """A float counts as an array if it is an argument itself, and not a field of one."""
    return trees.split([jnp.asarray(arg) if isinstance(arg, float) else arg for arg in args])
