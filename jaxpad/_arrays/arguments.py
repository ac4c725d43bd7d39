"""Arrays that the user gives, read with errors that name the argument."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._plan.errors import ArgumentTypeError, arg
from jaxpad._plan.limits import MAX_INDEX

# An array, or nested lists, as `sizes` and other small arguments are often written.
Sizes: TypeAlias = ArrayLike | Sequence[Any]


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{arg(name)} must be an array of numbers, got {type(value).__name__}: {error}"
        ) from None


def as_positions(name: str, value: Any) -> jax.Array:
    """Integers as int32. A value too far out to fit stays out of range, and does not wrap."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        host = np.asarray(value)
        if host.dtype.kind in "iu":  # JAX would narrow these before they can be looked at.
            value = np.where(host > MAX_INDEX, MAX_INDEX, np.where(host < -1, -2, host.astype(int)))
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ArgumentTypeError(
            f"{arg(name)} must hold integers, got {array.dtype}; cast it to int32"
        )
    if (limits := jnp.iinfo(array.dtype)).max > MAX_INDEX:
        array = jnp.clip(array, max(limits.min, -2), MAX_INDEX)
    return array.astype(jnp.int32)
