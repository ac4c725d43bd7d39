"""Arithmetic on lengths: ints, the symbols of `jax.export`, or an array with one for each item."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation

ITEM = "item"  # The names of the symbols for the sizes in `ragged.apply` start with this.


def is_symbolic(*lengths: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, lengths))


def is_an_items(length: Any) -> bool:
    """Such a length is never lowered: `ragged.apply` puts a traced one in its place."""
    return is_symbolic(length) and re.search(rf"\b{ITEM}\d+_\b", str(length)) is not None


def certainly(test: Callable[[], Any]) -> bool:
    """Whether `test` holds for every value of the symbols in it."""
    try:
        return bool(test())
    except InconclusiveDimensionOperation:
        return False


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
