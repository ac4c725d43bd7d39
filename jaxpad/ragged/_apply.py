"""Any function on a ragged batch, with no mask written by its author."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._accelerate.rewrite import Rewriter
from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.checks import report_outside
from jaxpad._ops.sizes import Items
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._program.derivatives import Arrays, differentiated_as, nodes_in
from jaxpad._program.errors import explained
from jaxpad._program.items import Item, fitted, ragged_dims
from jaxpad._program.lengths.length import Length, lengths_in
from jaxpad._program.meshes import must_be_passed, on_any_mesh, with_marks_of
from jaxpad._program.read.graph import Node, ancestors
from jaxpad.ragged._arguments import Grid, joined_sizes, read_grids
from jaxpad.ragged._reading import Reading, read_for_items
from jaxpad.ragged._savings import fuse, loose_lengths
from jaxpad.ragged._ties import keep_ties
from jaxpad.ragged._traces import Traces


@named
def apply(
    f: Callable[[Any], Any], x: Any, sizes: Any, *, channels_first: bool = False
) -> tuple[Any, Any]:
    """`f` of each item alone, from one program for every size. Put `jax.jit` around it.

    >>> x = jnp.array([[1.0, 3.0, 99.0], [1.0, 2.0, 6.0]])[..., None]
    >>> y, sizes = jaxpad.ragged.apply(lambda x: x - x.mean(), x, [[2], [3]])
    >>> y[..., 0].tolist(), sizes.tolist()
    ([[-1.0, 1.0, 0.0], [-2.0, -1.0, 3.0]], [[2], [3]])

    Args:
        f: A JAX function of a batch of one item. It may return a tree of arrays.
        x: An array of shape (*batch, *spatial, channels). It need not have channels. It may be a
            tree of such arrays, which share their batch.
        sizes: Integers of shape (*batch, rank), which may be traced. For a tree, it is a like tree,
            with None for an array that has the same shape in every item.
        channels_first: Whether `x` is (*batch, channels, *spatial).

    Returns:
        The results, with zeros after each item, and a like tree of their sizes. A result that has
        no spatial axis left has sizes of shape (*batch, 0).
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of x, got {type(f).__name__}")
    structure, grids = read_grids(x, sizes, channels_first)
    batch = grids[0].items.sizes.shape[:-1]
    types = [
        jax.ShapeDtypeStruct((1,) * len(batch) + x.shape[len(batch) :], x.dtype) for x, *_ in grids
    ]
    f = with_marks_of(jax.tree.unflatten(structure, [grid.x for grid in grids]), f)
    with explained("f cannot take items of any size", "move the layer out of f"):
        traces = Traces(
            lambda *xs: f(jax.tree.unflatten(structure, xs)), types, [g.dims for g in grids]
        )
        items, known = joined_sizes(grids, traces.axes)
        reading = read_for_items(traces, known)
        for size in known:
            if not reading.domain.holds(size):
                raise ArgumentValueError(
                    f"sizes holds {size}, which f does not take: {reading.objection(size)}"
                )
        ys, counts = _run(reading, grids, items)
    return jax.tree.unflatten(traces.structure, ys), jax.tree.unflatten(traces.structure, counts)


