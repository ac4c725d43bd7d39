"""What the primitives' rules have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, xla

from jaxpad._arrays.axes import varying_like
from jaxpad._primitives import tools
from jaxpad._primitives.lowering import register_back_ends
from jaxpad._primitives.split_batch import share_all


def define(
    name: str,
    result_type: Callable[..., Any],
    stock: Callable[..., Any],
    native: Callable[..., Any] | None,
    *,
    multiple_results: bool = False,
    shares: Callable[..., Any] | None = share_all,
) -> Primitive:
    """A primitive whose operands and results share their leading axes, which may be any."""
    primitive = Primitive(f"jaxpad_{name}")
    primitive.multiple_results = multiple_results
    primitive.def_abstract_eval(result_type)
    register_back_ends(primitive, stock, native, shares)

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    tools.expand_by(primitive, tools.linear_series)

    def batch(mapped: Any, arrays: Sequence[jax.Array], axes: Sequence[Any], **plan: Any) -> Any:
        axis = None if all(a is None for a in axes) else 0
        arrays = arrays if axis is None else in_front(mapped, arrays, axes)
        result = bind(primitive, *arrays, **plan)
        return result, [axis] * len(result) if multiple_results else axis

    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def bind(primitive: Primitive, *arrays: jax.Array, **plan: Any) -> Any:
    """Inside `shard_map`, all operands must vary over the same mesh axes."""
    return tools.checked(primitive.bind(*(varying_like(a, *arrays) for a in arrays), **plan))


def in_front(mapped: Any, arrays: Sequence[jax.Array], axes: Sequence[Any]) -> list[jax.Array]:
    return [batching.bdim_at_front(a, axis, mapped.size) for a, axis in zip(arrays, axes)]


def like(x: Any, shape: Sequence[int], dtype: Any = None) -> Any:
    """The type of a result. Explicit shardings are kept by `compiled`, around the primitives."""
    sharding = x.sharding.update(spec=jax.P(*[None] * len(shape)))
    return x.update(shape=tuple(shape), dtype=dtype or x.dtype, weak_type=False, sharding=sharding)
