"""Modules that sample between pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Ints, Shape
from jaxpad._plan.border import Modes
from jaxpad._plan.errors import named
from jaxpad._plan.sampling import Method


class _Sampler(Module):
    _: KW_ONLY
    method: Method | str = "linear"
    mode: Modes = "constant"
    value: ArrayLike = 0
    cubic_coefficient: float = -0.75
    channels_first: bool = False


class Sample(_Sampler):
    """`jaxpad.sample` as a module.

    >>> jaxpad.linen.Sample(mode="edge")(jnp.ones((2, 8, 8, 3)), jnp.zeros((2, 5, 2))).shape
    (2, 5, 3)
    """

    @named
    def __call__(self, x: ArrayLike, positions: ArrayLike, *, key: Any = None) -> jax.Array:
        return jaxpad.sample(x, positions, **self._arguments())


class Warp(_Sampler):
    """`jaxpad.warp` as a module."""

    @named
    def __call__(self, x: ArrayLike, flow: ArrayLike, *, key: Any = None) -> jax.Array:
        return jaxpad.warp(x, flow, **self._arguments())


class WarpAffine(_Sampler):
    """`jaxpad.warp_affine` as a module."""

    size: Shape | None = None

    @named
    def __call__(self, x: ArrayLike, matrix: ArrayLike, *, key: Any = None) -> jax.Array:
        return jaxpad.warp_affine(x, matrix, **self._arguments())


class RoiAlign(Module):
    """`jaxpad.roi_align` as a module."""

    size: Ints
    _: KW_ONLY
    scale: float | Sequence[float] = 1
    samples: Ints | None = None
    aligned: bool = True
    channels_first: bool = False

    @named
    def __call__(self, x: ArrayLike, boxes: ArrayLike, *, key: Any = None) -> jax.Array:
        return jaxpad.roi_align(x, boxes, **self._arguments())
