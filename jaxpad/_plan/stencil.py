"""The stencil: along one axis, each output is a short weighted sum of inputs.

Every kind of stencil has:

- `axis`, `length` and `count`: where it works, and how many inputs give how many outputs;
- `reach(first, last)`: the first and the last position that those outputs read, padding included;
- `taps(outputs)`: their positions and weights, one row for each. A weight of 0 is no tap;
- `period`: after how many outputs and inputs the taps repeat, further than `margin` inputs from
  the ends, and `shortened(periods)`, the same stencil with so many periods left out.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxpad._plan.bins import Bins
from jaxpad._plan.border import Border
from jaxpad._plan.fir import Fir
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.regions import Mean
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.window import Window

Stencil: TypeAlias = Border | Window | Bins | Mean | Resampling | Fir


def result_shape(
    shape: Sequence[int], stencils: Sequence[Any], transposed: bool = False
) -> tuple[int, ...]:
    return with_lengths(shape, ((s.axis, s.length if transposed else s.count) for s in stencils))


def only_copies(stencil: Stencil) -> bool:
    return isinstance(stencil, Border) or getattr(stencil, "method", "") == "nearest"


def is_identity(stencil: Stencil) -> bool:
    is_same_grid = isinstance(stencil, Resampling) and (stencil.start, stencil.step) == (0, 1)
    return is_same_grid and stencil.count == stencil.length and stencil.width == 1  # type: ignore[union-attr]


def reads_bytes(dtype: Any, stencils: Sequence[Stencil]) -> bool:
    """Resampling takes uint8 as it is, and gives float32 unless its plan says otherwise."""
    return dtype == "uint8" and isinstance(stencils[0], Resampling) and not only_copies(stencils[0])


def result_dtype(dtype: Any, stencils: Sequence[Any]) -> Any:
    return (
        np.dtype("float32") if reads_bytes(dtype, stencils) and not stencils[0].to_bytes else dtype
    )
