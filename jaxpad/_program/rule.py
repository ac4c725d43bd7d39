"""What a rule must say, and what it says if it is silent."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

import jax
import numpy as np

from jaxpad._arrays.axes import along, arange
from jaxpad._program.read import calls
from jaxpad._program.read.compute import compute
from jaxpad._program.read.graph import Fault, Link, Node, Params, Shape, Track

if TYPE_CHECKING:
    from jaxpad._program.items import Item

T = TypeVar("T")
SUMS = "sums over the whole axis, as a norm or a mean over it does"
MIXES = "mixes all positions, as attention and a dense layer over the axis do"
MERGED = "slides along an axis that a reshape has merged with another"
RULES: dict[str, Rule] = {}


class Outside(NamedTuple):
    """What a piece of an operand must hold where it lies outside the operand."""

    value: float | np.ndarray = 0
    dims: Sequence[int] | None = None  # Along these only. None is all.
    operand: int | None = None  # If given, that operand stands for the `value`.
    is_for_gradients: bool = False  # Whether the results would be right without it.

    def among(self, operands: Sequence[T]) -> T | float | np.ndarray:
        return self.value if self.operand is None else operands[self.operand]


class Crossing(NamedTuple):
    """A piece of a window's `outputs` along one `dim` of its operand, which holds the `inputs`.

    The operand's true `start` and `end`, and the end of its padding, are traced. They broadcast
    against it. Where the inputs lie past those, they hold the border already.
    """

    link: Link
    dim: int
    inputs: range
    outputs: range
    start: jax.Array
    end: jax.Array
    padded_end: jax.Array

    def is_real(self, ndim: int) -> jax.Array:
        positions = along(arange(len(self.inputs)) + self.inputs.start, self.dim, ndim)
        return (positions >= self.start) & (positions < self.end)


class Rule:
    """A subclass names its `primitives`, and the `parameters` of theirs that it takes into account.

    Attributes:
        is_cheap: Whether making a position again costs no more than keeping it.
        only_moves: Whether each element of the result is a copy of one of its first operand.
        has_programs: Whether it has inner programs. `all_for_item` then gives all its results.
        masks_items: Whether `for_item` masks the filler itself, and `outside` is for others.
        looks_at_the_ends: Whether `for_piece` uses those of its crossings.
    """

    primitives: ClassVar[str] = ""
    parameters: ClassVar[str | None] = ""  # None if no parameter could tell positions apart.
    is_cheap: ClassVar[bool] = True
    only_moves: ClassVar[bool] = False
    has_programs: ClassVar[bool] = False
    masks_items: ClassVar[bool] = False
    looks_at_the_ends: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        RULES.update(dict.fromkeys(vars(cls).get("primitives", "").split(), cls()))

    def check(self, node: Node) -> None:
        """A later JAX may give a primitive a parameter that changes what it does."""
        if self.parameters is not None:
            known = {*calls.PLACEMENTS, *self.parameters.split()}
            if unknown := set(node.params) - known:
                raise Fault(
                    f"has the parameter {min(unknown)!r}, which jaxpad's rule does not know"
                )

    def link(self, node: Node, place: int, track: Track) -> Link:
        """Where the axis of one operand goes, and what a span of the result reads along it."""
        return moved(track)

    def check_movable(self, node: Node, link: Link) -> None:
        """Raises if the link's window cannot give a piece of its result from one of its operand."""

    def summed_dims(self, node: Node, place: int) -> Sequence[int]:
        """Those along which pieces of an operand give parts of the result, for the `combiner`."""
        return ()

    def combiner(self, node: Node) -> str:
        """The name of the function, in NumPy and in jnp, that joins two such parts."""
        return "add"

    def outside(self, node: Node, place: int) -> Outside | None:
        """None if any finite value will do."""
        return None

    def can_be_sampled(self, node: Node) -> bool:
        """Whether random operands show all that it does, as they do for a sum but not a clip."""
        return True

    def idle(self, like: Node, x: Node) -> Node | None:
        """A node such as `like` that leaves `x` as it is, if a trace may leave that out."""
        return None

    def compute(self, node: Node, operands: Sequence[jax.Array], params: Params) -> jax.Array:
        return compute(node, operands, params)

    def resized(self, node: Node, operands: Sequence[jax.Array], shape: Shape) -> Params:
        """The parameters for operands of other lengths, and for a result of that `shape`."""
        return node.params

    def for_piece(
        self,
        node: Node,
        operands: Sequence[jax.Array],
        shape: Shape,
        crossings: Sequence[Crossing] = (),
    ) -> jax.Array:
        """A chunk or a tile, whose operands have been masked."""
        return self.compute(node, operands, self.resized(node, operands, shape))

    def for_item(self, item: Item, node: Node, *operands: jax.Array) -> jax.Array:
        """An item of a ragged batch, whose operands have been masked."""
        return item.bind(node, operands)

    def all_for_item(
        self, item: Item, node: Node, operands: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        raise NotImplementedError


class _Unknown(Rule):
    def check(self, node: Node) -> None:
        if node.name.startswith("random"):
            raise Fault("draws numbers that depend on the size", way_out="pass them in with x")
        raise Fault("is a primitive that jaxpad has no rule for")

    def can_be_sampled(self, node: Node) -> bool:
        return False


_UNKNOWN = _Unknown()


def rule_of(node: Node) -> Rule:
    return RULES.get(node.name, _UNKNOWN)


def link_of(node: Node, place: int, track: Track) -> Link:
    rule = rule_of(node)
    rule.check(node)
    link = rule.link(node, place, track)
    if track.outer > 1 and slides(link, node, place, track.dim):
        raise Fault(MERGED)
    return link


def slides(link: Link, node: Node, place: int, dim: int) -> bool:
    """Whether the link has a window that does more than keep each position."""
    is_still = link.keeps_positions and node.shape[link.dim] == node.inputs[place].shape[dim]
    return link.window is not None and not is_still


def moved(track: Track, dim: int | None = None) -> Link:
    return Link(track.dim if dim is None else dim, track.outer)


def without(track: Track, dims: Iterable[int]) -> Link:
    return moved(track, track.dim - sum(dim < track.dim for dim in dims))


def other_dims(ndim: int, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(ndim) if dim not in dims]


def replaced(entries: Sequence[T], index: int, entry: T) -> tuple[T, ...]:
    return (*entries[:index], entry, *entries[index + 1 :])


def masked(
    node: Node,
    operands: Sequence[T],
    fill: Callable[[int, T, Outside], T],
    is_differentiated: bool = True,
) -> list[T]:
    """The operands, with what the node's rule wants them to hold outside their values.

    `fill` does that for one of them, given its place.
    """
    rule, filled = rule_of(node), list(operands)
    for place, x in enumerate(operands):
        outside = rule.outside(node, place)
        if outside and (is_differentiated or not outside.is_for_gradients):
            filled[place] = fill(place, x, outside)
    return filled
