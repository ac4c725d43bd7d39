"""The types that results and sums are kept in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpad._plan.errors import ArgumentTypeError, arg


def read_dtype(name: str, value: Any) -> np.dtype:
    try:
        dtype = None if isinstance(value, np.generic | jax.Array) else jnp.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.number):
        raise ArgumentTypeError(
            f"{arg(name)} must be a number type such as jnp.float32, got {value!r}"
        )
    return jax.dtypes.canonicalize_dtype(dtype)


def promote(*dtypes: DTypeLike) -> np.dtype:
    """The common type of arrays that the caller chose to combine, even in strict mode.

    JAX never promotes float8. Beside another type it counts as bfloat16, which holds it exactly.
    """
    types = set(map(jnp.dtype, dtypes))
    if len(types) > 1:
        types = {jnp.dtype(jnp.bfloat16) if _is_float8(t) else t for t in types}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*types)


def _is_float8(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1


def accumulator(dtype: DTypeLike) -> np.dtype:
    """Floats narrower than float32 are summed in float32."""
    dtype = jnp.dtype(dtype)
    return (
        jnp.dtype("float32")
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        else dtype
    )


def inexact(dtype: DTypeLike) -> np.dtype:
    """The type of a mean, as `jnp.mean` has it."""
    dtype = jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jnp.dtype("float64" if dtype.itemsize == 8 else "float32")


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds half up to an integer type. XLA clamps what does not fit."""
    return x if x.dtype == dtype else jnp.floor(x + 0.5).astype(dtype)


def lowest(dtype: DTypeLike) -> np.ndarray:
    """The value that no maximum is changed by."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.array(False)
    infinity = np.array(-np.inf).astype(dtype)
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


def highest(dtype: DTypeLike) -> np.ndarray:
    bottom = lowest(dtype)
    return -bottom if jnp.issubdtype(dtype, jnp.floating) else ~bottom
