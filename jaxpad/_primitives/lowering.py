"""The one choice of back end, made when a program is lowered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxpad._native import library
from jaxpad._primitives.split_batch import batch_axes, on_each_shard, split_arguments
from jaxpad._stock.target import SplitArgument, Target

# Lets tests run another platform's stock forms on a CPU. It is part of jit's cache key.
forms_of = jax.make_user_context(default_value=None)
PRIMITIVES: list[Primitive] = []  # All of jaxpad's, so that a test can go through them.


def register_back_ends(
    primitive: Primitive,
    stock: Callable[..., Any],
    native: Callable[..., Any] | None,
    shares: Callable[..., Any] | None,
) -> None:
    """Both take the primitive's arguments. `native` returns None for a call that it leaves out.

    `shares` says which of them have the batch in front, as split_batch.py describes. Without
    it, a partitioned program gets the stock form.
    """

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **plan: Any) -> Any:
        is_export, is_partitioned, arguments = _read_context(ctx)
        target = Target(forms_of.value or platform, is_partitioned, platform == "cpu", arguments)
        batch = batch_axes(arguments)

        def run_natively(*arrays: jax.Array) -> Any:
            if native is None or is_export or platform != "cpu" or forms_of.value:
                return None
            if not library.is_ready():
                return None
            if not is_partitioned:
                return native(*arrays, **plan)
            shared = batch and shares and shares(arrays, ctx.avals_out, **plan)
            return on_each_shard(partial(native, **plan), arrays, batch, shared) if shared else None

        def run(*arrays: jax.Array) -> Any:
            types: Any = ctx.avals_out
            if any(0 in array.shape for array in (*arrays, *types)):
                zeros = [jnp.zeros(t.shape, t.dtype) for t in types]
                return zeros if primitive.multiple_results else zeros[0]
            result = run_natively(*arrays)
            return stock(*arrays, **plan, target=target) if result is None else result

        return mlir.lower_fun(run, primitive.multiple_results)(ctx, *operands)

    PRIMITIVES.append(primitive)
    mlir.register_lowering(primitive, partial(lower, "gpu"))
    for platform in "cpu", "tpu":
        mlir.register_lowering(primitive, partial(lower, platform), platform)


def _read_context(ctx: mlir.LoweringRuleContext) -> tuple[bool, bool, tuple[SplitArgument, ...]]:
    """Whether it is an export, whether XLA will partition it, and its split arguments.

    JAX does not document these attributes, so they are read only here.
    """
    module: Any = ctx.module_context
    axes, is_export = module.axis_context, module.lowering_parameters.for_export
    if hasattr(axes, "manual_axes"):
        sizes = (n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
        return is_export, any(n > 1 for n in sizes), ()
    is_partitioned = getattr(axes, "num_devices", 1) > 1
    return is_export, is_partitioned, split_arguments(module.module) if is_partitioned else ()
