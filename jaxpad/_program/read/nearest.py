"""`jax.image.resize` with "nearest", and the neighbours that its compiled call picks.

JAX takes the floor of `centres * length / count` in float32. XLA turns the division into a product
with a reciprocal, in an order that varies with its release. That order decides where a tie falls.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxpad._program.read import calls
from jaxpad._program.read.calls import is_call_of

Order: TypeAlias = Callable[..., Any]
_ORDERS: list[Order] = [
    lambda centres, length, count: centres * length / count,
    lambda centres, length, count: centres * length * (1 / count),
    lambda centres, length, count: centres * (length * (1 / count)),
]
_LENGTH, _COUNT = 82, 41  # Each of the orders picks other neighbours for these.


def is_a_resize(equation: JaxprEqn) -> bool:
    return is_call_of(equation, "_resize")


def divisions_in(equation: JaxprEqn) -> list[JaxprEqn]:
    """Those of a call of a nearest resize, with one for each axis. Any other call has none."""
    inner = equation.params["jaxpr"].eqns if is_a_resize(equation) else []
    floored = [each.invars[0] for each in inner if each.primitive.name == "floor"]
    return [each for each in inner if each.primitive.name == "div" and each.outvars[0] in floored]


def picks(length: int, count: int) -> np.ndarray:
    """The input that each output copies."""
    return _picks(order_of_xla(), length, count)


def xla_joins_factors() -> bool:
    return order_of_xla() is _ORDERS[-1]


@functools.cache
def order_of_xla() -> Order:
    with calls.eagerly(), jax.disable_jit(False):
        taken = np.asarray(jax.image.resize(np.arange(_LENGTH), (_COUNT,), "nearest"))
    return min(_ORDERS, key=lambda order: np.sum(taken != _picks(order, _LENGTH, _COUNT)))


def _picks(order: Order, length: int, count: int) -> np.ndarray:
    centres = np.arange(count, dtype=np.float32) + 0.5
    return np.floor(order(centres, np.float32(length), np.float32(count))).astype(np.int32)
