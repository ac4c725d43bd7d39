"""Compiles an operation once per plan."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxpad._ops.sharding import SHARED, by_shard, keep_sharding, splits_only_items
from jaxpad._plan.layout import Layout
from jaxpad._primitives.tools import without_series

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(
    *, mixes_channels: bool = False, keeps_split: bool = True
) -> Callable[[Function], Function]:
    """Jits `operation(x, *arrays, layout, **plan)`; keyword-only arguments are static.

    On a mesh with explicit axes, the results are sharded as `x` is, on each axis that still
    divides evenly. The compiler partitions the inside, and exchanges halos where it must.
    """

    def decorate(operation: Function) -> Function:
        parameters = inspect.signature(operation).parameters.values()
        names = [p.name for p in parameters][1:]

        @functools.wraps(operation)
        def sharded(x: jax.Array, *arrays: Any, layout: Layout, **plan: Any) -> Any:
            arrays = jax.tree.map(without_series, arrays)
            whole = layout.axes * (not keeps_split) + (layout.channel_axis,) * mixes_channels
            if splits_only_items(x, layout, [a for a, n in zip(arrays, names) if n in SHARED]):
                return by_shard(operation, x, dict(zip(names, arrays)), layout, plan)
            run = functools.partial(operation, layout=layout, **plan)
            return keep_sharding(run, x, arrays, layout, whole)

        jitted = jax.jit(
            sharded, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        )

        return cast(Function, jitted)

    return decorate
