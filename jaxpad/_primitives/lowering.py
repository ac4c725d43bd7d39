"""The one choice of back end, made when a program is lowered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxpad._native import library
from jaxpad._stock.target import Target

# Lets tests run another platform's stock forms on a CPU. It is part of jit's cache key.
forms_of = jax.make_user_context(default_value=None)


def register_back_ends(
    primitive: Primitive, stock: Callable[..., Any], native: Callable[..., Any]
) -> None:
    """Both take the primitive's arguments. `native` returns None for a call that it leaves out."""

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **plan: Any) -> Any:
        is_alone, is_partitioned = _read_context(ctx)
        target = Target(forms_of.value or platform, is_partitioned, platform == "cpu")
        may_be_native = is_alone and platform == "cpu" and not forms_of.value

        def run(*arrays: jax.Array) -> Any:
            types: Any = ctx.avals_out
            if any(0 in array.shape for array in (*arrays, *types)):
                zeros = [jnp.zeros(t.shape, t.dtype) for t in types]
                return zeros if primitive.multiple_results else zeros[0]
            result = native(*arrays, **plan) if may_be_native and library.is_ready() else None
            return stock(*arrays, **plan, target=target) if result is None else result

        return mlir.lower_fun(run, primitive.multiple_results)(ctx, *operands)

    mlir.register_lowering(primitive, partial(lower, "gpu"))
    for platform in "cpu", "tpu":
        mlir.register_lowering(primitive, partial(lower, platform), platform)


def _read_context(ctx: mlir.LoweringRuleContext) -> tuple[bool, bool]:
    """Whether the program is for one device of this process, and whether XLA will partition it.

    JAX does not document these attributes, so they are read only here.
    """
    module: Any = ctx.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        return False, any(n > 1 and a not in axes.manual_axes for a, n in axes.mesh.shape.items())
    is_partitioned = getattr(axes, "num_devices", 1) > 1
    return not (is_partitioned or module.lowering_parameters.for_export), is_partitioned
