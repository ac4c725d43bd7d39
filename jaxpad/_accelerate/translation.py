"""Turns the program of a fused call into a call of a kernel, when it is lowered."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxpad._native import convolution as native
from jaxpad._native.seam import FLOATS
from jaxpad._native.steps import OPERATIONS, Steps, Value, pointwise
from jaxpad._primitives.convolution import unpack
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Node, ancestors, evaluate
from jaxpad._program.read.structure import compiled
from jaxpad._program.read.walk import Walk, constant

CONVOLUTIONS = {"jaxpad_conv": native.conv, "jaxpad_conv_transpose": native.conv_transpose}
_MIRRORED = {"lt": "gt", "le": "ge"}
# The primitives that have steps.
NAMES = {*OPERATIONS, *_MIRRORED, "add_any", "convert_element_type", "copy"}
NAMES |= {"integer_pow", "neg", "square"}


def convolution_with_steps(jaxpr: ClosedJaxpr, arrays: Sequence[jax.Array]) -> jax.Array | None:
    (result,) = Walk().call(jaxpr, list(map(constant, arrays)), ())
    convolutions = [n for n in ancestors([result]) if n.name in CONVOLUTIONS and not n.is_known]
    if len(convolutions) != 1:
        return None
    (convolution,) = convolutions
    plan = convolution.params["plan"]
    x, kernel, sizes, bias = unpack(convolution.inputs, plan)
    channels = plan.layout(convolution.shape).channel_axis % len(convolution.shape)
    steps = _Translation(result, channels, convolution).steps_from([convolution])
    if steps is None or len(steps.grids) > 1 or plan.stacks:
        return None
    weights: Any = _fixed(kernel) if kernel.is_known else _computed(kernel)
    run = CONVOLUTIONS[convolution.name]
    return run(
        _computed(x), weights, sizes and _computed(sizes), bias and _computed(bias), plan, steps
    )


def steps_alone(jaxpr: ClosedJaxpr, arrays: Sequence[jax.Array]) -> jax.Array | None:
    """An operand that the program does not read is only waited for."""
    arguments = list(map(constant, arrays))
    (result,) = Walk().call(jaxpr, arguments, ())
    grids = [node for node in arguments if node.shape == result.shape]
    steps = _Translation(result, len(result.shape) - 1, None).steps_from(grids)
    if steps is None or not steps.steps or result.dtype != jnp.float32:
        return None
    read = set(ancestors([result]))
    return pointwise(steps, [node.value for node in arguments if node not in read])


def _computed(node: Node) -> jax.Array:
    return evaluate([node], {}, compute)[0]


def _fixed(node: Node) -> np.ndarray:
    """It is computed now, and not in each run."""
    if node.name == "constant":
        return np.asarray(node.value)
    with native.on_the_host():
        program = jax.make_jaxpr(lambda: _computed(node))()
        return np.asarray(compiled(program)(jax.device_get(program.consts))[0])


class _Unfit(Exception):
    """The kernels have no such step."""


class _Translation:
    def __init__(self, result: Node, channels: int, convolution: Node | None) -> None:
        self._result, self._channels, self._convolution = result, channels, convolution
        self._steps = Steps()
        self._values = {convolution: Value("convolution")} if convolution else {}

    def steps_from(self, grids: Collection[Node]) -> Steps | None:
        """What follows from `grids` becomes steps, and XLA computes their other operands."""
        followers, steps = set(grids), self._steps
        try:
            for node in ancestors([self._result]):
                if not followers.isdisjoint(node.inputs):
                    self._values[node] = self._step(node)
                    followers.add(node)
        except _Unfit:
            return None
        last = Value("step", len(steps.steps) - 1) if steps.steps else Value("convolution")
        keeps_its_type = not self._convolution or self._convolution.dtype == self._result.dtype
        is_whole = self._values.get(self._result) == last and keeps_its_type
        return steps if is_whole and steps.fits else None

    def _step(self, node: Node) -> Value:
        step, name = self._steps.step, node.name
        if name == "custom":
            return self._value(node.inputs[node.index])
        _check_types(node)
        if node.shape != self._result.shape:
            raise _Unfit
        operands = list(map(self._value, node.inputs))
        x = operands[0]
        if name in _MIRRORED:
            return step(_MIRRORED[name], *operands[::-1])
        if name == "jaxpad_affine":
            shift, scale, x, centre = operands
            return step(name, x, centre, scale, shift)
        if name == "select_n":
            condition, no, yes = operands
            return step(name, no, condition, yes)
        if name in OPERATIONS or name == "add_any":
            return step(name.removesuffix("_any"), *operands)
        if name == "neg":
            return step("mul", x, self._steps.line(-1))
        if name == "square" or (name == "integer_pow" and node.params["y"] in (2, 3)):
            square = step("mul", x, x)
            return step("mul", square, x) if node.params.get("y") == 3 else square
        if name == "copy" or (name == "integer_pow" and node.params["y"] == 1):
            return x
        # Steps work in float32, so a layer in bfloat16 is rounded only at the end.
        if name == "convert_element_type" and node.dtype in (self._result.dtype, jnp.float32):
            return x
        if name == "reduce_sum" and not node.params["axes"]:
            return x
        raise _Unfit

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._operand(node)
        return self._values[node]

    def _operand(self, node: Node) -> Value:
        if node.dtype.name not in FLOATS:
            raise _Unfit
        varying = _varying_dims(node)
        if varying <= {self._channels} or (
            not self._convolution and varying <= {0, self._channels}
        ):
            corner = (slice(None) if dim in varying else 0 for dim in range(len(node.shape)))
            line = jnp.asarray(_computed(node))[tuple(corner)]
            return self._steps.line(line[:, None] if varying == {0} != {self._channels} else line)
        if (node.shape, node.dtype) != (self._result.shape, self._result.dtype):
            raise _Unfit
        return self._steps.grid(_computed(node))


def _check_types(node: Node) -> None:
    """Steps compute with floats. Comparisons can only be joined, or choose between two floats."""
    numbers = node.inputs
    if node.name == "and" and node.dtype == jnp.bool_:
        return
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
