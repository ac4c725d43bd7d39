"""What a rule gives back for an equation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpad._native.seam import FLOATS

Replacement = Callable[..., Any]  # It takes the equation's operands, and gives its result.


class Left(Exception):
    """Why an equation stays as it is."""


def require_floats(*dtypes: np.dtype) -> None:
    for dtype in dtypes:
        if dtype.name not in FLOATS:
            raise Left(f"the kernels serve float32 and bfloat16, and this is {dtype}")
