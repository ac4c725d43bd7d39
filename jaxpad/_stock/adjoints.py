"""The transpose of a stock form, as JAX derives it."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp


def transposed(
    function: Callable[[jax.Array], jax.Array], shape: Sequence[int], y: jax.Array
) -> jax.Array:
    """Applies the transpose of a linear function of arrays of `shape`."""
    return jax.linear_transpose(function, jnp.zeros_like(y, shape=shape))(y)[0]
