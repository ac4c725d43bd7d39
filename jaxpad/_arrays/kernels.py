"""The one layout that both kinds of kernel turn into."""

import jax
import jax.numpy as jnp
from jax import lax


def to_weights(kernel: jax.Array, groups: int, transpose_kernel: bool) -> jax.Array:
    """(*window, groups, in / groups, out / groups), where tap t lands t · dilation further on."""
    split = kernel.reshape(*kernel.shape[:-1], groups, kernel.shape[-1] // groups)
    if transpose_kernel:
        return jnp.moveaxis(split, -3, -1)
    return jnp.flip(split, range(kernel.ndim - 2)).swapaxes(-3, -2)


def from_weights(weights: jax.Array, transpose_kernel: bool) -> jax.Array:
    if transpose_kernel:
        split = jnp.moveaxis(weights, -1, -3)
    else:
        split = jnp.flip(weights, range(weights.ndim - 3)).swapaxes(-3, -2)
    return lax.collapse(split, split.ndim - 2)
