"""Array arguments, and the types that results and sums are kept in."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.checks import report_outside
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg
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


def read_precision(value: Any) -> Any:
    """What lax takes, with names in either letter case. As in lax, None is resolved at once."""
    if value is None:
        value = jax.default_matmul_precision.value

    def read(entry: Any) -> Any:
        if isinstance(entry, str) and entry.upper() in lax.DotAlgorithmPreset.__members__:
            entry = lax.DotAlgorithmPreset[entry.upper()]
        if isinstance(entry, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return _precision_for(entry)
        if isinstance(entry, lax.Precision):
            return entry
        if isinstance(entry, str):
            with contextlib.suppress(ValueError):
                return lax.Precision(entry.lower())
        error = ArgumentValueError if isinstance(entry, str) else ArgumentTypeError
        raise error(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision or a pair of "
            f"them; got {value!r}"
        )

    if type(value) in (list, tuple) and len(value) == 2:
        return tuple(map(read, value))
    return None if value is None else read(value)


def _precision_for(algorithm: lax.DotAlgorithm | lax.DotAlgorithmPreset) -> lax.Precision:
    """XLA has no algorithms for a convolution, so this is a precision that is no coarser."""
    if isinstance(algorithm, lax.DotAlgorithm):
        is_narrow = np.dtype(algorithm.lhs_precision_type).itemsize < 4
        is_coarse = is_narrow and algorithm.num_primitive_operations == 1
    else:
        is_coarse = not (algorithm.name.startswith(("F32", "F64")) or "_X" in algorithm.name)
    return lax.Precision.DEFAULT if is_coarse else lax.Precision.HIGHEST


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
