"""What one kernel runs, such as a convolution and its epilogue. It holds the program of that.

Only a kernel runs it as one. Every transform, and every other back end, evaluates that program.
Its derivatives are that program's too, but they keep less: the backward pass computes a norm's map,
an activation and its slope again, from what went into them.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, xla

from jaxpad._accelerate import translation
from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define
from jaxpad._program.read import calls
from jaxpad._program.read.structure import interned

Function = Callable[..., jax.Array]
Arrays = Sequence[Any]


def fused(f: Function, *arrays: jax.Array, kernel: Function | None = None) -> jax.Array:
    """`f(*arrays)`. Without a `kernel`, `f` is a convolution and then steps on each element.

    The weights that `f` closes over are packed when the program is lowered.
    """
    return _call(_fused_p, f, arrays, kernel=kernel, maker=None)


def pointwise(f: Function, *arrays: jax.Array) -> jax.Array:
    """`f(*arrays)`, where `f` is steps on each element."""
    return _call(_pointwise_p, f, arrays)


def with_input_remade(layer: Function, operands: Arrays, maker: Function, parts: Arrays) -> Any:
    """`layer(*operands)`. The first is `maker(*parts)`, and the backward pass does not keep it."""
    arrays, program = [*operands, *parts], jax.make_jaxpr(maker)(*parts)
    return _call(
        _fused_p, lambda *a: layer(*a[: len(operands)]), arrays, kernel=None, maker=program
    )


def _call(primitive: Primitive, f: Function, arrays: Arrays, **params: Any) -> jax.Array:
    program = jax.make_jaxpr(f)(*arrays)
    if any(isinstance(value, jax.core.Tracer) for value in program.consts):
        return _evaluate(*arrays, jaxpr=program)  # A custom derivative has closed over them.
    return bind(primitive, *arrays, jaxpr=program, **params)


def _evaluate(*arrays: Any, jaxpr: ClosedJaxpr, **_: Any) -> jax.Array:
    return jaxpr_as_fun(jaxpr)(*arrays)[0]


def _given(jaxpr: ClosedJaxpr, arrays: Arrays) -> dict[Var, Any]:
    inner = calls.jaxpr_of(jaxpr)
    return dict(zip([*inner.constvars, *inner.invars], [*jaxpr.consts, *arrays]))


def _run(equations: Sequence[JaxprEqn], given: Mapping[Var, Any]) -> dict[Var, Any]:
    values = dict(given)
    for equation in equations:
        operands = [a.val if isinstance(a, Literal) else values[a] for a in equation.invars]
        values.update(zip(equation.outvars, calls.bind(equation, operands)))
    return values


def _replaced(arrays: Arrays, places: Sequence[int], others: Arrays) -> list[Any]:
    given = dict(zip(places, others))
    return [given.get(i, array) for i, array in enumerate(arrays)]


def _varying(tangents: Arrays) -> list[int]:
    return [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]


def _jvp_for(places: Sequence[int], f: Function, primals: Arrays, changes: Arrays) -> Any:
    def of_some(*some: jax.Array) -> jax.Array:
        return f(*_replaced(primals, places, some))

    return jax.jvp(of_some, [primals[i] for i in places], list(changes))


def _jvp(primals: Arrays, tangents: Arrays, *, jaxpr: ClosedJaxpr, **params: Any) -> Any:
    f, places, maker = partial(_evaluate, jaxpr=jaxpr), _varying(tangents), params.get("maker")
    first_part = len(primals) - len(maker.in_avals) if maker else 0
    weights = [i for i in places if 0 < i < first_part]
    if not (maker and weights and _can_be_computed_again(maker)):
        return _jvp_for(places, f, primals, [tangents[i] for i in places])

    def by_the_weights(*arrays: jax.Array) -> jax.Array:
        changes, others = arrays[: len(weights)], arrays[len(weights) :]
        x = _pointwise_p.bind(*others[first_part - 1 :], jaxpr=maker)
        return _jvp_for(weights, f, [x, *others], changes)[1]

    change = fused(by_the_weights, *(tangents[i] for i in weights), *primals[1:])
    if 0 not in places:
        return f(*primals), change
    y, by_the_input = _jvp_for([0], f, primals, tangents[:1])
    return y, by_the_input + change


def _pointwise_jvp(primals: Arrays, tangents: Arrays, *, jaxpr: ClosedJaxpr) -> Any:
    if not _can_be_computed_again(jaxpr):
        return _jvp(primals, tangents, jaxpr=jaxpr)
    inner, places = calls.jaxpr_of(jaxpr), _varying(tangents)
    y = bind(_pointwise_p, *primals, jaxpr=jaxpr)
    start, x = _activation_in(jaxpr, {inner.invars[i] for i in places})
    if x is None:
        return y, _jvp(primals, tangents, jaxpr=jaxpr)[1]

    def before(*arrays: jax.Array) -> dict[Var, Any]:
        return _run(inner.eqns[:start], _given(jaxpr, arrays))

    def through_the_activation(change: jax.Array, *arrays: jax.Array) -> jax.Array:
        values = before(*arrays)

        def activation(value: jax.Array) -> jax.Array:
            return _run(inner.eqns[start:], values | {x: value})[inner.outvars[0]]  # type: ignore[index]

        return jax.jvp(activation, [values[x]], [change])[1]

    changes = [tangents[i] for i in places]
    _, change = _jvp_for(places, lambda *arrays: before(*arrays)[x], primals, changes)
    return y, pointwise(through_the_activation, change, *primals)


def _activation_in(jaxpr: ClosedJaxpr, varying: set[Var]) -> tuple[int, Var | None]:
    """The first equation from which on all varies through one grid alone, and that grid."""
    inner = calls.jaxpr_of(jaxpr)
    for equation in inner.eqns:
        if any(isinstance(atom, Var) and atom in varying for atom in equation.invars):
            varying.update(equation.outvars)
    found: tuple[int, Var | None] = 0, None
    read: set[Var] = set()
    works = False
    for start, equation in reversed(list(enumerate(inner.eqns))):
        read -= set(equation.outvars)
        read |= {atom for atom in equation.invars if isinstance(atom, Var) and atom in varying}
        works = works or equation.primitive.name not in ("reduce_sum", "add", "jaxpad_affine")
        if works and calls.types_of(list(read)) == jaxpr.out_avals:
            found = start, next(iter(read))
    return found


def _can_be_computed_again(program: ClosedJaxpr) -> bool:
    return not any(map(calls.has_a_rule_for_values, calls.jaxpr_of(program).eqns))


def _transpose(cotangent: Any, *arrays: Any, jaxpr: ClosedJaxpr, **_: object) -> list[Any]:
    inner, cotangent = calls.jaxpr_of(jaxpr), ad.instantiate_zeros(cotangent)
    linear = {v: a.aval for v, a in zip(inner.invars, arrays) if ad.is_undefined_primal(a)}
    known = {v: a for v, a in _given(jaxpr, arrays).items() if v not in linear}
    equations = list(inner.eqns)
    if equations and equations[0].primitive is _pointwise_p:
        first = equations[0]
        if all(isinstance(atom, Var) and atom in known for atom in first.invars):
            # It waits for the cotangent, or XLA would keep its twin of the forward pass instead.
            known[equations.pop(0).outvars[0]] = pointwise(
                lambda _, *parts: _evaluate(*parts, **first.params),
                cotangent,
                *map(known.get, first.invars),  # type: ignore[arg-type]
            )

    def f(*some: jax.Array) -> jax.Array:
        return _run(equations, known | dict(zip(linear, some)))[inner.outvars[0]]  # type: ignore[index]

    gradients = dict(zip(linear, jax.linear_transpose(f, *linear.values())(cotangent)))
    return [gradients.get(variable) for variable in inner.invars]


def _pointwise_transpose(cotangent: Any, *arrays: Any, jaxpr: ClosedJaxpr) -> list[Any]:
    first, *others = arrays
    is_a_slope = ad.is_undefined_primal(first) and not any(map(ad.is_undefined_primal, others))
    if not is_a_slope or first.aval.shape != jaxpr.out_avals[0].shape:
        return _transpose(cotangent, *arrays, jaxpr=jaxpr)

    def pull(cotangent: jax.Array, *others: jax.Array) -> jax.Array:
        return _transpose(cotangent, first, *others, jaxpr=jaxpr)[0]

    return [pointwise(pull, ad.instantiate_zeros(cotangent), *others), *[None] * len(others)]


def _natively(*arrays: jax.Array, jaxpr: ClosedJaxpr, kernel: Function | None, **_: Any) -> Any:
    return kernel(*arrays) if kernel else translation.convolution_with_steps(jaxpr, arrays)


def _define(name: str, native: Callable[..., Any], jvp: Any, transpose: Any) -> Primitive:
    primitive = define(
        name, lambda *_, jaxpr, **__: jaxpr.out_avals[0], _evaluate, native, shares=None
    )

    def eagerly(*arrays: jax.Array, **params: Any) -> jax.Array:
        programs = {key: interned(params[key]) for key in ("jaxpr", "maker") if params.get(key)}
        return xla.apply_primitive(primitive, *arrays, **params | programs)

    def batch(_: Any, arrays: Arrays, axes: Sequence[Any], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            return bind(primitive, *arrays, **params), None
        return jax.vmap(partial(_evaluate, **params), tuple(axes))(*arrays), 0

    primitive.def_impl(eagerly)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.fancy_primitive_batchers[primitive] = batch
    tools.expand_by(primitive, tools.any_series)
    return primitive


_fused_p = _define("fused", _natively, _jvp, _transpose)
_pointwise_p = _define(
    "pointwise",
    lambda *arrays, jaxpr: translation.steps_alone(jaxpr, arrays),
    _pointwise_jvp,
    _pointwise_transpose,
)
