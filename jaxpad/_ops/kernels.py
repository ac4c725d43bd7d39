"""The layouts of a transposed convolution's kernel.

Inside, a kernel is held as weights of shape (*window, groups, in / groups, out / groups), where
tap `t` of input `i` lands on position `i * stride + t * dilation`.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpad._engine.dtypes import as_array
from jaxpad._geometry.arguments import integer
from jaxpad._geometry.errors import ArgumentValueError, named


@named
def kernel_from_torch(weight: ArrayLike, *, groups: int = 1) -> jax.Array:
    """Turns PyTorch's or ONNX's (in, out / groups, *window) into (*window, in / groups, out).

    The window is mirrored as well, so a transpose alone would give wrong numbers.

    >>> jaxpad.kernel_from_torch(jnp.array([[[1, 10, 100]]]))[:, 0, 0]
    Array([100,  10,   1], dtype=int32)
    """
    weight = read_kernel("weight", weight)
    groups = read_groups("groups", groups, weight.shape[0], f"weight {weight.shape}")
    return to_default_layout(forward_kernel(weight), groups)


@named
def kernel_to_torch(kernel: ArrayLike, *, groups: int = 1) -> jax.Array:
    """The inverse of `kernel_from_torch`.

    >>> jaxpad.kernel_to_torch(jnp.ones((4, 4, 8, 6)), groups=2).shape
    (16, 3, 4, 4)
    """
    kernel = read_kernel("kernel", kernel)
    groups = read_groups("groups", groups, kernel.shape[-1], f"kernel {kernel.shape}")
    weights = to_weights(kernel, groups, transposed=False)
    *window, _, inputs, outputs = weights.shape
    return jnp.moveaxis(weights.reshape(*window, groups * inputs, outputs), (-2, -1), (0, 1))


def read_kernel(name: str, kernel: ArrayLike) -> jax.Array:
    kernel = as_array(name, kernel)
    if kernel.ndim < 3 or 0 in kernel.shape:
        raise ArgumentValueError(
            f"{name} {kernel.shape} needs two channel axes and at least one window axis, none empty"
        )
    return kernel


def read_groups(name: str, groups: int, channels: int, owner: str) -> int:
    groups = integer(name, groups, minimum=1)
    if channels % groups:
        raise ArgumentValueError(
            f"{name} {groups} does not divide the {channels} channels of {owner}"
        )
    return groups


def forward_kernel(weight: jax.Array) -> jax.Array:
    """PyTorch's weight as the kernel that `transpose_kernel=True` takes."""
    return jnp.moveaxis(weight, (0, 1), (-1, -2))


def to_weights(kernel: jax.Array, groups: int, *, transposed: bool) -> jax.Array:
    split = kernel.reshape(*kernel.shape[:-1], groups, kernel.shape[-1] // groups)
    if transposed:
        return jnp.moveaxis(split, -3, -1)
    return jnp.flip(split, range(kernel.ndim - 2)).swapaxes(-3, -2)


def to_default_layout(transposed_kernel: jax.Array, groups: int) -> jax.Array:
    weights = to_weights(transposed_kernel, groups, transposed=True)
    *window, _, inputs, outputs = weights.shape
    mirrored = jnp.flip(weights, range(len(window)))
    return mirrored.swapaxes(-3, -2).reshape(*window, inputs, groups * outputs)
