"""`jax.image.resize` with "nearest", spelled so that it picks the compiled call's neighbours.

JAX takes the floor of `centres * length / count` in float32. XLA turns the division into a product
with a reciprocal, in an order that varies with its release. That order decides where a tie falls.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxpad._program.read.calls import is_call_of
from jaxpad._program.read.graph import Shape
from jaxpad._program.read.walk import Walk

Order: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
_ORDERS: list[Order] = [
    lambda centres, length, count: centres * length / count,
    lambda centres, length, count: centres * length * (1 / count),
    lambda centres, length, count: centres * (length * (1 / count)),
]
_LENGTH, _COUNT = 82, 41  # Each of the orders picks other neighbours for these.


def is_a_resize(equation: JaxprEqn) -> bool:
    return is_call_of(equation, "_resize")


def is_nearest(equation: JaxprEqn) -> bool:
    if not is_a_resize(equation) or len(equation.invars) > 1:
        return False
    return Walk().program(equation.params["jaxpr"]).results[0].name == "gather"


def resize(x: jax.Array, shape: Shape) -> jax.Array:
    for dim, (length, count) in enumerate(zip(x.shape, shape)):
        if length != count:
            x = x[*[slice(None)] * dim, _picks(_order_of_xla(), length, count, jnp)]
    return x


def picks(length: int, count: int) -> np.ndarray:
    """The input that each output copies."""
    return np.asarray(_picks(_order_of_xla(), length, count, np))


def _picks(order: Order, length: int, count: int, arrays: ModuleType) -> jax.Array:
    centres = arrays.arange(count, dtype=np.float32) + 0.5
    lengths = (arrays.asarray(n).astype(np.float32) for n in (length, count))
    return arrays.floor(order(centres, *lengths)).astype(np.int32)


@functools.cache
def _order_of_xla() -> Order:
    with jax.core.eval_context(), jax.disable_jit(False):
        taken = jax.image.resize(np.arange(_LENGTH), (_COUNT,), "nearest")
    return min(_ORDERS, key=lambda o: np.sum(np.asarray(taken) != _picks(o, _LENGTH, _COUNT, np)))
