"""Streams an NNX model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from flax import nnx

from jaxpad._arrays.dtypes import Sizes
from jaxpad._flax.memory import Queue, shared_queue
from jaxpad._ops.stream import Past
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.stream import streamed
from jaxpad.streaming._audit import audit, warn
from jaxpad.streaming._model import explain_chunks, restart, start


class StreamState(nnx.Variable):
    """The past frames of a stream. Filter by this type, as by `nnx.Cache` for attention."""


class Stream(nnx.Module):
    """Runs `model` a chunk at a time. It shares the model's parameters, and holds the state.

    >>> from flax import nnx
    >>> model = jaxpad.nnx.ConvTranspose(3, 5, 4, 2, padding="CAUSAL", rngs=nnx.Rngs(0))
    >>> stream = jaxpad.nnx.Stream(model, jnp.zeros((1, 2, 3)))
    >>> stream(jnp.ones((1, 2, 3))).shape
    (1, 4, 5)

    Args:
        model: A model in which every layer that looks across time is jaxpad's, and causal.
        chunk: An example of a chunk. Only its shape and its dtype are used.
        args, kwargs: Further arguments of the model.
    """

    def __init__(self, model: Any, chunk: Any, *args: Any, **kwargs: Any) -> None:
        self.model = model
        self.state = StreamState(start(lambda chunk: self._fresh(chunk, args, kwargs), chunk))
        self._findings = audit(lambda c: _run(nnx.clone(model), (), c, args, kwargs)[1], chunk)

    def __call__(self, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        with streamed("running"), explain_chunks(lambda c: self._fresh(c, args, kwargs), chunk):
            state, y = _run(self.model, self.state.get_value(), chunk, args, kwargs)
        self.state.set_value(state)
        warn(self._findings)
        return y

    def restart(self, items: Sizes) -> None:
        """As `jaxpad.streaming.restart`, in place."""
        self.state.set_value(restart(self.state.get_value(), items))

    def _fresh(self, chunk: Any, args: Any, kwargs: Any) -> tuple[Past, ...]:
        return _run(nnx.clone(self.model), (), chunk, args, kwargs)[0]


def _run(model: Any, state: Iterable[Past], chunk: Any, args: Any, kwargs: Any) -> Any:
    queue = Queue(state)
    token = shared_queue.set(queue)
    try:
        y = model(chunk, *args, **kwargs)
    finally:
        shared_queue.reset(token)
    if queue.waiting:
        raise ArgumentValueError("the model left out layers that it called when the stream began")
    return tuple(queue.done), y
