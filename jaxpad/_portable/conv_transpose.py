"""Transposed convolution as `lax.conv_transpose` computes it, with groups and at any rank."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._engine.dtypes import accumulator, promote
from jaxpad._geometry.window import Window


def conv_transpose(
    x: jax.Array,
    weights: jax.Array,
    *,
    windows: tuple[Window, ...],
    precision: lax.PrecisionLike,
    dtype: np.dtype,
) -> jax.Array:
    """`x` has its channels last, and `weights` is (*window, groups, in / groups, out / groups)."""
    *sizes, groups, inputs, outputs = weights.shape
    rank = len(windows)
    batch, item = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    kernel = jnp.flip(weights, range(rank)).swapaxes(-3, -2)
    channels_last = (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *item),
        kernel.reshape(*sizes, inputs, groups * outputs),
        window_strides=(1,) * rank,
        padding=[(w.extent - 1 - w.before, w.extent - 1 - w.after) for w in windows],
        lhs_dilation=[w.stride for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (rank + 1, rank, *range(rank)), channels_last
        ),
        feature_group_count=groups,
        precision=precision,
        preferred_element_type=promote(x.dtype, dtype),
    )
    return y.reshape(*batch, *y.shape[1:]).astype(accumulator(dtype))
