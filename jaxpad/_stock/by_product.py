"""The three convolutions of a dense layer, as the matrix products that its author wrote."""

import jax
from jax import lax

from jaxpad._plan.convolution import Convolution
from jaxpad._stock.target import Target


def conv_transpose(
    x: jax.Array, weights: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    return _product(x, weights[0, 0], [x.ndim - 1], [0], plan)


def conv(y: jax.Array, weights: jax.Array, plan: Convolution, target: Target) -> jax.Array:
    return _product(y, weights[0, 0].T, [y.ndim - 1], [0], plan)


def conv_kernel_gradient(
    x: jax.Array, y: jax.Array, plan: Convolution, target: Target
) -> jax.Array:
    positions = list(range(x.ndim - 1))
    return _product(x, y, positions, positions, plan)


def _product(
    a: jax.Array, b: jax.Array, ours: list[int], theirs: list[int], plan: Convolution
) -> jax.Array:
    return lax.dot_general(a, b, ((ours, theirs), ((), ())), plan.precision)
