"""Gives neighbouring layers pieces of one shape, so that XLA compiles their loops once.

Each layer needs a little less than the one before. It computes as much all the same, as long as
little of that is wasted. What it computes in vain may be wrong, as nothing reads it.
"""

from __future__ import annotations

import math

import numpy as np

from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._program.rule import rule_of
from jaxpad._program.rules import convolutions, moves, pools, windows
from jaxpad.tiling._stages.cuts import Span
from jaxpad.tiling._stages.demands import Demands, Piece, Use

_MOST_WASTE = 1.15
_CAN_PAD = (
    convolutions.LaxConv | convolutions.Forward | pools.LaxPool | windows.LaxPad | windows.Crop
)


def widened(demands: Demands) -> Demands:
    if resuming_format_2.value:
        return demands
    shifts: dict[tuple[Piece, int], int] = {}  # By which pads have moved a piece's positions.
    for piece in demands.pieces:
        most = _MOST_WASTE ** (1 / max(len(piece.spans), 1))
        for axis, needed in piece.spans.items() if piece.operands and not piece.tables else ():
            uses = [use for use in piece.operands or () if axis in use.spans]
            held = [use.piece.spans[axis] for use in uses if not _is_uniform(use.piece, axis)]
            if not held or not all(_can_widen(piece, use, axis) for use in uses):
                continue
            link, shift = uses[0].windows.get(axis), shifts.get((uses[0].piece, axis), 0)
            tap = int(np.clip(shift, *link.reads(0, 0))) if link else 0
            shifts[piece, axis] = shift - tap
            starts = np.max([span.starts for span in held], 0)
            lengths = np.min([span.starts + span.length for span in held], 0) - starts
            read, wide = (Span(starts - less, int(lengths.min())) for less in (0, tap))
            if wide.hull(needed).length == lengths.max() == wide.length <= most * needed.length:
                piece.spans[axis] = wide
                for use in uses:
                    use.spans[axis], use.piece.spans[axis] = read, use.piece.spans[axis].hull(read)
    return demands


def as_held(output: Use) -> Use:
    """With its halo, if that is small. Whoever stores a tile leaves that out, with no copy."""
    held, used = (math.prod(s.length for s in own.spans.values()) for own in (output.piece, output))
    return output._replace(spans=output.piece.spans) if held <= _MOST_WASTE * used else output


def _is_uniform(piece: Piece, axis: int) -> bool:
    """Whether it is broadcast along the axis, and so can have any span."""
    is_a_broadcast = isinstance(rule_of(piece.node), moves.Broadcast)
    return is_a_broadcast and any(axis not in use.spans for use in piece.operands or ())


def _can_widen(piece: Piece, use: Use, axis: int) -> bool:
    if link := use.windows.get(axis):
        can_pad = isinstance(rule_of(piece.node), _CAN_PAD) and link.mode == "constant"
        return can_pad and link.ratio == 1 and getattr(link.window, "spacing", 1) == 1
    return use.piece.factors.length(axis) == piece.factors.length(axis)
