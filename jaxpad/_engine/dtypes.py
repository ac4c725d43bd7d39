"""Array arguments, and the types that results and sums are kept in."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpad._geometry.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._geometry.limits import MAX_INDEX


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{name} must be an array of numbers, got {type(value).__name__}: {error}"
        ) from None


def as_integers(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        value = value.clip(-1, MAX_INDEX)  # JAX would wrap a far value into range.
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ArgumentTypeError(f"{name} must hold integers, got {array.dtype}; cast it to int32")
    return array


def promote(*dtypes: DTypeLike) -> np.dtype:
    """The common type of arrays that the caller chose to combine, even in strict mode."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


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


def lowest(dtype: DTypeLike) -> np.ndarray:
    """The value that no maximum is changed by."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min, dtype)
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.array(False)
    infinity = np.array(-np.inf).astype(dtype)
    return infinity if np.isinf(infinity) else np.array(jnp.finfo(dtype).min, dtype)


def fill_value(value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
    """`value` as a scalar for an array of `dtype`. Concrete values must fit; fractions truncate."""
    if np.ndim(value):
        raise ArgumentValueError(f"value must be a scalar, got shape {np.shape(value)}")
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    if isinstance(value, jax.core.Tracer):
        if jnp.iscomplexobj(value) and not is_complex:
            raise ArgumentTypeError(f"value is complex but x is {dtype}; cast x first")
        # The gradient is a sum over the border, so it needs the wider type.
        return jnp.asarray(value).astype(accumulator(dtype))

    number = np.asarray(value).item()
    if not isinstance(number, int | float | complex):
        raise ArgumentTypeError(f"value must be a number, got {value!r}")
    if is_complex:
        return np.array(number, dtype)
    if number.imag or not _fits(number.real, dtype):
        raise ArgumentValueError(
            f"value {number!r} does not fit the dtype of x, {dtype}; choose another or cast x"
        )
    number = int(number.real) if jnp.issubdtype(dtype, jnp.integer) else number.real
    return np.array(number, dtype).astype(accumulator(dtype))


def _fits(number: float, dtype: np.dtype) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            stored = float(np.array(float(number)).astype(dtype))
        return math.isfinite(stored) == math.isfinite(number)
    if not math.isfinite(number):
        return False
    return dtype == np.bool_ or jnp.iinfo(dtype).min <= int(number) <= jnp.iinfo(dtype).max
