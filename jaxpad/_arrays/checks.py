"""Faults in traced values, which cannot raise."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def report_outside(values: jax.Array, count: Any) -> None:
    """Makes `checkify.index_checks` fail unless all the int32 `values` are in `range(count)`.

    Nothing reads the slice, so XLA drops it. `checkify.debug_check` is an effect, which would slow
    every call down and keep an export from being serialized.
    """
    if isinstance(values, jax.core.Tracer):
        least, most = values.min(initial=0), values.max(initial=0)
        most = jnp.minimum(most, count)  # Or else the check itself could overflow.
        start = jnp.where(least < 0, least, most)
        lax.dynamic_slice(lax.broadcast(True, [count]), [start], [1], allow_negative_indices=False)
