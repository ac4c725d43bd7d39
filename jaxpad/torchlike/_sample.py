"""PyTorch's sampling on a grid of positions."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxpad._ops.unit_grid import affine_unit_grid, sample_unit_grid
from jaxpad._plan.arguments import choice, switch
from jaxpad.torchlike._conventions import in_torch_words

_METHODS = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


@in_torch_words
def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.grid_sample`, with every mode at every rank.

    >>> x, grid = jnp.array([[[[1.0, 2.0, 4.0]]]]), jnp.array([[[[0.5, 0.0]]]])
    >>> print(jaxpad.torchlike.functional.grid_sample(x, grid, align_corners=True))
    [[[[3.]]]]
    """
    method = _METHODS[choice("mode", mode, _METHODS)]
    aligned = switch("align_corners", align_corners)
    return sample_unit_grid(input, grid, method, padding_mode, aligned, channels_first)


@in_torch_words
def affine_grid(
    theta: ArrayLike,
    size: Sequence[int],
    align_corners: bool | None = None,
    *,
    channels_first: bool = True,
) -> jax.Array:
    """`torch.nn.functional.affine_grid`. `channels_first` says where `size` has the channels."""
    return affine_unit_grid(theta, size, switch("align_corners", align_corners), channels_first)
