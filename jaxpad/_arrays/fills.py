"""The value that a constant border holds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.checks import report_outside
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg


def fill_value(value: Any, dtype: np.dtype) -> jax.Array | np.ndarray:
    """`value` as a scalar for an array of `dtype`. Concrete values must fit; fractions truncate."""
    if np.ndim(value):
        raise ArgumentValueError(f"{arg('value')} must be a scalar, got shape {np.shape(value)}")
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    if isinstance(value, jax.core.Tracer):
        if jnp.iscomplexobj(value) and not is_complex:
            raise ArgumentTypeError(
                f"{arg('value')} is complex but {arg('x')} is {dtype}; cast it first"
            )
        return _traced_fill(jnp.asarray(value), dtype)

    number = np.asarray(value).item()
    if not isinstance(number, int | float | complex):
        raise ArgumentTypeError(f"{arg('value')} must be a number, got {value!r}")
    if is_complex:
        return np.array(number, dtype)
    if number.imag or not _fits(number.real, dtype):
        raise ArgumentValueError(
            f"{arg('value')} {number!r} does not fit the dtype of {arg('x')}, {dtype}; "
            "choose another, or cast the array"
        )
    number = int(number.real) if jnp.issubdtype(dtype, jnp.integer) else number.real
    return np.array(number, dtype).astype(accumulator(dtype))


def _traced_fill(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """One that does not fit is reported to `checkify`, and becomes NaN if `dtype` has that."""
    # The gradient is a sum over the border, so it needs the wider type.
    fill = value.astype(accumulator(dtype))
    if value.dtype == dtype or value.dtype == np.bool_ or dtype == np.bool_:
        return fill
    number = lax.stop_gradient(value)
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = jnp.isfinite(number.astype(dtype)) == jnp.isfinite(number)
        fill = jnp.where(fits, fill, jnp.nan)
    elif jnp.issubdtype(value.dtype, jnp.integer):
        stored = number.astype(dtype)
        fits = (stored.astype(value.dtype) == number) & ((stored < 0) == (number < 0))
    else:
        whole, limits = jnp.trunc(number.astype(accumulator(value.dtype))), jnp.iinfo(dtype)
        fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    report_outside((~fits).astype(jnp.int32), 1)
    return fill


def is_zero(fill: Any) -> bool:
    return isinstance(fill, np.ndarray) and not any(fill.tobytes())


def _fits(number: float, dtype: np.dtype) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            stored = float(np.array(float(number)).astype(dtype))
        return math.isfinite(stored) == math.isfinite(number)
    if not math.isfinite(number):
        return False
    return dtype == np.bool_ or jnp.iinfo(dtype).min <= int(number) <= jnp.iinfo(dtype).max
