"""Evaluates a program for one item, and holds the rules that need no module of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxpad._arrays.axes import arange, take
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program import calls, rules
from jaxpad._program.derivatives import with_derivative
from jaxpad._program.evaluate import compute
from jaxpad._program.filler import harmless_value, neutral_value
from jaxpad._program.graph import Fault, Node, ancestors
from jaxpad._program.pads import borders_between, is_a_pad
from jaxpad._program.walk import Sources, Walk, argument
from jaxpad.ragged._reading import moves, plans, windows
from jaxpad.ragged._reading.formulas import lengths_in
from jaxpad.ragged._reading.item import Item, ragged_dims

# Zero gives zero, whatever finite values the other operands hold.
_KEEP_ZERO = "abs", "convert_element_type", "copy", "mul", "neg", "square", "stop_gradient", "tanh"


class Reading(Walk):
    def add(self, node: Node) -> Node:
        node = super().add(node)
        node.is_known = node.is_known and not lengths_in([node.shape, node.params])
        return _with_its_bias(node) or node

    def plain_call(
        self, equation: JaxprEqn, inputs: list[Node], results: list[Node], here: Sources
    ) -> list[Node]:
        """The slices and joins of `jnp.pad` become one border for each axis."""
        borders = borders_between(inputs[0], results[0]) if is_a_pad(equation) else None
        if not borders or not ragged_dims(inputs[0].shape):
            return results
        node = inputs[0]
        for border in borders:
            shape = with_lengths(node.shape, [(border.axis, border.count)])
            params = {"stencils": (border,), "transposed": False}
            node = self.add(Node("jaxpad_stencil", shape, node.dtype, [node], params, sources=here))
        return [node]

    def custom_call(
        self, equation: JaxprEqn, inputs: list[Node], results: list[Node], here: Sources
    ) -> list[Node]:
        nodes = self._nodes("custom_call", equation, inputs, equation.params, here)
        for node in nodes:
            node.is_known = False
        return nodes


def _with_its_bias(node: Node) -> Node | None:
    """The kernels then add it, and sum its gradient."""
    if node.name != "add" or node.inputs[0].name != "conv_general_dilated":
        return None
    convolution, bias = node.inputs
    if not ragged_dims(convolution.shape):  # It is computed as it was traced.
        return None
    channels = convolution.params["dimension_numbers"].out_spec[1]
    line = with_lengths([1] * len(node.shape), [(channels, convolution.shape[channels])])
    if len(convolution.inputs) > 2 or ragged_dims(bias.shape) or bias.shape != line:
        return None
    return replace(
        convolution, inputs=[*convolution.inputs, bias], order=node.order, is_known=False
    )


def read(program: Any) -> tuple[list[Node], list[Node]]:
    """The nodes of its arguments, and of its results."""
    arguments = list(map(argument, calls.types_of(calls.jaxpr_of(program).invars)))
    return arguments, Reading().call(program, arguments, ())


def run(item: Item, program: Any, arrays: Sequence[Any]) -> list[Any]:
    arguments, results = read(program)
    return evaluate(item, results, dict(zip(arguments, arrays)))


def evaluate(item: Item, results: Sequence[Node], given: dict[Node, Any]) -> list[Any]:
    values = dict(given)
    calls_made: dict[int, list[Any]] = {}  # The results of one equation share their list of inputs.
    for node in ancestors(results):
        if node in values:
            continue
        operands = [values[operand] for operand in node.inputs]
        try:
            with jax.named_scope(node.scope or node.name):
                if node.name in _CALLS:
                    if id(node.inputs) not in calls_made:
                        calls_made[id(node.inputs)] = _CALLS[node.name](item, node, operands)
                    values[node] = calls_made[id(node.inputs)][node.index]
                else:
                    values[node] = _compute(item, node, operands)
        except Fault as fault:
            raise Fault(fault.reason, fault.node or node, fault.way_out) from None
    return [values[result] for result in results]


def _compute(item: Item, node: Node, operands: list[Any]) -> Any:
    if node.name == "dim_as_value":
        return jnp.asarray(item.own(node.params["dim"])).astype(node.dtype)
    if node.name == "empty":
        return jnp.zeros(item.stored(node.shape), node.dtype)
    if not lengths_in([node.shape, node.params, *(operand.shape for operand in node.inputs)]):
        return compute(node, operands)
    if node.name == "iota":
        return item.bind(node, operands)
    if node.name.startswith("random"):
        raise Fault("draws numbers that depend on the size", way_out="pass them in, as part of x")
    kind = rules.rule_of(node)
    return (_BY_NAME.get(node.name) or _BY_KIND[kind])(item, node, *operands)


def _pointwise(item: Item, node: Node, *operands: Any) -> Any:
    arrays = list(operands)
    for place, operand in enumerate(node.inputs):
        if node.name == "exp" and jnp.issubdtype(node.dtype, jnp.floating):
            arrays[place] = item.filled(operand, arrays[place], -np.inf)
            item.clean.add(node)
        elif (value := harmless_value(node, place)) is not None:
            arrays[place] = item.filled(operand, arrays[place], value)
    if node.name == "div":
        factors = node.inputs[:1]
    else:
        factors = node.inputs if node.name in _KEEP_ZERO else []
    dims = ragged_dims(node.shape)
    if any(factor in item.clean and ragged_dims(factor.shape) == dims for factor in factors):
        item.clean.add(node)
    return item.bind(node, arrays)


def _as_it_is(item: Item, node: Node, *operands: Any) -> Any:
    if node.name in ("transpose", "squeeze") and node.inputs[0] in item.clean:
        item.clean.add(node)
    return item.bind(node, operands)


def _reduction(item: Item, node: Node, x: jax.Array, *others: Any) -> jax.Array:
    source, dims = node.inputs[0], node.params["axes" if "axes" in node.params else "dimensions"]
    if others and set(dims) & set(ragged_dims(source.shape)):
        raise Fault("reduces with a function of its own", way_out="use one of jnp's reductions")
    fill = 0 if node.name in ("reduce_sum", "reduce") else neutral_value(node)
    return item.bind(node, [item.filled(source, x, fill, dims), *others])


def _along_an_axis(item: Item, node: Node, x: jax.Array, *others: Any) -> Any:
    source = node.inputs[0]
    dims = rules.axes_of(node)
    if not set(dims) & set(ragged_dims(source.shape)):
        return item.bind(node, [x, *others])
    if not node.name.startswith("cum"):
        raise Fault("works on the whole axis at once")
    return item.filled(node, item.bind(node, [item.filled(source, x, neutral_value(node), dims)]))


def _product(item: Item, node: Node, *factors: jax.Array) -> jax.Array:
    summed = node.params["dimension_numbers"][0]
    each = zip(node.inputs, factors, summed)
    return item.bind(node, [item.filled(operand, x, 0, dims) for operand, x, dims in each])


def _moments(item: Item, node: Node, weights: jax.Array, *others: jax.Array) -> jax.Array:
    return item.bind(node, [item.filled(node.inputs[0], weights, 0, node.params["axes"]), *others])


def _tile(item: Item, node: Node, x: jax.Array) -> jax.Array:
    source, repeats = node.inputs[0].shape, node.params["reps"]
    repeated = [(n, k) for n, k in zip(source, repeats) if not item.formulas.are_equal(k, 1)]
    if lengths_in(repeated):
        for dim, length in enumerate(item.own(source)):
            x = jnp.take(x, arange(item.stored(node.shape[dim])) % length, dim)
        return x
    return item.bind(node, [x])


def _custom_call(item: Item, node: Node, operands: list[Any]) -> list[Any]:
    assert node.equation
    if not _has_lengths(calls.inner_program(node.equation)):
        return calls.bind(node.equation, operands)
    formulas, count = item.formulas, len(operands)
    is_backward = calls.custom_derivative(node.equation) == "vjp"

    def run_part(program: Any, arrays: Sequence[Any], symbols: Any) -> list[Any]:
        own, (arguments, results) = Item(formulas, symbols), read(program)
        ys = evaluate(own, results, dict(zip(arguments, arrays)))
        # A custom VJP need not give zero for a cotangent of zero.
        return list(map(own.filled, results, ys)) if is_backward and len(arrays) > count else ys

    return with_derivative(node.equation, run_part, operands, dict(item.symbols))


def _has_lengths(program: Any) -> bool:
    nodes = ancestors(read(program)[1])
    return any(lengths_in([node.shape, node.params]) or node.name in _CALLS for node in nodes)


def _scan(item: Item, node: Node, operands: list[Any]) -> list[Any]:
    """Past the item's end, the carry stays as it is. So a backward loop starts at that end."""
    loop: calls.Loop = node.params["loop"]
    arguments = [
        Node("input", operand.shape[1:] if role == "stacked" else operand.shape, operand.dtype)
        for operand, role in zip(node.inputs, loop.roles)
    ]
    carried, rows = (loop.of_role(role, arguments) for role in ("carried", "stacked"))
    following, outputs = Reading().iteration(loop, arguments, carried, rows, node.sources)

    def step(carry: list[Any], numbered: Any) -> tuple[list[Any], list[Any]]:
        number, current_rows = numbered
        given = dict(zip(arguments, loop.arranged(operands, carry, current_rows)))
        results = evaluate(replace(item, clean=set()), [*following, *outputs], given)
        new, ys = results[: len(carry)], results[len(carry) :]
        if is_symbolic(loop.length):
            is_within = number < item.own(loop.length)
            new = [jnp.where(is_within, after, before) for after, before in zip(new, carry)]
        return new, ys

    numbers, stacks = arange(item.stored(loop.length)), loop.of_role("stacked", operands)
    if is_symbolic(loop.length):  # The body may give NaN for filler, so it sees the last row again.
        stacks = [take(x, jnp.minimum(numbers, item.own(loop.length) - 1), 0) for x in stacks]
    steps = numbers, stacks
    carry, ys = lax.scan(step, loop.of_role("carried", operands), steps, reverse=loop.reverse)
    return [*carry, *ys]


