"""Any function on a ragged batch, with no mask written by its author."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._accelerate.rewrite import Rewriter
from jaxpad._arrays.arguments import Sizes, as_array, as_positions
from jaxpad._arrays.axes import all_of, keep
from jaxpad._arrays.checks import report_outside
from jaxpad._ops.sizes import Items, read_sizes
from jaxpad._plan.arguments import flag
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.layout import Layout
from jaxpad._program import plans
from jaxpad._program.effects import refuse_effects
from jaxpad._program.graph import Fault, Node, ancestors
from jaxpad.ragged._reading import formulas, program
from jaxpad.ragged._reading.comparisons import compared_by_value
from jaxpad.ragged._reading.item import Item, fitted, ragged_dims
from jaxpad.ragged._reading.trace import Trace, trace_item


@named
def apply(
    f: Callable[[Any], Any], x: ArrayLike, sizes: Sizes, *, channels_first: bool = False
) -> tuple[Any, Any]:
    """`f` of each item alone, from one program for every size. Put `jax.jit` around it.

    >>> x = jnp.array([[1.0, 3.0, 99.0], [1.0, 2.0, 6.0]])[..., None]
    >>> y, sizes = jaxpad.ragged.apply(lambda x: x - x.mean(), x, [[2], [3]])
    >>> y[..., 0].tolist(), sizes.tolist()
    ([[-1.0, 1.0, 0.0], [-2.0, -1.0, 3.0]], [[2], [3]])

    Args:
        f: A JAX function of a batch of one item. It may return a tree of arrays.
        x: An array of shape (*batch, *spatial, channels). It need not have channels.
        sizes: Integers of shape (*batch, rank), which may be traced.
        channels_first: Whether `x` is (*batch, channels, *spatial).

    Returns:
        The results, with zeros after each item, and a like tree of their sizes. A result that has
        no spatial axis left has sizes of shape (*batch, 0).
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of one array, got {type(f).__name__}")
    x = as_array("x", x)
    batch, dims = _read_layout(x, sizes, channels_first)
    storage = tuple(x.shape[dim] for dim in dims)
    items = read_sizes(sizes, Layout((*batch, *storage, 1), len(dims), False))
    item_type = jax.ShapeDtypeStruct((1,) * len(batch) + x.shape[len(batch) :], x.dtype)
    trace = trace_item(f, item_type, dims)
    try:
        refuse_effects(trace.program)
        with compared_by_value(trace.formulas, trace.symbols[0]):
            return _run(trace, x, sizes, items, dims)
    except Fault as fault:
        way_out = fault.way_out or "move the layer out of f"
        raise ArgumentValueError(f"f cannot take items of any size: {fault}; {way_out}") from None


def _read_layout(x: jax.Array, sizes: Sizes, channels_first: bool) -> tuple[tuple[int, ...], range]:
    """The batch's shape, and the spatial dimensions."""
    *batch, rank = given = as_positions("sizes", sizes).shape or (0,)
    channels = x.ndim - len(batch) - rank
    if not rank or channels not in (0, 1) or tuple(batch) != x.shape[: len(batch)]:
        raise ArgumentValueError(
            f"sizes of shape {given} does not fit x of shape {x.shape}; it needs (*batch, rank), "
            "with an entry for each item and spatial axis"
        )
    first = len(batch) + (channels if flag("channels_first", channels_first) else 0)
    if 0 in x.shape[first : first + rank] or 0 in batch:
        raise ArgumentValueError(f"x of shape {x.shape} has no room for any item")
    return tuple(batch), range(first, first + rank)


class _Condition(NamedTuple):
    holds: Any  # For each item.
    need: str


def _conditions(trace: Trace, results: list[Node], sizes: Any) -> Iterator[_Condition]:
    """What f asks of sizes of shape (items, rank), which are NumPy's or traced."""
    ranges, symbols = trace.formulas.ranges, _symbols(trace, sizes)
    for axis, (name, multiple) in enumerate(zip(ranges, trace.multiples)):
        least = ranges[name][0] * multiple
        need = f"multiples of {multiple} from {least} on" if multiple > 1 else f"at least {least}"
        holds = (sizes[:, axis] % multiple == 0) & (sizes[:, axis] >= least)
        yield _Condition(holds, f"on spatial axis {axis} it takes {need}, as {trace.limit}")
    for difference, place in {str(a.difference): a for a in trace.formulas.assumptions}.values():
        holds = trace.formulas.at(difference, symbols) != 0
        yield _Condition(holds, f"{place} branches on a length, and takes the other way for it")
    least_lengths: dict[str, tuple[Any, Node]] = {}
    for node in ancestors(results):
        margins = list(node.shape)
        if node.name in plans.PRIMITIVES and node.name != "jaxpad_channel_sums":
            margins += [plan.count - 1 for plan in plans.plans_of(node)]
        for margin in formulas.lengths_in(margins):
            if trace.formulas.extremes(margin)[0] < 0:
                least_lengths.setdefault(str(margin), (margin, node))
    for margin, node in least_lengths.values():
        yield _Condition(
            trace.formulas.at(margin, symbols) >= 0, f"it is too small for {node.place}"
        )


