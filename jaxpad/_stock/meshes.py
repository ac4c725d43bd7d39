"""Keeps lax's convolution away from a split spatial axis, where XLA's partitioner gets it wrong.

With JAX 0.10.2 it can double a kernel's gradient, give other values for a window that is wider than
a shard, or abort. So the spatial axes are pinned whole around lax's convolution, and a program that
seems to split them gets products with patches instead. A wrong guess costs only time.
"""

from collections.abc import Sequence

import jax
from jax import lax
from jax.sharding import AbstractMesh

from jaxpad._plan.convolution import Convolution
from jaxpad._stock.target import SplitArgument, Target

_WIDEST_KERNEL, _FEWEST_FEATURES = 16, 8


def can_pin(grid: jax.Array, plan: Convolution, target: Target, is_grouped_gradient: bool) -> bool:
    if (mesh := _mesh(grid, target)) is None:
        return False
    # A depthwise kernel's gradient is summed over too many devices, if some share their items.
    if is_grouped_gradient and sum(mesh.shape[axis] > 1 for axis in mesh.auto_axes) > 1:
        return False
    return not any(_is_a_split_grid(argument, plan) for argument in target.split_arguments)


def pin(grid: jax.Array, spatial: Sequence[int], target: Target) -> jax.Array:
    """Keeps those axes whole, which count from the end, and leaves the others to the compiler."""
    if not target.is_partitioned or (mesh := _mesh(grid, target)) is None:
        return grid
    spec = (None if axis in spatial else jax.P.UNCONSTRAINED for axis in range(-grid.ndim, 0))
    return lax.with_sharding_constraint(grid, jax.NamedSharding(mesh, jax.P(*spec)))


def _mesh(grid: jax.Array, target: Target) -> AbstractMesh | None:
    meshes = [jax.typeof(grid).sharding.mesh, *(a.mesh for a in target.split_arguments)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return mesh if mesh is not None and mesh.auto_axes else None


def _is_a_split_grid(argument: SplitArgument, plan: Convolution) -> bool:
    shape, rank = argument.shape, len(plan.windows)
    if len(shape) < rank + 2 or not any(argument.splits[w.axis] for w in plan.windows):
        return False
    has_a_window = len(shape) == rank + 2 and max(shape[:-2]) <= _WIDEST_KERNEL
    is_a_kernel = has_a_window and shape[-1] >= _FEWEST_FEATURES and not plan.channels_first
    return not is_a_kernel
