"""Finds the layers of other libraries that look across time, and so start afresh in each chunk."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.stream import PAST_SCOPE, streamed
from jaxpad._program.follow import Follower
from jaxpad._program.graph import Node, Track
from jaxpad._program.walk import argument
from jaxpad.tiling._reach import scale_of

_STRETCH = 11  # A longer chunk has no length of 1, which would hide time. No stride divides this.
_FIX = (
    "Unless the model keeps that context itself, the stream differs from one shot. "
    "jaxpad.tiling.stream runs the model unchanged; a causal convolution streams as jaxpad's Conv"
)


class StreamWarning(UserWarning):
    """A streamed model has a layer that looks across time, and that jaxpad keeps no state for."""


def warn(findings: tuple[str, ...]) -> None:
    for finding in findings:
        warnings.warn(f"In a stream, {finding}. {_FIX}.", StreamWarning, stacklevel=3)


def audit(first_output: Callable[[Any], Any], chunk: Any) -> tuple[str, ...]:
    """`first_output` runs the model on the first chunk of a stream."""
    if not hasattr(chunk, "shape") or np.ndim(chunk) < 2:
        return ()
    try:
        return _audit(first_output, chunk)
    except Exception:  # A model that cannot be looked into must stream all the same.
        return ()


def _audit(first_output: Callable[[Any], Any], chunk: Any) -> tuple[str, ...]:
    def trace(shape: tuple[int, ...]) -> Any:
        with streamed("starting"):
            return jax.make_jaxpr(lambda x: first_output(x))(
                jax.ShapeDtypeStruct(shape, chunk.dtype)
            )

    program, dims = trace(chunk.shape), range(chunk.ndim)
    usual = min(1, chunk.ndim - 2)
    time = next(
        (d for d in sorted(dims, key=lambda d: d != usual) if _has_a_past(program, d)), usual
    )
    try:
        program = trace(with_lengths(chunk.shape, [(time, _STRETCH * chunk.shape[time])]))
    except Exception:  # The model may take only one length, and refuse others in any way.
        if chunk.shape[time] == 1:
            return ()
    findings = dict(reversed(list(_findings(program, time))))  # The first for each layer.
    return tuple(reversed(findings.values()))


def _nodes(program: Any, dim: int) -> tuple[Node, list[Node], list[Node]]:
    source = argument(program.in_avals[0])
    source.track = Track(dim)
    results = Follower(checks_constants=False).call(program, [source], ())
    seen, waiting = set(results), list(results)
    while waiting:
        node = waiting.pop()
        inputs = set(node.inputs) - seen - {border for _, border in node.borders}
        seen |= inputs
        waiting += inputs
    return source, sorted(seen, key=lambda node: node.order), results


def _has_a_past(program: Any, dim: int) -> bool:
    return any(node.borders and PAST_SCOPE in node.scope for node in _nodes(program, dim)[1])


def _findings(program: Any, time: int) -> Iterator[tuple[str, str]]:
    """The scope of each layer, and what it does."""
    source, nodes, results = _nodes(program, time)

    def spare(node: Node) -> Any:
        """The past frames that a value still has."""
        return node.length - source.length * scale_of(node)

    def window_of(node: Node) -> Node:
        """The latest layer before `node` that changed their number."""
        while node.links and spare(node.links[0][0]) == spare(node):
            node = node.links[0][0]
        return node

    misfits = [window_of(result) for result in results if result.track and spare(result)]
    for node in nodes:
        if node.fault and node.fault.node and not _is_ours(node.fault.node):
            yield node.fault.node.scope, f"{node.fault.node.place} {node.fault.reason}"
        for operand, link in node.links if node.track else ():
            first, last = link.reads(0, node.length - 1)
            if _is_ours(node):
                misfits += [window_of(operand)] if node.borders and spare(operand) else []
            elif first < 0 or last >= operand.length:
                # What is joined on may be a context that the model keeps itself.
                if not node.borders or any(b.track or b.fault for _, b in node.borders):
                    yield node.scope, f"{node.place} pads each chunk, where it needs its neighbours"
            elif spare(node) < 0 <= spare(operand) and node.name not in ("slice", "split"):
                misfits.append(node)
    if misfit := min(misfits, key=lambda node: node.order, default=None):  # The others follow.
        yield misfit.scope, f"{misfit.place} lacks a CausalPad that fits its window and its stride"


def _is_ours(node: Node) -> bool:
    return node.name.startswith("jaxpad_") or PAST_SCOPE in node.scope
