"""Where a layer keeps its past frames while a model is streamed."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
from jax.extend.core import get_opaque_trace_state

from jaxpad._ops.stream import Memory, Past
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.stream import COLLECTION, phase

_MISMATCH = "the state has nothing for this layer; start the stream with this model and method"


class Queue:
    """One memory for all the layers of a model, in the order of their calls."""

    def __init__(self, entries: Iterable[Past]) -> None:
        self.waiting = list(entries)
        self.done: list[Past] = []
        self._trace = get_opaque_trace_state()

    def take(self) -> Past | None:
        if get_opaque_trace_state() != self._trace:
            raise ArgumentValueError(
                "a streamed NNX model cannot call this layer inside a transform of its own; "
                "apply nnx.jit or nnx.remat to the Stream instead"
            )
        if phase.value == "running" and not self.waiting:
            raise ArgumentValueError(_MISMATCH)
        return self.waiting.pop(0) if self.waiting else None

    def put(self, past: Past) -> None:
        self.done.append(past)


shared_queue: ContextVar[Queue | None] = ContextVar("shared_queue", default=None)


class _InCollection:
    """A linen module's own memory. It turns once round as the module is called in a chunk."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.entries: list[Past] = list(module.get_variable(COLLECTION, "past", ()))

    def take(self) -> Past | None:
        if phase.value == "starting":
            return None
        if not self.entries:
            raise ArgumentValueError(_MISMATCH)
        return dict(self.entries.pop(0))

    def put(self, past: Past) -> None:
        if not self.module.is_mutable_collection(COLLECTION):
            raise ArgumentValueError(
                f"the collection {COLLECTION!r} cannot be changed here; list it in `mutable`, and "
                "in the `variable_axes` of nn.scan or nn.vmap"
            )
        self.module.put_variable(COLLECTION, "past", (*self.entries, past))


def memory_of(layer: Any) -> Memory | None:
    """None outside a stream."""
    is_bound = isinstance(layer, nn.Module) and layer.scope is not None
    if phase.value and (queue := shared_queue.get()):
        return queue
    if is_bound and (phase.value or layer.has_variable(COLLECTION, "past")):
        return _InCollection(layer)
    return None
