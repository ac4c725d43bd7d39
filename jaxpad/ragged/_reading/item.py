"""One item's lengths, and the few tools that the rules are written with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._arrays.axes import all_of, along, arange, keep, part, take
from jaxpad._plan.border import Border
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.evaluate import compute
from jaxpad._program.graph import Node, Shape
from jaxpad.ragged._reading.formulas import Formulas, substituted


def ragged_dims(shape: Shape) -> list[int]:
    return [dim for dim, length in enumerate(shape) if is_symbolic(length)]


def fitted(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cut to the shape, or lengthened with zeros."""
    if tuple(x.shape) == tuple(shape):
        return x
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, new - old, 0) for old, new in zip(x.shape, shape)]
    )


class Aligned(NamedTuple):
    """An operand that needs the same padding before every item, as it has been moved."""

    array: jax.Array
    before: int
    length: Any  # The item's own, with what it has been moved by.


@dataclass
class Item:
    """`clean` has the nodes whose filler is zero."""

    formulas: Formulas
    symbols: Mapping[str, jax.Array]
    clean: set[Node] = field(default_factory=set)

    def own(self, value: Any) -> Any:
        """A length, a shape or a plan, for this item. Its lengths are traced."""
        return substituted(value, lambda length: self.formulas.at(length, self.symbols))

    def stored(self, value: Any) -> Any:
        """Likewise, with the largest that each length can be."""
        return substituted(value, lambda length: self.formulas.extremes(length)[1])

    def bind(self, node: Node, operands: Sequence[Any], **changes: Any) -> Any:
        return compute(node, operands, self.stored(node.params) | changes)

    def is_within(self, shape: Shape, dims: Iterable[int]) -> Any:
        positions = {dim: arange(self.stored(shape[dim])) for dim in dims}
        return all_of(along(p < self.own(shape[d]), d, len(shape)) for d, p in positions.items())

    def filled(self, node: Node, x: Any, fill: Any = 0, dims: Iterable[int] | None = None) -> Any:
        """With `fill` after the item, along those of the `dims` that are ragged."""
        chosen = [dim for dim in ragged_dims(node.shape) if dims is None or dim in dims]
        is_zero = isinstance(fill, int) and fill == 0
        if not chosen or (is_zero and node in self.clean):
            return x
        return keep(jnp.broadcast_to(self.is_within(node.shape, chosen), x.shape), x, fill)

    def bordered(self, x: jax.Array, border: Border) -> jax.Array:
        """With the border written out around the item itself."""
        own = self.own(border)
        sources = own.sources(arange(self.stored(border.count)))
        x = take(x, sources, border.axis)
        if border.mode != "constant":
            return x
        return keep(along((sources >= 0) & (sources < own.length), border.axis, x.ndim), x)

    def aligned(self, x: jax.Array, dim: int, length: Any, before: Any, fill: Any) -> Aligned:
        """Strided SAME padding varies with the item. What is more than the least is written out."""
        least, most = self.formulas.extremes(before)
        if least == most:
            return Aligned(x, least, self.own(length))
        room, more = most - least, self.own(before) - least
        widths = [(room, room, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
        padded = lax.pad(x, jnp.asarray(fill, x.dtype), widths)
        return Aligned(
            part(padded, room - more, x.shape[dim] + room, dim), least, self.own(length) + more
        )
