"""The three convolutions on lax's own. Weights are laid out by `to_weights`."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.kernels import from_weights
from jaxpad._arrays.padding import Padded, cropped_first, written_out
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import certainly, is_symbolic
from jaxpad._stock.adjoints import transposed
from jaxpad._stock.meshes import pin
from jaxpad._stock.target import Target


def conv_transpose(
    x: jax.Array, weights: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    windows = [w.with_count(w.count) for w in plan.windows]  # The last may leave inputs unread.
    crops_no_input = certainly(lambda: all(w.before < w.extent for w in windows))
    if plan.transpose_kernel and plan.groups > 1 and crops_no_input:
        # This is the form that `jax.grad` gives lax's.
        shape = plan.grid_shape(x.shape, from_weights(weights, True).shape, is_fine=True)
        return transposed(lambda y: conv(y, weights, plan, target), shape, x)
    weights = weights.swapaxes(-3, -2)
    # XLA calls cuDNN's backward-input kernel only if the convolution reads straight from a flip.
    weights = lax.optimization_barrier(lax.collapse(weights, weights.ndim - 2))
    return _convolve(
        x,
        jnp.flip(weights, range(len(windows))),
        plan,
        target,
        strides=(1,) * len(windows),
        padding=[(w.extent - 1 - w.before, w.extent - 1 - w.after) for w in windows],
        spacings=[w.stride for w in windows],
    )


def conv(y: jax.Array, weights: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    strides, padding = zip(*((w.stride, (w.before, w.after)) for w in plan.windows))
    kernel = from_weights(weights, transpose_kernel=True)
    return _convolve(y, kernel, plan, target, strides, padding, (1,) * len(strides))


def conv_kernel_gradient(
    x: jax.Array, y: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    channels = (plan.layout(grid.shape).channels // plan.groups for grid in (x, y))
    shape = (*(w.size for w in plan.windows), plan.groups, *channels)
    return transposed(lambda weights: conv(y, weights, plan, target), shape, x)


def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    plan: Convolution,
    target: Target,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    spacings: Sequence[int],
) -> jax.Array:
    spatial = [window.axis for window in plan.windows]
    operand, rank = Padded(pin(x, spatial, target), tuple(padding), tuple(spacings)), len(spatial)
    if is_symbolic(*itertools.chain(*padding)):  # lax's own padding must be known.
        operand = written_out(operand, spatial)
    x, padding, spacings = cropped_first(operand, spatial)
    batch, item = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    grid = tuple(range(rank + 2)) if plan.channels_first else (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *item),
        kernel,
        strides,
        padding,
        spacings,
        rhs_dilation=[w.dilation for w in plan.windows],
        dimension_numbers=lax.ConvDimensionNumbers(grid, (rank + 1, rank, *range(rank)), grid),
        feature_group_count=plan.groups,
        precision=plan.precision,
    )
    return pin(y.reshape(*batch, *y.shape[1:]), spatial, target)
