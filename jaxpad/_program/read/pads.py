"""Recognises the borders that `jnp.pad` copies, which it writes as slices, flips and joins.

That spelling changes with the amounts, as it leaves out a side that has none. One of jaxpad's own
borders is the same operation for every amount.
"""

from dataclasses import replace

from jax.extend.core import JaxprEqn

from jaxpad._plan.border import Border
from jaxpad._program.read.calls import is_call_of
from jaxpad._program.read.graph import Node


def is_a_pad(equation: JaxprEqn) -> bool:
    return is_call_of(equation, "_pad")


def borders_between(source: Node, result: Node) -> list[Border] | None:
    """In the order in which they were added, or None if the result is anything else."""
    borders: list[Border] = []
    while result is not source:
        if result.name != "concatenate" or not (found := _border(result)):
            return None
        result, border = found
        if borders and (borders[0].axis, borders[0].mode) == (border.axis, border.mode):
            outer = borders.pop(0)
            border = replace(
                border, before=border.before + outer.before, after=border.after + outer.after
            )
        borders.insert(0, border)
    return borders


def _border(joined: Node) -> tuple[Node, Border] | None:
    dim = joined.params["dimension"]
    pieces = [piece for piece in joined.inputs if piece.name != "empty"]
    main = min(pieces, key=lambda piece: piece.order)
    place = pieces.index(main)
    modes = {
        _mode(piece, main, dim, is_before=i < place) for i, piece in enumerate(pieces) if i != place
    }
    if len(modes) > 1 or None in modes:
        return None
    before = sum(piece.shape[dim] for piece in pieces[:place])
    after = sum(piece.shape[dim] for piece in pieces[place + 1 :])
    mode = next(iter(modes), None) or "edge"
    return main, Border(dim - len(main.shape), main.shape[dim], before, after, mode)


def _mode(piece: Node, main: Node, dim: int, is_before: bool) -> str | None:
    is_flipped = piece.name == "rev"
    while piece.name in ("rev", "broadcast_in_dim", "reshape"):
        piece = piece.inputs[0]
    if piece.name != "slice" or piece.inputs[0] is not main:
        return None
    start, stop = piece.params["start_indices"][dim], piece.params["limit_indices"][dim]
    gap = start if is_before else main.shape[dim] - stop
    if is_flipped:
        return {0: "symmetric", 1: "reflect"}.get(gap)
    if (gap, stop - start) == (0, 1):
        return "edge"
    is_opposite = stop == main.shape[dim] if is_before else start == 0
    return "wrap" if is_opposite else None
