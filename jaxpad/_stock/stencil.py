"""The stencil. Each kind has the form that suits it."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.border import Border
from jaxpad._plan.fir import Fir
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import Stencil, only_copies
from jaxpad._stock import borders, sums, tables
from jaxpad._stock.target import Target


def stencil(
    x: jax.Array, *, stencils: Sequence[Stencil], transposed: bool, target: Target
) -> jax.Array:
    """`stencils` are all borders, all sums or means, or all of the remaining kinds."""
    forms: Any = {Border: borders, Resampling: tables, Fir: tables}.get(type(stencils[0]), sums)
    if not transposed and all(map(only_copies, stencils)):
        return forms.apply(x, stencils, target)
    run = forms.apply_transposed if transposed else forms.apply
    return run(x.astype(accumulator(x.dtype)), stencils, target).astype(x.dtype)
