"""Joins two spellings of one result: one gives its value, and the other its derivatives."""

from collections.abc import Sequence

import jax
from jax.interpreters import ad

from jaxpad._primitives import tools
from jaxpad._primitives.rules import bind, define, like


def with_value(stand_in: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `stand_in`. Unlike a custom JVP, it has a transpose."""
    return bind(_with_value_p, stand_in, value)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return with_value(*primals), tangents[0]


_with_value_p = define(
    "with_value", lambda _, value: like(value, value.shape), lambda _, value, target: value, None
)
ad.primitive_jvps[_with_value_p] = _jvp
ad.primitive_transposes[_with_value_p] = lambda cotangent, *_: [cotangent, None]
tools.expand_by(_with_value_p, tools.any_series)
