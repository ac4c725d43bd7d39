"""Runs pieces on the meshes whose layouts are part of an array's type, unlike those of a reading.

On explicit axes, XLA chooses the layouts instead. Inside `shard_map`, a type says whether an array
varies between shards. There a function is traced for one shard, and then run with those marks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from jaxpad._arrays.axes import varying_axes, varying_like, varying_over
from jaxpad._ops.sharding import on_automatic_axes
from jaxpad._program.derivatives import Arrays, custom_of, with_derivative
from jaxpad._program.read import calls

T = TypeVar("T")
Axes = frozenset[Hashable]  # Of a mesh.


def must_be_passed(value: object) -> bool:
    """Whether the functions below need it as an argument, and their `f` may not close over it."""
    is_placed = isinstance(value, jax.Array) and jax.typeof(value).sharding.mesh.explicit_axes
    return bool(is_placed) or isinstance(value, jax.core.Tracer)


def with_marks_of(x: Any, f: Callable[[Any], T]) -> Callable[[Any], T]:
    """To be traced from shapes. A `scan` in `f` may need its input to vary as the tree `x` does."""

    def marked(array: jax.Array, like: object) -> jax.Array:
        return varying_like(array, like) if isinstance(like, jax.core.Tracer) else array

    return lambda arrays: f(jax.tree.map(marked, arrays, x))


def on_any_mesh(f: Callable[..., T], grids: Arrays, *others: Any) -> T:
    """`f(grids, *others)`. A result is split as the first grid is, while their shapes agree."""
    types = [jax.typeof(x) for x in jax.tree.leaves((grids, others))]
    meshes = get_abstract_mesh(), *(t.sharding.mesh for t in types)
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return on_each_shard(f, grids, *others)

    def placement(y: jax.ShapeDtypeStruct) -> jax.P:
        kept = itertools.takewhile(lambda both: both[0] == both[1], zip(y.shape, types[0].shape))
        return jax.P(*types[0].sharding.spec[: len(list(kept))])

    # It is called twice, and `jit` traces it once.
    return on_automatic_axes(jax.jit(partial(on_each_shard, f)), mesh, placement, grids, *others)


def on_each_shard(f: Callable[..., T], *trees: Any) -> T:
    """`f(*trees)`, inside `shard_map` or not."""
    arrays = jax.tree.leaves(trees)
    if not (axes := varying_axes(*arrays)):
        return f(*trees)
    types = jax.tree.map(lambda x: _marked_type(jax.typeof(x), frozenset()), trees)
    program, results = jax.make_jaxpr(f, return_shape=True)(*types)
    # All are marked first, so that each weight's gradient is summed over the shards at the end.
    ys = _run(program, _marked(arrays, axes), axes)
    return jax.tree.unflatten(jax.tree.structure(results), ys)


def _marked(arrays: Arrays, axes: Axes) -> list[jax.Array]:
    return [varying_over(x, axes) for x in arrays]


def _marked_type(aval: jax.core.ShapedArray, axes: Axes) -> jax.core.ShapedArray:
    mesh = get_abstract_mesh() if aval.sharding.mesh.empty else aval.sharding.mesh
    return aval.update(
        sharding=aval.sharding.update(mesh=mesh),
        manual_axis_type=jax.sharding.ManualAxisType(varying=axes),
    )


def _run(program: ClosedJaxpr, arrays: Arrays, axes: Axes) -> list[jax.Array]:
    jaxpr, constants = calls.jaxpr_of(program), getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arrays]))

    def read(atoms: Sequence[Any]) -> list[jax.Array]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    outer = get_abstract_mesh()
    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            # The body of a stream's loop may have been traced outside `shard_map`.
            mesh = get_abstract_mesh() if get_abstract_mesh().manual_axes else outer
        with use_abstract_mesh(mesh):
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
        return calls.bind(equation, _marked(operands, varying_axes(*operands)))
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
