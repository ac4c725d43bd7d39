"""Compiles an operation once per plan, keeps its sharding, and picks its path."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._geometry.layout import Layout

Function = TypeVar("Function", bound=Callable[..., Any])

# Lets the tests run the portable path on CPU. It is part of jit's cache key.
portable_only = jax.make_user_context(default_value=False)


def by_platform(
    tuned: Callable[..., Any], portable: Callable[..., Any], *arrays: jax.Array | None, **plan: Any
) -> Any:
    """Runs `tuned` where the program is compiled for CPU, and `portable` elsewhere."""
    if portable_only.value:
        return portable(*arrays, **plan)
    return lax.platform_dependent(
        *arrays, cpu=functools.partial(tuned, **plan), default=functools.partial(portable, **plan)
    )


def varying_like(parameter: ArrayLike, x: jax.Array) -> jax.Array:
    """Marks `parameter` as differing between the shards of `shard_map` wherever `x` does.

    Its gradient is summed over devices at this point, so this must come before it is broadcast.
    """
    return jnp.where(jnp.ones_like(x, bool, shape=()), parameter, parameter)


def compiled(operation: Function, *, mixes_channels: bool = False) -> Function:
    """Jits `operation(x, *arrays, layout, **plan)`; keyword-only arguments are static.

    On a mesh with explicit axes, the results are sharded as the batch and channel axes of `x`
    are. The compiler partitions the inside, where JAX has no rule for several of the steps.
    """

    @functools.wraps(operation)
    def keep_sharding(x: jax.Array, *arrays: Any, layout: Layout, **plan: Any) -> Any:
        run = functools.partial(operation, layout=layout, **plan)
        meshes = (jax.typeof(a).sharding.mesh for a in jax.tree.leaves((x, arrays)))
        mesh = next((m for m in meshes if not m.empty), jax.sharding.get_abstract_mesh())
        if not mesh.explicit_axes:
            return run(x, *arrays)
        spec = list(jax.typeof(x).sharding.spec)
        for axis in layout.axes + (layout.channel_axis,) * mixes_channels:
            spec[axis] = None
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = jax.sharding.auto_axes(
                run, axes=mesh.explicit_axes, out_sharding=jax.P(*spec)
            )
            return automatic(x, *arrays)

    parameters = inspect.signature(operation).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return cast(Function, jax.jit(keep_sharding, static_argnames=static))
