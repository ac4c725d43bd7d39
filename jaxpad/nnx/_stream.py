"""Streams an NNX model."""

from __future__ import annotations

from typing import Any

from flax import nnx

from jaxpad._arrays.arguments import Sizes
from jaxpad._plan.errors import named
from jaxpad.streaming import restart
from jaxpad.streaming._model import stream_of


class StreamState(nnx.Variable):
    """The past frames of a stream. Filter by this type, as by `nnx.Cache` for attention."""


class Stream(nnx.Module):
    """Runs a causal `model` a chunk at a time. It shares the parameters, and holds the state.

    >>> from flax import nnx
    >>> model = nnx.Conv(3, 5, 4, 2, padding="CAUSAL", rngs=nnx.Rngs(0))
    >>> stream = jaxpad.nnx.Stream(model, jnp.zeros((1, 4, 3)))
    >>> stream(jnp.ones((1, 4, 3))).shape
    (1, 2, 5)

    Args:
        model: A model that never looks ahead. For any other, use `jaxpad.streaming.Stream`.
        chunk: An example of a chunk. Only its shape and its dtype are used.
        args, kwargs: Further arguments of the model.
    """

    @named
    def __init__(self, model: Any, chunk: Any, *args: Any, **kwargs: Any) -> None:
        self.model = model
        stream = stream_of(_run, *_split(model), chunk, args, kwargs)
        self.state = StreamState(stream.state_for(chunk))

    @named
    def __call__(self, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        graph, weights = _split(self.model)
        stream = stream_of(_run, graph, weights, chunk, args, kwargs)
        state, y = stream.advance(self.state.get_value(), weights, chunk, args, kwargs)
        self.state.set_value(state)
        return y

    def restart(self, items: Sizes) -> None:
        """As `jaxpad.streaming.restart`, in place."""
        self.state.set_value(restart(self.state.get_value(), items))


def _split(model: Any) -> tuple[Any, Any]:
    """A plain function has no weights."""
    return nnx.split(model) if isinstance(model, nnx.Module) else (model, None)


def _run(graph: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    model = graph if weights is None else nnx.merge(graph, weights, copy=True)
    return model(*args, **kwargs)
