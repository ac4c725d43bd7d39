"""Runs a program inside `shard_map`, where an array's type says whether it differs between shards.

Pieces, masks and states make other arrays differ than those that did in the whole call. So a
function is traced for one shard alone, and its arrays are marked as that trace is evaluated.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxpad._program.derivatives import Arrays, custom_of, with_derivative
from jaxpad._program.read import calls

T = TypeVar("T")
Axes = frozenset[Hashable]  # Of a mesh.


def on_each_shard(f: Callable[..., T], *trees: Any) -> T:
    """`f(*trees)`. Whatever differs between shards must be among them."""
    arrays = jax.tree.leaves(trees)
    if not (axes := _axes_of(arrays)):
        return f(*trees)
    types = jax.tree.map(lambda x: _marked_type(jax.typeof(x), frozenset()), trees)
    program, results = jax.make_jaxpr(f, return_shape=True)(*types)
    # All are marked first, so that each weight's gradient is summed over the shards at the end.
    ys = _run(program, _marked(arrays, axes), axes)
    return jax.tree.unflatten(jax.tree.structure(results), ys)


def _axes_of(arrays: Arrays) -> Axes:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _marked(arrays: Arrays, axes: Axes) -> list[jax.Array]:
    missing = (tuple(sorted(axes - _axes_of([x]), key=str)) for x in arrays)
    return [lax.pcast(x, own, to="varying") if own else x for x, own in zip(arrays, missing)]


def _marked_type(aval: jax.core.ShapedArray, axes: Axes) -> jax.core.ShapedArray:
    mesh = jax.sharding.get_abstract_mesh() if aval.sharding.mesh.empty else aval.sharding.mesh
    return aval.update(
        sharding=aval.sharding.update(mesh=mesh),
        manual_axis_type=jax.sharding.ManualAxisType(varying=axes),
    )


def _run(program: ClosedJaxpr, arrays: Arrays, axes: Axes) -> list[jax.Array]:
    jaxpr, constants = calls.jaxpr_of(program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arrays]))

    def read(atoms: Sequence[Any]) -> list[jax.Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        with calls.context_of(equation):
            values.update(zip(equation.outvars, _bind(equation, read(equation.invars), axes)))
    return _marked(read(jaxpr.outvars), axes)


def _bind(equation: JaxprEqn, operands: Arrays, axes: Axes) -> Arrays:
    name = calls.name_of(equation)
    if name == "pvary":
        return operands
    if name in calls.HOLDERS:
        programs = {key: _retraced(equation.params[key], axes) for key in calls.HOLDERS[name]}
        return calls.bind(equation, _marked(operands, axes), equation.params | programs)
    if (body := calls.inner_program(equation)) is None:
        return calls.bind(equation, _marked(operands, _axes_of(operands)))
    if not calls.custom_derivative(equation):
        return _run(body, operands, axes)
    custom, marked = custom_of(equation, body, lambda jaxpr: jaxpr), _marked(operands, axes)
    return with_derivative(custom, lambda jaxpr, xs, _: _run(jaxpr, xs, axes), marked, None)


def _retraced(program: Any, axes: Axes) -> Any:
    if isinstance(program, tuple):
        return tuple(_retraced(branch, axes) for branch in program)
    types = [_marked_type(t, axes) for t in calls.types_of(calls.jaxpr_of(program).invars)]
    new = jax.make_jaxpr(lambda *arrays: _run(program, arrays, axes))(*types)
    return new if isinstance(program, ClosedJaxpr) else calls.jaxpr_of(new)
