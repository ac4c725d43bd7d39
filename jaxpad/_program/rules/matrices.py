"""Linear algebra on the last axes of a batch of matrices."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxpad._program.items import Item, ragged_dims
from jaxpad._program.read.calls import types_of
from jaxpad._program.read.graph import Fault, Link, Node, Track
from jaxpad._program.rule import MIXES, Outside, Rule, moved

_ON_VECTORS = "lu_pivots_to_permutation", "tridiagonal_solve"


class Matrices(Rule):
    primitives = """
        cholesky eig eigh geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation qr
        schur svd triangular_solve tridiagonal tridiagonal_solve"""
    parameters, is_cheap = None, False

    def link(self, node: Node, place: int, track: Track) -> Link:
        if track.dim >= _batch_ndim(node):
            raise Fault(MIXES)
        return moved(track)

    def can_be_sampled(self, node: Node) -> bool:
        return False

    def outside(self, node: Node, place: int) -> Outside | None:
        """A matrix that is regular, and whose eigenvalues differ."""
        x, ndim = node.inputs[place], _batch_ndim(node)
        if not jnp.issubdtype(x.dtype, jnp.inexact) or ragged_dims(x.shape[ndim:]):
            return None
        counts = np.arange(1, x.shape[-1] + 1)
        value = np.eye(x.shape[-2], x.shape[-1]) * counts if len(x.shape) == ndim + 2 else counts**2
        return Outside(np.expand_dims(value, tuple(range(ndim))), is_for_gradients=True)

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        if any(ragged_dims(x.shape[_batch_ndim(node) :]) for x in node.inputs):
            raise Fault(MIXES)
        return item.bind(node, operands)


def _batch_ndim(node: Node) -> int:
    return len(node.inputs[0].shape) - (1 if node.name in _ON_VECTORS else 2)


def solver_of(equation: JaxprEqn) -> ClosedJaxpr:
    """What `custom_linear_solve` computes. Its other programs serve only its derivatives."""
    counts, solve = equation.params["const_lengths"], equation.params["jaxprs"].solve
    first = counts.matvec + counts.vecmat

    def solved(*operands: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(solve)(
            *operands[first : first + counts.solve], *operands[sum(counts) :]
        )

    return jax.make_jaxpr(solved)(*types_of(equation.invars))
