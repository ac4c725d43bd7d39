"""Shows the primitives to those of JAX's tools that know lax's by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval

Series = Sequence[Sequence[jax.Array]]  # For each operand, its Taylor coefficients after the first.


def checked(y: Any) -> Any:
    """`checkify` looks for NaN only in the results of lax's primitives. XLA drops this one."""
    is_float = isinstance(y, jax.Array) and jnp.issubdtype(y.dtype, jnp.floating)
    return lax.reduce_sum(y, ()) if is_float else y


def without_series(x: jax.Array) -> jax.Array:
    """`jet` gives even positions a series, on which its rules fail. XLA drops this too."""
    return lax.bitwise_or(x, np.int32(0)) if x.dtype == np.int32 else x


def save_as_a_product(primitive: Primitive) -> None:
    """Makes `jax.checkpoint` keep the result if its policy would keep that of lax's convolution."""

    def split(policy: Callable[..., Any], unknown: Any, at_hand: Any, equation: JaxprEqn) -> Any:
        needed = [v for v, has in zip(equation.invars, at_hand) if isinstance(v, Var) and not has]
        if any(unknown):
            return None, equation, [True], [True], needed
        types = [v.aval for v in equation.invars]
        answers = [
            policy(p, *types, **equation.params) for p in (primitive, lax.conv_general_dilated_p)
        ]
        if equation.params["plan"].is_dense:
            numbers = ((types[0].ndim - 1,), (0,)), ((), ())  # type: ignore[attr-defined]
            answers.append(policy(lax.dot_general_p, *types, dimension_numbers=numbers))
        if any(a is True or a is jax.ad_checkpoint.Saveable for a in answers):
            return equation, None, [False], [False], []
        return equation, equation, [False], [True], needed

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = split


def saveable(y: jax.Array) -> jax.Array:
    """Does for `jax_remat3` what `save_as_a_product` does without it.

    That asks a policy about lax's products alone, so `y` goes through one, which XLA drops. Like a
    convolution, it is not saved by a policy that leaves out products with a batch.
    """
    if not jax.config.values.get("jax_remat3") or not jnp.issubdtype(y.dtype, jnp.inexact):
        return y
    numbers = ((), ()), ((0,), (0,))
    return lax.dot_general(y[None], np.ones(1, y.dtype), numbers, lax.Precision.HIGHEST)[0]


def expand_by(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Gives `jet` one of the rules below."""

    def expand(primals: Sequence[jax.Array], series: Series, **plan: Any) -> Any:
        y, terms = rule(partial(primitive.bind, **plan), list(primals), series)
        if not primitive.multiple_results:
            return y, terms
        return y, [list(t) if _is_inexact(a) else jet.zero_series for a, t in zip(y, zip(*terms))]

    jet.jet_rules[primitive] = expand  # type: ignore[assignment]


def linear_series(function: Callable[..., Any], primals: list[jax.Array], series: Series) -> Any:
    """For a function that is linear in its first operand, at least piece by piece."""
    first, *others = primals
    if not _is_inexact(first):
        y = function(*primals)
        return y, [jax.tree.map(jnp.zeros_like, y)] * len(series[0])
    y, derivative = jax.linearize(lambda x: function(x, *others), first)
    return y, [derivative(term) for term in series[0]]


def any_series(function: Callable[..., Any], primals: list[jax.Array], series: Series) -> Any:
    """Differentiates along the path that the series describe, once for each order."""

    def along_path(time: jax.Array) -> jax.Array:
        def at(x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
            if not _is_inexact(x):
                return x
            return x + sum(t * time.astype(x.dtype) ** k for k, t in enumerate(terms, 1))

        return function(*map(at, primals, series))

    def derivative(of: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda time: jax.jvp(of, [time], [jnp.ones_like(time)])[1]

    terms, path = [], along_path
    for order in range(1, len(series[0]) + 1):
        path = derivative(path)  # type: ignore[assignment]
        term, divisor = path(jnp.zeros((), np.float32)), math.factorial(order)
        terms.append(
            [part / divisor for part in term] if isinstance(term, list) else term / divisor
        )
    return function(*primals), terms


def _is_inexact(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