def _run(
    reading: Reading, grids: list[Grid], items: Items
) -> tuple[list[jax.Array], list[jax.Array]]:
    (sources, results), domain = reading.program, reading.domain
    keep_ties(reading.program)
    fuse(reading.program, domain)
    loose = loose_lengths(reading.program, domain)
    batch, sizes = items.sizes.shape[:-1], items.sizes.reshape(-1, len(domain.ranges))
    layout = next(grid for grid in grids if grid.dims)
    is_empty = (sizes == 0).any(1)
    fits = Item(domain, jnp.unstack(sizes, axis=1)).is_in_the_domain() & ~is_empty
    report_outside((~fits & ~is_empty).astype(np.int32), 1)
    is_wrong = None if items.is_wrong is None else items.is_wrong.ravel() | (~fits & ~is_empty)

    def one_item(
        is_differentiated: bool, weights: Arrays, xs: Arrays, numbers: Arrays, is_real: jax.Array
    ) -> list[list[jax.Array]]:
        size, found = numbers[: len(domain.ranges)], numbers[len(domain.ranges) :]
        item = Item(domain, size, found=dict(zip(atoms, found)), loose=loose)
        item.is_differentiated = is_differentiated
        given = {s: item.filled(s, fitted(x, item.stored(s.shape))) for s, x in zip(sources, xs)}
        item.clean.update(sources)
        ys = item.evaluate(results, given | dict(zip(passed, weights)))
        spatial = [_spatial_dims(node, layout.x.ndim, layout.dims) for node in results]
        return [
            [keep(is_real, item.filled(node, jnp.asarray(y))) for node, y in zip(results, ys)],
            [
                keep(is_real, jnp.array([item.own(node.shape[dim]) for dim in own], np.int32))
                for node, own in zip(results, spatial)
            ],
        ]

    def all_items(
        is_differentiated: bool, xs: Arrays, weights: Arrays, sizes: jax.Array, fits: jax.Array
    ) -> list[Arrays]:
        xs, sizes = _with_stand_ins(reading, xs, sizes, fits)

        def all_numbers() -> Arrays:
            items = Item(domain, jnp.unstack(sizes, axis=1))
            return [*items.sizes, *(items.own(Length(domain, {atom: 1})) for atom in atoms)]

        # Without the branch, XLA would compile all of this again into the mask of each layer.
        numbers = lax.cond(
            sizes.min() > 0, all_numbers, lambda: [sizes[:, 0]] * (sizes.shape[1] + len(atoms))
        )
        each = jax.vmap(partial(one_item, is_differentiated, weights))
        return Rewriter().call(each, xs, numbers, fits)

    lengths = lengths_in([(node.shape, node.params) for node in nodes_in(reading.program)])
    atoms = list({atom: None for n in lengths for atom in n.terms if atom.operands})
    passed = [node for node in ancestors(results) if must_be_passed(node.value)]
    xs = [x.reshape(len(sizes), *[1] * len(batch), *x.shape[len(batch) :]) for x, *_ in grids]
    careful, plain = (partial(on_any_mesh, partial(all_items, flag)) for flag in (True, False))
    names = {node.name for node in nodes_in(reading.program)}
    gains = "scan" in names and "get" not in names  # A custom derivative may read no mutable array.
    run = partial(differentiated_as, careful, plain) if gains else careful
    ys, counts = run(xs, [node.value for node in passed], sizes, fits)
    ys = [_unflattened(Items(sizes, is_wrong).spoil(y), batch) for y in ys]
    return ys, [count.reshape(*batch, count.shape[1]) for count in counts]


def _with_stand_ins(
    reading: Reading, xs: Arrays, sizes: jax.Array, fits: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """An item that f cannot take could give NaN, which would reach the weights' gradients.

    So the smallest one that it can take runs in its place, or else one of ones.
    """
    areas = reduce(jnp.multiply, jnp.unstack(sizes.astype(np.float32), axis=1))
    smallest = jnp.where(fits, areas, np.inf).argmin()
    size = jnp.where(fits.any(), sizes[smallest], np.array(reading.usual_size, np.int32))

    def with_stand_ins(x: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        stand_in = keep(fits.any(), _item_at(lax.stop_gradient(x), smallest), 1)
        return jnp.where(along(fits, 0, x.ndim), x, stand_in[None])

    return list(map(with_stand_ins, xs)), jnp.where(fits[:, None], sizes, size[None])


def _item_at(x: jax.Array, index: jax.Array) -> jax.Array:
    """On a mesh it is a sum, since an index would gather the whole batch on each device."""
    if not jax.typeof(x).sharding.mesh.auto_axes:
        return x[index]
    return keep(along(arange(len(x)) == index, 0, x.ndim), x).sum(0).astype(x.dtype)


def _spatial_dims(result: Node, ndim: int, dims: range) -> Sequence[int]:
    """A result that is laid out as the input has its spatial axes, even if their size is fixed."""
    ragged = ragged_dims(result.shape)
    return dims if len(result.shape) == ndim and set(ragged) <= set(dims) else ragged


def _unflattened(y: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The items take the place of each result's own batch axes, if it has kept them."""
    own = y.shape[1:]
    has_batch = len(own) >= len(batch) and math.prod(own[: len(batch)]) == 1
    return y.reshape(*batch, *own[len(batch) if has_batch else 0 :])
