"""Computes nodes as they were traced."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.padding import Padded, cropped_first
from jaxpad._primitives.stencil import stencil
from jaxpad._program.read import calls
from jaxpad._program.read.graph import Node, Params, evaluate

# A reader may make nodes of these itself. Their parameters are the arguments of lax's functions.
_OF_LAX = (
    "add",
    "broadcast_in_dim",
    "mul",
    "optimization_barrier",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reshape",
    "transpose",
)


def compute(node: Node, operands: Sequence[jax.Array], params: Params | None = None) -> jax.Array:
    """With other `params`, the operands may have other shapes than the node's inputs."""
    params = node.params if params is None else params
    if node.name == "constant":
        return node.value
    if node.name == "empty":
        return jnp.zeros(node.shape, node.dtype)
    if node.name in ("custom", "result"):
        return operands[node.index]
    if node.name == "scan":
        return params["loop"].run(operands)[node.index]
    if node.name in ("custom_call", "element_loop") and node.equation:
        params = node.equation.params
    if node.name == "unstack":
        return lax.index_in_dim(operands[0], node.index, params["axis"], keepdims=False)
    if node.name == "stack":
        return jnp.stack(operands, params["axis"])
    if node.name == "slice" or (node.equation is None and node.name in _OF_LAX):
        return getattr(lax, node.name)(*operands, **params)
    is_a_ratio = node.name == "div" and not node.shape and node.dtype == np.float32
    if is_a_ratio and not any(isinstance(x, jax.core.Tracer) for x in operands):
        with np.errstate(all="ignore"):  # A GPU would only estimate it.
            return jnp.asarray(np.divide(*(np.asarray(x, node.dtype) for x in operands)))
    if node.name == "jaxpad_stencil":
        return stencil(operands[0], **params)
    if node.name == "conv_general_dilated":
        given = Padded(operands[0], params["padding"], params["lhs_dilation"])
        x, padding, spacings = cropped_first(given, params["dimension_numbers"].lhs_spec[2:])
        operands = [x, *operands[1:]]
        params = params | {"padding": padding, "lhs_dilation": spacings}
    assert node.equation
    return calls.bind(node.equation, operands, params)[node.index]


def value_of(node: Node) -> np.ndarray:
    """That of a node which `is_known`, even while another program is being traced."""
    with calls.eagerly():
        return np.asarray(evaluate([node], {}, compute)[0])
