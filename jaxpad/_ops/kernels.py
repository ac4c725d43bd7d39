"""The layouts of a convolution's kernel."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.kernels import from_weights, to_weights
from jaxpad._plan.arguments import integer
from jaxpad._plan.errors import ArgumentValueError, arg, named


@named
def kernel_from_torch(weight: ArrayLike, *, groups: int = 1) -> jax.Array:
    """Turns PyTorch's or ONNX's (in, out / groups, *window) into (*window, in / groups, out).

    The window is mirrored as well, so a transpose alone would give wrong numbers.

    >>> jaxpad.kernel_from_torch(jnp.array([[[1, 10, 100]]]))[:, 0, 0]
    Array([100,  10,   1], dtype=int32)
    """
    weight = read_kernel("weight", weight)
    groups = read_groups("groups", groups, weight.shape[0], f"weight {weight.shape}")
    return from_weights(to_weights(forward_kernel(weight), groups, True), transpose_kernel=False)


@named
def kernel_to_torch(kernel: ArrayLike, *, groups: int = 1) -> jax.Array:
    """The inverse of `kernel_from_torch`.

    >>> jaxpad.kernel_to_torch(jnp.ones((4, 4, 8, 6)), groups=2).shape
    (16, 3, 4, 4)
    """
    kernel = read_kernel("kernel", kernel)
    groups = read_groups("groups", groups, kernel.shape[-1], f"kernel {kernel.shape}")
    weights = to_weights(kernel, groups, transpose_kernel=False)
    *window, _, inputs, outputs = weights.shape
    return jnp.moveaxis(weights.reshape(*window, groups * inputs, outputs), (-2, -1), (0, 1))


def read_kernel(name: str, kernel: ArrayLike) -> jax.Array:
    kernel = as_array(name, kernel)
    if kernel.ndim < 3 or 0 in kernel.shape:
        raise ArgumentValueError(
            f"{arg(name)} {kernel.shape} needs two channel axes and at least one window axis, "
            "none empty"
        )
    return kernel


def read_groups(name: str, groups: int, channels: int, owner: str) -> int:
    groups = integer(name, groups, minimum=1)
    if channels % groups:
        raise ArgumentValueError(
            f"{arg(name)} {groups} does not divide the {channels} channels of {owner}"
        )
    return groups


def forward_kernel(weight: jax.Array) -> jax.Array:
    """PyTorch's weight as the kernel that `conv` takes, or `transpose_kernel=True`."""
    return jnp.moveaxis(weight, (0, 1), (-1, -2))
