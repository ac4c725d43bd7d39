"""Runs an operation on a mesh with explicit axes, and keeps its input's sharding."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jaxpad._plan.layout import Layout

SHARED = ("kernel", "bias", "fill", "shared_matrix")  # All other arrays have the batch axes of `x`.


def splits_only_items(x: jax.Array, layout: Layout, shared: Any) -> bool:
    """Whether an explicit mesh of CPUs splits the batch, and nothing else."""
    sharding, batch = jax.typeof(x).sharding, len(layout.batch)
    others = [
        sharding.spec[batch:],
        *(tuple(jax.typeof(a).sharding.spec) for a in jax.tree.leaves(shared)),
    ]
    is_split = any(sharding.spec[:batch]) and not jax.tree.leaves(others)
    mesh = sharding.mesh
    return is_split and mesh.are_all_axes_explicit and mesh.abstract_device.device_kind == "cpu"


def by_shard(
    operation: Any, x: jax.Array, arrays: dict[str, Any], layout: Layout, plan: Any
) -> Any:
    """Each device then holds a plain array, which the kernels can serve."""
    mesh = jax.typeof(x).sharding.mesh
    items = jax.P(*jax.typeof(x).sharding.spec[: len(layout.batch)])
    specs = (items, *(jax.P() if name in SHARED else items for name in arrays))

    def run(x: jax.Array, *others: Any) -> Any:
        shape = x.shape[: len(layout.batch)] + layout.shape[len(layout.batch) :]
        return operation(x, *others, layout=replace(layout, shape=shape), **plan)

    with jax.sharding.use_abstract_mesh(mesh):
        placed = map(jax.sharding.reshard, (x, *arrays.values()), specs)
        return jax.shard_map(run, in_specs=specs, out_specs=items)(*placed)


def keep_sharding(
    run: Callable[..., Any], x: jax.Array, arrays: Any, layout: Layout, whole: tuple[int, ...]
) -> Any:
    meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves((x, arrays)))
    mesh = next((m for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())
    if not mesh.explicit_axes:
        return run(x, *arrays)

    spec = list(jax.typeof(x).sharding.spec)
    for axis in whole:
        spec[axis] = None

    def sharding(result: Any) -> jax.sharding.PartitionSpec:
        names = spec
        if result.ndim != x.ndim:  # Patches keep the batch and the channels.
            spatial = [None] * (result.ndim - len(layout.batch) - 1)
            channels = [spec[len(layout.batch) if layout.channels_first else -1]]
            item = channels + spatial if layout.channels_first else spatial + channels
            names = spec[: len(layout.batch)] + item
        shards = (math.prod(mesh.shape[a] for a in jax.tree.leaves(name)) for name in names)
        return jax.P(*(a if n % k == 0 else None for a, n, k in zip(names, result.shape, shards)))

    return on_automatic_axes(run, mesh, sharding, x, *arrays)


def on_automatic_axes(
    run: Callable[..., Any],
    mesh: jax.sharding.AbstractMesh,
    sharding: Callable[[Any], jax.sharding.PartitionSpec],
    *arrays: Any,
) -> Any:
    """XLA chooses the layouts within `run`, and `sharding` chooses that of each result."""
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = functools.partial(jax.sharding.auto_axes, run, axes=mesh.explicit_axes)
        results = jax.eval_shape(automatic(out_sharding=jax.P()), *arrays)
        partitioned = automatic(out_sharding=jax.tree.map(sharding, results))
        # `shard_map` cannot carry a residual from inside `auto_axes` to the backward pass.
        return (jax.checkpoint(partitioned) if mesh.manual_axes else partitioned)(*arrays)


def is_split(x: jax.Array, layout: Layout) -> bool:
    """Whether an explicit mesh splits a spatial axis of `x`."""
    spec = jax.typeof(x).sharding.spec
    return any(spec[axis] is not None for axis in layout.axes)