def _cond(item: Item, node: Node, operands: list[Any]) -> list[Any]:
    branches = [functools.partial(run, item, branch) for branch in node.params["branches"]]
    return lax.switch(operands[0], branches, operands[1:])


def _while(item: Item, node: Node, operands: list[Any]) -> list[Any]:
    params = node.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: run(item, params["cond_jaxpr"], [*operands[:first], *carry])[0],
        lambda carry: run(item, params["body_jaxpr"], [*operands[first:second], *carry]),
        operands[second:],
    )


Rule = Callable[..., Any]
_CALLS: dict[str, Rule] = {
    "custom_call": _custom_call,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}
_BY_KIND: dict[Any, Rule] = {
    rules.pointwise: _pointwise,
    rules.bits: _as_it_is,
    rules.reduction: _reduction,
    rules.moments: _moments,
    rules.along_an_axis: _along_an_axis,
    rules.transpose: _as_it_is,
    rules.broadcast: _as_it_is,
    rules.stack: _as_it_is,
    rules.unstack: _as_it_is,
    rules.tile: _tile,
    rules.reshape: moves.reshape,
    rules.crop: moves.crop,
    rules.pad: windows.pad,
    rules.concatenate: moves.concatenate,
    rules.indexing: moves.scatter,
    rules.product: _product,
    rules.convolution: windows.convolution,
    rules.pool: windows.pool,
    rules.by_plan: plans.by_plan,
    rules.sampling: plans.sample,
}
_BY_NAME: dict[str, Rule] = {
    "squeeze": _as_it_is,
    "rev": moves.flip,
    "gather": moves.gather,
    "dynamic_slice": moves.dynamic_slice,
    "dynamic_update_slice": moves.dynamic_update_slice,
}
