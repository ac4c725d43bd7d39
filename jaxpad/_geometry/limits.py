"""Size limits, checked on plain ints before anything is allocated."""

import math
from collections.abc import Sequence

from jaxpad._geometry.errors import ArgumentValueError

# Positions along an axis are int32, and the sum of two of them must not overflow.
MAX_LENGTH = 2**30 - 1
MAX_INDEX = 2**31 - 1
MAX_ELEMENTS = 2**40


def check_lengths(cause: str, *lengths: int) -> None:
    if (longest := max(lengths)) > MAX_LENGTH:
        raise ArgumentValueError(
            f"{cause} spans {longest} positions on one axis, past the limit of {MAX_LENGTH}"
        )


def check_elements(cause: str, shape: Sequence[int]) -> None:
    # A symbolic batch size counts as 1.
    if math.prod(n for n in shape if isinstance(n, int)) > MAX_ELEMENTS:
        raise ArgumentValueError(
            f"{cause} gives shape {tuple(shape)}, past the limit of 2**40 elements"
        )


def check_indexable(argument: str, spatial_shape: Sequence[int]) -> None:
    if math.prod(spatial_shape) > MAX_INDEX:
        raise ArgumentValueError(
            f"{argument} has spatial shape {tuple(spatial_shape)}, but indices are int32 and the "
            f"limit is {MAX_INDEX} positions per channel; work on tiles"
        )
