"""A product's precision, in any of lax's spellings."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError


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
