"""Size limits, checked on plain ints before anything is allocated."""

import math
from collections.abc import Sequence

from jaxpad._plan.errors import ArgumentValueError, arg

# Positions along an axis are int32, and the sum of two of them must not overflow.
MAX_LENGTH = 2**30 - 1
MAX_INDEX = 2**31 - 1
MAX_ELEMENTS = 2**40
MAX_RAGGED_SIZE = 2**24  # Past it, the exact positions of `ragged.resize` outgrow int32.
MAX_BLUR = 1024  # The outer taps of a longer binomial filter underflow, even in float64.


def check_lengths(cause: str, *lengths: int) -> None:
    if (longest := max(_known(lengths), default=0)) > MAX_LENGTH:
        raise ArgumentValueError(
            f"{cause} spans {longest} positions on one axis, past the limit of {MAX_LENGTH}"
        )


def check_elements(cause: str, shape: Sequence[int]) -> None:
    if math.prod(_known(shape)) > MAX_ELEMENTS:
        raise ArgumentValueError(
            f"{cause} gives shape {tuple(shape)}, past the limit of 2**40 elements"
        )


def check_indexable(argument: str, spatial_shape: Sequence[int]) -> None:
    if math.prod(_known(spatial_shape)) > MAX_INDEX:
        raise ArgumentValueError(
            f"{arg(argument)} has spatial shape {tuple(spatial_shape)}, but indices are int32 and "
            f"the limit is {MAX_INDEX} positions per channel; work on tiles"
        )


def _known(lengths: Sequence[int]) -> list[int]:
    """Symbolic sizes cannot be checked."""
    return [length for length in lengths if isinstance(length, int)]
