"""Evaluates a program of lengths for one item, in storage that is larger than the item.

Every value is stored at the largest that each of its lengths can be. The item's own positions come
first along every axis, and finite filler follows them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpad._arrays.axes import all_of, along, arange, keep, take
from jaxpad._plan.border import Border
from jaxpad._plan.items import ItemShift
from jaxpad._primitives.items import item_stencil
from jaxpad._program.lengths.domain import Domain, axes_of
from jaxpad._program.lengths.length import Atom, Length, Size, Values, at, lengths_in, substituted
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Node, Program, Shape, evaluate
from jaxpad._program.rule import Outside, masked, rule_of

T = TypeVar("T")
_LARGEST = np.iinfo(np.int32).max


def ragged_dims(shape: Sequence[Size]) -> list[int]:
    return [dim for dim, length in enumerate(shape) if isinstance(length, Length)]


def fitted(x: Any, shape: Sequence[int], arrays: ModuleType = jnp) -> jax.Array:
    """Cut to the shape, or lengthened with zeros."""
    if any(old > new for old, new in zip(x.shape, shape)):
        x = x[*map(slice, shape)]
    missing = [(0, new - old) for old, new in zip(x.shape, shape)]
    return arrays.pad(x, missing) if np.any(missing) else x


@dataclass
class Item:
    """`sizes` has its own on each axis.

    Attributes:
        clean: The nodes whose filler is zero.
        loose: By their keys, the lengths that are stored as their factors are, with filler between.
        guards: Unless they hold, everything is filler, as it is in a loop with no steps.
        is_differentiated: If not, a loop may compute NaN on filler, and then drop it.
    """

    domain: Domain
    sizes: Sequence[Values]
    clean: set[Node] = field(default_factory=set)
    found: dict[Atom, Values] = field(default_factory=dict)
    loose: Mapping[Hashable, Shape] = field(default_factory=dict)
    guards: tuple[jax.Array, ...] = ()
    is_differentiated: bool = True

    def evaluate(self, results: Sequence[Node], given: Mapping[Node, jax.Array]) -> list[jax.Array]:
        made: dict[int, Sequence[jax.Array]] = {}  # For each equation with a program of its own.

        def for_item(node: Node, operands: list[jax.Array]) -> jax.Array:
            rule = rule_of(node)
            with jax.named_scope(node.scope or node.name):
                operands = self._away_from_poles(node, operands) if self.guards else operands
                if rule.has_programs:
                    if id(node.inputs) not in made:
                        made[id(node.inputs)] = rule.all_for_item(self, node, operands)
                    return made[id(node.inputs)][node.index]
                shapes = [each.shape for each in (node, *node.inputs)]
                if node.inputs and not lengths_in([shapes, node.params]):
                    return compute(node, operands)
                rule.check(node)
                return rule.for_item(self, node, *self.masked(node, operands))

        return evaluate(results, given, for_item)

    def run(self, program: Program, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """For an inner program, whose tracers must not outlive it."""
        inner = replace(self, clean=set(), found=dict(self.found))
        return inner.evaluate(program.results, dict(zip(program.arguments, arrays)))

    def masked(self, node: Node, operands: Sequence[jax.Array]) -> list[jax.Array]:
        def fill(place: int, x: jax.Array, outside: Outside) -> jax.Array:
            return self.filled(node.inputs[place], x, outside.among(operands), outside.dims)

        return list(operands) if rule_of(node).masks_items else masked(node, operands, fill)

    def _away_from_poles(self, node: Node, operands: list[jax.Array]) -> list[jax.Array]:
        def fill(place: int, x: jax.Array, outside: Outside) -> jax.Array:
            if node.inputs[place].is_known or not outside.is_for_gradients:
                return x
            return keep(all_of(self.guards), x, outside.among(operands))

        return masked(node, operands, fill)

    def is_in_the_domain(self) -> jax.Array:
        self.own([test.length for tests in self.domain.conditions for test in tests])
        return self.domain.holds(self.sizes, self.found)

    def own(self, value: T) -> Any:
        """A length, a shape or a plan, for this item. Its lengths are traced."""
        return substituted(value, self._own)

    def stored(self, value: T) -> T:
        """Likewise, with the largest that each length can be."""
        return substituted(value, lambda length: self.domain.extremes(length)[1])

    def tabulated(self, function: Callable[[list[np.ndarray]], np.ndarray], axis: int) -> jax.Array:
        """A function of one axis's size, which NumPy computes for all sizes, and more widely."""
        sizes = np.arange(1, self.domain.ranges[axis].stop)
        with np.errstate(all="ignore"):
            return jnp.asarray(function([sizes] * len(self.sizes)))[self.sizes[axis] - 1]

    def _own(self, length: Length) -> Values:
        for atom in length.terms:
            if atom.operands and atom not in self.found:
                self._find(atom)
        return at(length, self.sizes, self.found)

    def _find(self, atom: Atom) -> None:
        """Traced sizes are int32. If an operand would overflow that, the atom is looked up."""
        largest = max(abs(bound) for n in atom.operands for bound in self.domain.extremes(n))
        if largest <= _LARGEST:
            self.own(atom.operands)
            atom.at(self.sizes, self.found)
        elif len(axes := axes_of(*atom.operands)) == 1:
            self.found[atom] = self.tabulated(lambda n: atom.at(n, {}).astype("int32"), *axes)
        else:
            raise Fault("computes a length that is too large for int32", way_out="use floats")

    def bind(self, node: Node, operands: Sequence[jax.Array], **changes: object) -> jax.Array:
        return rule_of(node).compute(node, operands, self.stored(node.params) | changes)

    def is_within(self, shape: Shape, dims: Iterable[int]) -> jax.Array:
        return all_of(along(self._is_real(shape[dim]), dim, len(shape)) for dim in dims)

    def _is_real(self, length: int) -> jax.Array:
        if factors := self.loose.get(getattr(length, "key", None)):
            is_real = self.is_within(factors, ragged_dims(factors))
            return jnp.broadcast_to(is_real, self.stored(factors)).ravel()
        return arange(self.stored(length)) < self.own(length)

    def filled(
        self, node: Node, x: jax.Array, fill: ArrayLike = 0, dims: Iterable[int] | None = None
    ) -> jax.Array:
        """With `fill` after the item, along those of the `dims` that are ragged."""
        chosen = [dim for dim in ragged_dims(node.shape) if dims is None or dim in dims]
        is_zero = isinstance(fill, int | np.ndarray) and not np.any(fill)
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

    def aligned(
        self, x: jax.Array, befores: Mapping[int, Size], fill: ArrayLike
    ) -> tuple[jax.Array, dict[int, Values]]:
        """Strided SAME padding varies with the item. What is more than the least is written out.

        Also how far that has moved the item, on each dimension.
        """
        bounds = {dim: self.domain.extremes(before) for dim, before in befores.items()}
        rooms = {dim: most - least for dim, (least, most) in bounds.items() if least < most}
        moves = {d: self.own(befores[d]) - bounds[d][0] if d in rooms else 0 for d in befores}
        if not rooms:
            return x, moves
        dims = range(min(rooms), max(rooms) + 1)
        plans = [ItemShift(d - x.ndim, x.shape[d], x.shape[d] + rooms.get(d, 0)) for d in dims]
        y = item_stencil(x, jnp.array([moves.get(d, 0) for d in dims], np.int32), plans)
        if isinstance(fill, int | np.ndarray) and not np.any(fill):
            return y, moves
        places = {d: along(arange(y.shape[d]) - moves[d], d, x.ndim) for d in rooms}
        return keep(all_of((p >= 0) & (p < x.shape[d]) for d, p in places.items()), y, fill), moves
