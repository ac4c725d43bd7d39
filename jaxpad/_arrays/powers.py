"""Powers whose slopes stay finite, and quotients that are rounded right."""

import jax
import jax.numpy as jnp
from jax import lax


def power(x: jax.Array, exponent: float) -> jax.Array:
    """`x ** exponent`, with slope 0 where the true one is infinite."""
    if float(exponent).is_integer():
        return x ** int(exponent)
    is_zero = x == 0
    return jnp.where(is_zero, 0 if exponent > 0 else jnp.inf, jnp.where(is_zero, 1, x) ** exponent)


def divided(x: jax.Array, count: jax.Array | int) -> jax.Array:
    """It is rounded once. XLA alone makes 3.0000002 of 21 / 7, which then rounds up to 4."""
    # XLA would multiply by the reciprocal of a divisor that is constant or spread.
    quotient = x / (count + 0 * lax.stop_gradient(x))
    whole = jnp.round(quotient)  # A GPU only estimates a quotient.
    is_whole = (whole * count == x) & (count == jnp.round(count))
    return quotient + lax.stop_gradient(jnp.where(is_whole, whole - quotient, 0))