def _symbols(trace: Trace, sizes: Any) -> dict[str, Any]:
    each = enumerate(zip(trace.formulas.ranges, trace.multiples))
    return {name: sizes[..., axis] // multiple for axis, (name, multiple) in each}


def _refuse_known_sizes(trace: Trace, results: list[Node], sizes: np.ndarray) -> None:
    for condition in _conditions(trace, results, sizes):
        if (wrong := ~condition.holds & sizes.all(1)).any():
            size = tuple(sizes[wrong][0].tolist())
            raise ArgumentValueError(f"sizes holds {size}, which f does not take: {condition.need}")


def _run(trace: Trace, x: jax.Array, given: Sizes, items: Items, dims: range) -> tuple[Any, Any]:
    (source,), results = program.read(trace.program)
    batch, sizes = items.sizes.shape[:-1], items.sizes.reshape(-1, len(dims))
    if items.is_wrong is None:
        _refuse_known_sizes(trace, results, np.asarray(given).astype(int).reshape(sizes.shape))
    is_empty = (sizes == 0).any(1)
    fits = all_of(condition.holds for condition in _conditions(trace, results, sizes))
    report_outside((~fits & ~is_empty).astype(np.int32), 1)
    is_wrong = None if items.is_wrong is None else items.is_wrong.ravel() | (~fits & ~is_empty)

    def one_item(x: jax.Array, size: jax.Array, is_real: jax.Array) -> tuple[list[Any], list[Any]]:
        item = Item(trace.formulas, _symbols(trace, size))
        x = item.filled(source, fitted(x, item.stored(source.shape)))
        item.clean.add(source)
        ys = program.evaluate(item, results, {source: x})
        spatial = [_spatial_dims(node, x.ndim, dims) for node in results]
        return (
            [keep(is_real, item.filled(node, jnp.asarray(y))) for node, y in zip(results, ys)],
            [
                keep(is_real, jnp.array([item.own(node.shape[dim]) for dim in own], np.int32))
                for node, own in zip(results, spatial)
            ],
        )

    x = x.reshape(len(sizes), *[1] * len(batch), *x.shape[len(batch) :])
    x, sizes = _with_stand_ins(trace, x, sizes, fits)
    ys, counts = Rewriter().call(jax.vmap(one_item), x, sizes, fits)
    ys = [_unflattened(Items(sizes, is_wrong).spoil(y), batch) for y in ys]
    counts = [count.reshape(*batch, count.shape[1]) for count in counts]
    return jax.tree.unflatten(trace.structure, ys), jax.tree.unflatten(trace.structure, counts)


def _with_stand_ins(trace: Trace, x: jax.Array, sizes: jax.Array, fits: jax.Array) -> Sequence[Any]:
    """An item that f cannot take could give NaN, which would reach the weights' gradients.

    So the smallest one that it can take runs in its place, or else one of ones.
    """
    areas = functools.reduce(jnp.multiply, jnp.unstack(sizes.astype(np.float32), axis=1))
    smallest = jnp.where(fits, areas, np.inf).argmin()
    tops = [
        own[-1] * multiple for own, multiple in zip(trace.formulas.ranges.values(), trace.multiples)
    ]
    size = jnp.where(fits.any(), sizes[smallest], np.array(tops, np.int32))
    stand_in = keep(fits.any(), jax.lax.stop_gradient(x)[smallest], 1)
    x = jnp.where(jnp.expand_dims(fits, range(1, x.ndim)), x, stand_in[None])
    return x, jnp.where(fits[:, None], sizes, size[None])


def _spatial_dims(result: Node, ndim: int, dims: range) -> Sequence[int]:
    """A result that is laid out as the input has its spatial axes, even if their size is fixed."""
    ragged = ragged_dims(result.shape)
    return dims if len(result.shape) == ndim and set(ragged) <= set(dims) else ragged


def _unflattened(y: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    """The items take the place of each result's own batch axes, if it has kept them."""
    own = y.shape[1:]
    has_batch = len(own) >= len(batch) and math.prod(own[: len(batch)]) == 1
    return y.reshape(*batch, *own[len(batch) if has_batch else 0 :])
