"""Compiles an operation once per plan, and keeps its explicit sharding."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxpad._plan.layout import Layout

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(
    operation: Function, *, mixes_channels: bool = False, keeps_split: bool = True
) -> Function:
    """Jits `operation(x, *arrays, layout, **plan)`; keyword-only arguments are static.

    On a mesh with explicit axes, the results are sharded as `x` is, on each axis that still
    divides evenly. The compiler partitions the inside, and exchanges halos where it must.
    """

    @functools.wraps(operation)
    def keep_sharding(x: jax.Array, *arrays: Any, layout: Layout, **plan: Any) -> Any:
        run = functools.partial(operation, layout=layout, **plan)
        meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves((x, arrays)))
        mesh = next((m for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())
        if not mesh.explicit_axes:
            return run(x, *arrays)

        spec = list(jax.typeof(x).sharding.spec)
        for axis in layout.axes * (not keeps_split) + (layout.channel_axis,) * mixes_channels:
            spec[axis] = None

        def sharding(result: Any) -> jax.sharding.PartitionSpec:
            names = spec
            if result.ndim != x.ndim:  # Patches keep the batch and the channels.
                spatial = [None] * (result.ndim - len(layout.batch) - 1)
                channels = [spec[len(layout.batch) if layout.channels_first else -1]]
                item = channels + spatial if layout.channels_first else spatial + channels
                names = spec[: len(layout.batch)] + item
            shards = (math.prod(mesh.shape[a] for a in jax.tree.leaves(name)) for name in names)
            return jax.P(
                *(a if n % k == 0 else None for a, n, k in zip(names, result.shape, shards))
            )

        with jax.sharding.use_abstract_mesh(mesh):
            automatic = functools.partial(jax.sharding.auto_axes, run, axes=mesh.explicit_axes)
            results = jax.eval_shape(automatic(out_sharding=jax.P()), x, *arrays)
            partitioned = automatic(out_sharding=jax.tree.map(sharding, results))
            # `shard_map` cannot carry a residual from inside `auto_axes` to the backward pass.
            return (jax.checkpoint(partitioned) if mesh.manual_axes else partitioned)(x, *arrays)

    parameters = inspect.signature(operation).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return cast(Function, jax.jit(keep_sharding, static_argnames=static))


def is_split(x: jax.Array, layout: Layout) -> bool:
    """Whether an explicit mesh splits a spatial axis of `x`."""
    spec = jax.typeof(x).sharding.spec
    return any(spec[axis] is not None for axis in layout.axes)
