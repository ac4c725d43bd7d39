"""Initializers that start a transposed convolution without checkerboard artifacts.

They make kernels in the default layout, (*window, in / groups, out), for undilated layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer, lecun_normal

from jaxpad._plan.arguments import Ints, integers
from jaxpad._plan.errors import ArgumentValueError, named

__all__ = ["bilinear", "icnr"]

_LECUN_NORMAL = lecun_normal()


def bilinear(strides: Ints | None = None) -> Initializer:
    """Linear interpolation along every axis. Output channel `j` reads input `j` of its group.

    With more outputs than inputs, the inputs repeat.

    >>> jaxpad.initializers.bilinear()(jax.random.key(0), (4, 1, 1))[:, 0, 0]
    Array([0.25, 0.75, 0.75, 0.25], dtype=float32)

    Args:
        strides: The layer's strides. jaxpad's `ConvTranspose` supplies its own. Elsewhere they are
            by default half the kernel's size, rounded up, which is right for sizes 2s and 2s - 1.
    """

    def init(
        key: jax.Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> jax.Array:
        sizes = shape[:-2]
        steps = _read_strides([(n + 1) // 2 for n in sizes] if strides is None else strides, shape)
        kernel = np.arange(shape[-2])[:, None] == np.arange(shape[-1]) % shape[-2]
        for size, step in zip(reversed(sizes), reversed(steps)):
            kernel = np.multiply.outer(_tent(size, step), kernel)
        return jnp.asarray(kernel, float if dtype is None else dtype, out_sharding=out_sharding)

    initializer: Any = named(init, "bilinear")
    initializer.with_strides = bilinear if strides is None else None
    return initializer


def icnr(strides: Ints, base_init: Initializer = _LECUN_NORMAL) -> Initializer:
    """A random convolution followed by nearest-neighbour upsampling (Aitken et al., 2017).

    >>> kernel = jaxpad.initializers.icnr(2)(jax.random.key(0), (4, 8, 8))
    >>> bool((kernel[0] == kernel[1]).all())
    True

    Args:
        strides: The layer's strides. Taps past the last whole multiple of a stride start at 0.
        base_init: Draws the kernel of the convolution before upsampling.
    """

    def init(
        key: jax.Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
    ) -> jax.Array:
        steps = _read_strides(strides, shape)
        small = (*(size // step for size, step in zip(shape, steps)), *shape[-2:])
        kernel = base_init(key, small, jnp.result_type(float) if dtype is None else dtype)
        for axis, step in enumerate(steps):
            kernel = jnp.repeat(kernel, step, axis)
        kernel = jnp.pad(kernel, [(0, full - n) for full, n in zip(shape, kernel.shape)])
        return jnp.asarray(kernel, out_sharding=out_sharding)

    return named(init, "icnr")


def _read_strides(strides: Ints, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 3:
        raise ArgumentValueError(f"shape {tuple(shape)} is not a kernel's (*window, in, out)")
    steps = integers("strides", strides, len(shape) - 2)
    if any(step > size for step, size in zip(steps, shape)):
        raise ArgumentValueError(
            f"strides {steps} leave gaps between windows of size {tuple(shape[:-2])}; "
            "use a kernel at least as large as the strides"
        )
    return steps


def _tent(size: int, stride: int) -> np.ndarray:
    """Interpolation weights, scaled so that those which meet in one output sum to 1."""
    taps = np.arange(size)
    weights = np.maximum(1 - np.abs(taps - (size - 1) / 2) / stride, 0)
    return weights / np.bincount(taps % stride, weights)[taps % stride]
