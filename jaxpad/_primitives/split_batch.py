"""Runs a kernel on each device of an automatic mesh, in a program that splits only its batch.

There the compiler chooses the layouts, after lowering, so the program's arguments are the only
sign of them. A wrong guess would cost communication, but never change a value.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from jaxpad._stock.target import SplitArgument

Shares = tuple[Sequence[bool], bool]  # Which operands have the batch in front, and if results do.


def split_arguments(module: Any) -> tuple[SplitArgument, ...]:
    """JAX has written their shardings as `<mesh<["a"=2, "b"=2]>, [{}, {"a", "b"}]>`."""
    main = next(op for op in module.body.operations if str(op.name) == '"main"')
    if "arg_attrs" not in main.attributes:
        return ()
    found = []
    for argument, text in zip(main.arguments, map(str, main.attributes["arg_attrs"])):
        if not (sharding := re.search(r"#sdy\.sharding<(.*?), \[(\{.*?)\]", text)):
            continue
        sizes = {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', sharding[1])}
        mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
        axes = re.findall(r"\{(.*?)\}", sharding[2])
        splits = tuple(tuple(re.findall(r'"(.*?)"', axis)) for axis in axes)
        if any(splits):
            found.append(SplitArgument(tuple(argument.type.shape), splits, mesh))
    return tuple(found)


def batch_axes(arguments: Sequence[SplitArgument]) -> tuple[str, ...]:
    """The mesh axes, if each argument has them on its first axis alone."""
    firsts = {argument.splits[0] for argument in arguments}
    has_others = any(any(argument.splits[1:]) for argument in arguments)
    return firsts.pop() if len(firsts) == 1 and not has_others else ()


def share_all(arrays: Sequence[Any], results: Sequence[Any], **plan: Any) -> Shares | None:
    """For a primitive with a plan for each of some axes, which treats all other axes alike."""
    axes = [p.axis for value in plan.values() if isinstance(value, tuple) for p in value]
    grid = min(arrays[0].ndim, results[0].ndim)
    has_batch = axes and grid > -min(axes) and all(a.ndim > 1 for a in arrays)
    return ([True] * len(arrays), True) if has_batch else None


def on_each_shard(
    native: Callable[..., Any], arrays: Sequence[jax.Array], axes: tuple[str, ...], shares: Shares
) -> Any:
    """None if `native` leaves the call out, or if the batch does not divide."""
    (are_split, result_is_split), mesh = shares, jax.typeof(arrays[0]).sharding.mesh
    if not set(axes) <= set(mesh.auto_axes) or not mesh.are_all_axes_auto:
        return None
    lengths = {a.shape[0] for a, is_split in zip(arrays, are_split) if is_split}
    if len(lengths) > 1 or lengths.pop() % math.prod(mesh.shape[axis] for axis in axes):
        return None

    def run(*shards: jax.Array) -> Any:
        result = native(*shards)
        return result if result_is_split else lax.psum(result, axes)

    specs = tuple(jax.P(axes if is_split else None) for is_split in are_split)
    out = jax.P(axes if result_is_split else None)
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)(*arrays)
