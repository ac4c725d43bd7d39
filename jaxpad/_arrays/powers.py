"""Powers whose slopes stay finite."""

import jax
import jax.numpy as jnp


def power(x: jax.Array, exponent: float) -> jax.Array:
    """`x ** exponent`, with slope 0 where the true one is infinite."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    is_zero = x == 0
    return jnp.where(is_zero, 0 if exponent > 0 else jnp.inf, jnp.where(is_zero, 1, x) ** exponent)
