"""What one kernel runs, such as a convolution and its epilogue. It holds the program of that.

Only a kernel runs it as one. Every transform, and every other back end, evaluates that program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad, batching, xla

from jaxpad._native import convolution as native
from jaxpad._native.epilogue import OPERATIONS, Epilogue, Value
from jaxpad._native.seam import FLOATS
from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, ancestors
from jaxpad._program.read.structure import interned
from jaxpad._program.read.walk import Walk, constant

_CONVOLUTIONS = {"jaxpad_conv": native.conv, "jaxpad_conv_transpose": native.conv_transpose}
_MIRRORED = {"lt": "gt", "le": "ge"}
# The primitives that an epilogue may have.
NAMES = {*OPERATIONS, *_MIRRORED, "add_any", "convert_element_type", "integer_pow", "neg", "square"}


Kernel = Callable[..., jax.Array]


def fused(
    f: Callable[..., jax.Array], *arrays: jax.Array, kernel: Kernel | None = None
) -> jax.Array:
    """`f(*arrays)`. Without a `kernel`, `f` is a convolution and then steps on each element."""
    return bind(_fused_p, *arrays, jaxpr=jax.make_jaxpr(f)(*arrays), kernel=kernel)


def _evaluate(*arrays: Any, jaxpr: ClosedJaxpr, **_: Any) -> jax.Array:
    return jaxpr_as_fun(jaxpr)(*arrays)[0]


def _eagerly(*arrays: jax.Array, jaxpr: ClosedJaxpr, kernel: Kernel | None) -> jax.Array:
    return xla.apply_primitive(_fused_p, *arrays, jaxpr=interned(jaxpr), kernel=kernel)


def _as_function_of(places: list[int], arrays: Sequence[Any], jaxpr: ClosedJaxpr) -> Any:
    def function(*some: jax.Array) -> jax.Array:
        given = dict(zip(places, some))
        return _evaluate(*(given.get(i, array) for i, array in enumerate(arrays)), jaxpr=jaxpr)

    return function


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, **_: object
) -> Any:
    places = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function = _as_function_of(places, primals, jaxpr)
    return jax.jvp(function, [primals[i] for i in places], [tangents[i] for i in places])


def _transpose(cotangent: Any, *arrays: Any, jaxpr: ClosedJaxpr, **_: object) -> list[Any]:
    places = [i for i, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    function = _as_function_of(places, arrays, jaxpr)
    pullback = jax.linear_transpose(function, *(arrays[i].aval for i in places))
    gradients = dict(zip(places, pullback(ad.instantiate_zeros(cotangent))))
    return [gradients.get(i) for i in range(len(arrays))]


def _batch(_: Any, arrays: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        return bind(_fused_p, *arrays, **params), None
    return jax.vmap(partial(_evaluate, **params), tuple(axes))(*arrays), 0


class _Unfit(Exception):
    """The kernels have no such step."""


class _Translation:
    """Turns the nodes that follow a convolution into steps, and computes the others."""

    def __init__(self, convolution: Node) -> None:
        self.convolution, self.plan = convolution, convolution.params["plan"]
        self.layout = self.plan.layout(convolution.shape)
        self.epilogue = Epilogue()
        self.arrays: dict[Node, Any] = {}
        self.values = {convolution: Value("convolution")}
        self._followers = {convolution}

    def add(self, node: Node) -> None:
        if self._followers.isdisjoint(node.inputs):
            self.arrays[node] = compute(node, [self.arrays[operand] for operand in node.inputs])
        else:
            self.values[node] = self._steps(node)
            self._followers.add(node)

    def _steps(self, node: Node) -> Value:
        step, name = self.epilogue.step, node.name
        if name == "custom":
            return self._value(node.inputs[node.index])
        _check_types(node)
        operands = list(map(self._value, node.inputs))
        x = operands[0]
        if name in _MIRRORED:
            return step(_MIRRORED[name], *operands[::-1])
        if name in OPERATIONS or name == "add_any":
            return step(name.removesuffix("_any"), *operands)
        if name == "neg":
            return step("mul", x, self.epilogue.line(-1))
        if name == "square" or (name == "integer_pow" and node.params["y"] in (2, 3)):
            square = step("mul", x, x)
            return step("mul", square, x) if node.params.get("y") == 3 else square
        # Steps work in float32, so a layer in bfloat16 is rounded only at the end.
        if name == "convert_element_type" and node.dtype in (self.convolution.dtype, jnp.float32):
            return x
        if name == "reduce_sum" and not node.params["axes"]:
            return x
        raise _Unfit

    def _value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self._operand(node)
        return self.values[node]

    def _operand(self, node: Node) -> Value:
        shape, channels = self.convolution.shape, self.layout.channel_axis % len(self.layout.shape)
        if node.dtype.name not in FLOATS:
            raise _Unfit
        if _varying_dims(node) <= {channels}:
            corner = (slice(None) if dim == channels else 0 for dim in range(len(node.shape)))
            return self.epilogue.line(jnp.asarray(self.arrays[node])[tuple(corner)])
        is_a_grid = node.shape == shape and node.dtype == self.convolution.dtype
        if not is_a_grid or self.epilogue.residual is not None:
            raise _Unfit
        self.epilogue.residual = self.arrays[node]
        return Value("residual")


def _check_types(node: Node) -> None:
    """Steps compute with floats. A comparison's result can only choose between two of them."""
    numbers = node.inputs
    if node.name == "select_n":
        condition, *numbers = node.inputs
        if condition.dtype != jnp.bool_ or len(numbers) != 2:
            raise _Unfit
    if any(number.dtype.name not in FLOATS for number in numbers):
        raise _Unfit


def _varying_dims(node: Node) -> set[int]:
    """Those along which its entries may differ."""
    if node.name == "broadcast_in_dim":
        return {node.params["broadcast_dimensions"][d] for d in _varying_dims(node.inputs[0])}
    if node.name in NAMES:
        return set().union(*map(_varying_dims, node.inputs))
    return {dim for dim, length in enumerate(node.shape) if length > 1}


def _natively(*arrays: jax.Array, jaxpr: ClosedJaxpr, kernel: Kernel | None) -> jax.Array | None:
    if kernel:
        return kernel(*arrays)
    (result,) = Walk().call(jaxpr, list(map(constant, arrays)), ())
    nodes = ancestors([result])
    convolutions = [node for node in nodes if node.name in _CONVOLUTIONS]
    if len(convolutions) != 1:
        return None
    (convolution,) = convolutions
    translation = _Translation(convolution)
    try:
        for node in nodes:
            if node is not convolution:
                translation.add(node)
    except _Unfit:
        return None
    plan, epilogue = translation.plan, translation.epilogue
    ends_in_the_last_step = translation.values.get(result) == ("step", len(epilogue.steps) - 1)
    if plan.is_ragged or plan.stacks or not (ends_in_the_last_step and epilogue.fits):
        return None
    if result.dtype != convolution.dtype:
        return None
    x, weights, *bias = (translation.arrays[operand] for operand in convolution.inputs)
    run = _CONVOLUTIONS[convolution.name]
    return run(x, weights, None, bias[0] if bias else None, plan, epilogue)


_fused_p = define(
    "fused", lambda *_, jaxpr, kernel: jaxpr.out_avals[0], _evaluate, _natively, shares=None
)
_fused_p.def_impl(_eagerly)
ad.primitive_jvps[_fused_p] = _jvp
ad.primitive_transposes[_fused_p] = _transpose
batching.fancy_primitive_batchers[_fused_p] = _batch
tools.expand_by(_fused_p, tools.any_series)
