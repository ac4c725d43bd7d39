"""A boundary that XLA's CPU compiler respects."""

from collections.abc import Callable

import jax
from jax import lax


def isolated(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Computes `function(*arrays)` as a unit: unfused, and with its temporaries freed at its end.

    XLA drops optimization barriers before it fuses and schedules, but it keeps a branch whose
    condition a barrier hid.
    """

    def never(*arrays: jax.Array) -> jax.Array:
        result = jax.eval_shape(function, *arrays)
        return lax.full_like(result, 0)

    return lax.cond(lax.optimization_barrier(True), function, never, *arrays)
