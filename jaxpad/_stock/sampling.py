"""Sampling as one gather for each neighbour. JAX derives the derivatives and the transposes."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import keep, take_per_item
from jaxpad._arrays.neighbours import neighbours
from jaxpad._plan.sampling import Sampling


def sample(positions: jax.Array, grid: jax.Array, *directions: Any, plan: Sampling) -> jax.Array:
    y = _derivative(positions, grid, directions, plan)
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return y
    lost = (axis.is_lost for axis in neighbours(positions, plan))
    is_lost = jnp.expand_dims(functools.reduce(operator.or_, lost), plan.channel_dim(y.ndim))
    return keep(~is_lost, y, jnp.nan)


def sample_spread(positions: jax.Array, y: jax.Array, *directions: Any, plan: Sampling) -> Any:
    batch, channels = y.shape[: plan.batch_ndim], y.shape[plan.channel_dim(y.ndim)]
    zeros = jnp.zeros_like(y, shape=plan.shape(batch, plan.lengths, channels))
    return jax.vjp(lambda grid: _derivative(positions, grid, directions, plan), zeros)[1](y)[0]


def sample_slopes(
    positions: jax.Array, grid: jax.Array, y: jax.Array, *directions: Any, plan: Sampling
) -> jax.Array:
    return jax.vjp(lambda p: _derivative(p, grid, directions, plan), positions)[1](y)[0]


def _derivative(
    positions: jax.Array, grid: jax.Array, directions: Sequence[jax.Array], plan: Sampling
) -> jax.Array:
    def along(function: Callable[[Any], Any], direction: jax.Array) -> Callable[[Any], Any]:
        return lambda positions: jax.jvp(function, [positions], [direction])[1]

    plain: Callable[[Any], Any] = functools.partial(_interpolate, grid, plan=plan)
    return functools.reduce(along, directions, plain)(positions)


def _interpolate(grid: jax.Array, positions: jax.Array, plan: Sampling) -> jax.Array:
    grid = jnp.moveaxis(grid, plan.channel_dim(grid.ndim), -1)
    terms = []
    for taps in itertools.product(*(axis.taps for axis in neighbours(positions, plan))):
        pixels = take_per_item(
            grid, [lax.stop_gradient(tap.pixel) for tap in taps], plan.batch_ndim
        )
        is_inside = functools.reduce(operator.and_, (tap.is_inside for tap in taps))
        term = keep(is_inside[..., None], pixels)
        if weights := [tap.weight for tap in taps if tap.weight is not None]:
            term = term * functools.reduce(operator.mul, weights).astype(term.dtype)[..., None]
        terms.append(term)
    y = functools.reduce(operator.add, terms)
    return jnp.moveaxis(y, -1, plan.channel_dim(y.ndim))
