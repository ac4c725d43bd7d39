"""A dense layer over the channels of a grid or a sequence is a convolution with one tap."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxpad._accelerate.swap import Left, Wiring, require_floats
from jaxpad._arrays.precision import read_precision
from jaxpad._ops.convolution import Call
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.window import Window
from jaxpad._program.read.calls import types_of

_FEWEST = 16  # Positions, inputs and outputs. XLA serves a smaller product as well.
_MANY_WEIGHTS = 2**16  # Once they are packed, the kernels read so many faster, for any positions.


def is_dense(equation: JaxprEqn, wiring: Wiring) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    x, weights = types_of(equation.invars)
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    if x.ndim < 3 or weights.ndim != 2 or batch or tuple(summed) != (x.ndim - 1,):
        return False
    if is_symbolic(*x.shape, *weights.shape) or min(weights.shape) < _FEWEST:
        return False
    are_fixed = [isinstance(atom, Var) and atom in wiring.fixed for atom in equation.invars]
    is_packed = are_fixed == [False, True] and weights.dtype == jnp.float32
    return x.size // x.shape[-1] >= _FEWEST or (is_packed and weights.size >= _MANY_WEIGHTS)


class Dense:
    """Called with the equation's operands, and with a bias if one was found after it."""

    name, is_gradient = "a dense layer", False

    def __init__(self, equation: JaxprEqn) -> None:
        x, weights = types_of(equation.invars)
        (self.result,) = types_of(equation.outvars)
        precision = equation.params["precision"]
        require_floats(x.dtype)
        is_preset = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
        if is_preset or not x.dtype == weights.dtype == self.result.dtype:
            raise Left("it mixes types, or asks for an algorithm")
        if any(t.sharding.mesh.explicit_axes for t in (x, weights, self.result)):
            raise Left("it is a dense layer on an explicit mesh")
        (_, (summed,)), _ = equation.params["dimension_numbers"]
        self.is_transposed = summed == 1
        windows = (Window(-2, x.shape[-2], 1),)
        self.plan = Convolution(
            windows, 1, True, read_precision(precision or "default"), False, is_dense=True
        )

    def takes_as_bias(self, other: jax.core.ShapedArray) -> bool:
        line = (*[1] * (self.result.ndim - 1), self.result.shape[-1])
        return other.shape == line and other.dtype == self.result.dtype

    def __call__(self, x: Any, weights: Any, bias: Any = None) -> jax.Array:
        bias = None if bias is None else jnp.ravel(bias)
        arrays = jnp.asarray(x), jnp.asarray(weights)[None], bias
        return Call(*arrays, self.plan, (), self.is_transposed, self.result.dtype).run()
