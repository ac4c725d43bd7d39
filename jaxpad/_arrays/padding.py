"""Keeps lax's convolution from a padding that is negative at the start of an axis.

On a CPU, XLA then reads past the end of the array, where the padding should hold zeros.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._plan.lengths import ceil_div, certainly, larger


class Padded(NamedTuple):
    """An operand of lax's convolution, with its `padding` and its `lhs_dilation`."""

    x: jax.Array
    padding: tuple[tuple[int, int], ...]
    spacings: tuple[int, ...]


def cropped_first(operand: Padded, dims: Sequence[int]) -> Padded:
    """The same, without the inputs that its padding would crop at the start."""
    x, padding = operand.x, []
    for dim, (before, after), spacing in zip(dims, operand.padding, operand.spacings):
        dropped = larger(ceil_div(-before, spacing), 0)
        if dropped and not certainly(lambda: dropped < x.shape[dim]):  # noqa: B023
            return written_out(operand, dims)
        x = lax.slice_in_dim(x, dropped, None, axis=dim) if dropped else x
        padding.append((before + dropped * spacing, after))
    return Padded(x, tuple(padding), operand.spacings)


def written_out(operand: Padded, dims: Sequence[int]) -> Padded:
    x, widths = operand.x, [(0, 0, 0)] * operand.x.ndim
    for dim, (before, after), spacing in zip(dims, operand.padding, operand.spacings):
        widths[dim] = before, after, spacing - 1
    x = lax.pad(x, jnp.zeros((), x.dtype), widths)
    return Padded(x, ((0, 0),) * len(dims), (1,) * len(dims))
