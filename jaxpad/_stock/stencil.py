"""The stencil. Each kind has the form that suits it."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxpad._arrays.dtypes import accumulator, saturate
from jaxpad._plan.border import Border
from jaxpad._plan.fir import Fir
from jaxpad._plan.resampling import Resampling
from jaxpad._plan.stencil import Stencil, only_copies, reads_bytes
from jaxpad._stock import borders, sums, tables
from jaxpad._stock.target import Target


def stencil(
    x: jax.Array, *, stencils: Sequence[Stencil], transposed: bool, target: Target
) -> jax.Array:
    """`stencils` are all borders, all sums or means, or all of the remaining kinds."""
    forms: Any = {Border: borders, Resampling: tables, Fir: tables}.get(type(stencils[0]), sums)
    if not transposed and all(map(only_copies, stencils)):
        return forms.apply(x, stencils, target)
    if reads_bytes(x.dtype, stencils):
        return _from_bytes(x, stencils, target)
    run = forms.apply_transposed if transposed else forms.apply
    return run(x.astype(accumulator(x.dtype)), stencils, target).astype(x.dtype)


def _from_bytes(x: jax.Array, plans: Sequence[Any], target: Target) -> jax.Array:
    """A filter that overshoots is saturated after each axis, the last axis first, as in PyTorch."""
    is_stepwise = plans[0].to_bytes and plans[0].overshoots
    for some in [[plan] for plan in plans[::-1]] if is_stepwise else [plans]:
        x = tables.apply(x.astype("float32"), some, target)
        x = saturate(x, "uint8") if plans[0].to_bytes else x
    return x
