"""Arithmetic on lengths: ints, the symbols of `jax.export`, or an array with one for each item."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation

# While this is true, a comparison of symbols that could go either way must raise.
wants_certainty = ContextVar("wants_certainty", default=False)


class ItemLength:
    """A length in `ragged.apply`. It is never lowered: a traced one is put in its place."""


def is_symbolic(*lengths: object) -> bool:
    return any(isinstance(n, ItemLength) or jax.export.is_symbolic_dim(n) for n in lengths)  # type: ignore[arg-type]


def certainly(test: Callable[[], object]) -> bool:
    """Whether `test` holds for every value of the symbols in it."""
    token = wants_certainty.set(True)
    try:
        return bool(test())
    except InconclusiveDimensionOperation:
        return False
    finally:
        wants_certainty.reset(token)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def larger(a: Any, b: Any) -> Any:
    arrays = _namespace(a, b)
    return arrays.maximum(a, b) if arrays else jax.core.max_dim(a, b)


def smaller(a: Any, b: Any) -> Any:
    arrays = _namespace(a, b)
    return arrays.minimum(a, b) if arrays else jax.core.min_dim(a, b)


def clamp(value: Any, low: Any, high: Any) -> Any:
    return smaller(larger(value, low), high)


def _namespace(*values: Any) -> Any:
    return next((v.__array_namespace__() for v in values if hasattr(v, "shape")), None)
