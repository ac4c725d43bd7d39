"""Padding on `jnp.pad`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxpad._engine.dtypes import accumulator
from jaxpad._geometry.border import Border


def suits(borders: Sequence[Border]) -> bool:
    """`jnp.pad` cannot crop, and traces a step for each repeat of the input."""
    return all(0 <= amount < b.length for b in borders for amount in (b.before, b.after))


def copy_borders(x: jax.Array, borders: Sequence[Border]) -> jax.Array:
    y = x.astype(accumulator(x.dtype))  # The gradient sums the copies.
    for border in borders:
        y = concatenate_border(y, border)
    return y.astype(x.dtype)


def concatenate_border(x: jax.Array, border: Border) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[border.axis] = (border.before, border.after)
    return jnp.pad(x, widths, mode=border.mode)
