"""Streams a whole linen model. Its layers keep their past frames in the collection "stream"."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.dtypes import Sizes, as_array
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.stream import COLLECTION, ChunkError, phase, streamed
from jaxpad.streaming._audit import audit, warn

_MOST_AUDITS = 256
_audits: dict[Hashable, tuple[str, ...]] = {}


def initial_state(module: Any, variables: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
    """The state before the first chunk. Only the shape and the dtype of `chunk` are used.

    Further arguments go to `module.apply`.
    """
    return start(lambda chunk: _run(module, variables, {}, chunk, args, kwargs)[0], chunk)


def apply(
    module: Any, variables: Any, state: Any, chunk: Any, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Runs `module` on the next chunk. Returns the new state, of the same type, and the output.

    >>> model = jaxpad.linen.MaxPool((2,), padding="CAUSAL")
    >>> state = jaxpad.streaming.initial_state(model, {}, jnp.zeros((2, 1)))
    >>> for chunk in jnp.array([[[-4.0], [-1.0]], [[-3.0], [-5.0]]]):
    ...     state, y = jaxpad.streaming.apply(model, {}, state, chunk)
    ...     print(y[:, 0])
    [-4. -1.]
    [-1. -3.]

    Args:
        module: A linen module in which every layer that looks across time is jaxpad's, and causal.
            Another library's gives a `StreamWarning`.
        variables: Those of `module.init`, or a checkpoint.
        state: From `initial_state`, or from the call for the chunk before.
        chunk: A whole number of the model's strides. Its length may change from call to call.
        args, kwargs: Further arguments of `module.apply`, such as `method`.
    """

    def fresh(chunk: Any) -> Any:
        return _run(module, variables, {}, chunk, args, kwargs)

    with streamed("running"), explain_chunks(fresh, chunk):
        result = _run(module, variables, state, chunk, args, kwargs)
    key = _signature(module, chunk, args, kwargs)
    if key is None or key not in _audits:
        if len(_audits) >= _MOST_AUDITS:
            _audits.clear()
        _audits[key] = audit(lambda chunk: fresh(chunk)[1], chunk)
    warn(_audits[key])
    return result


def _signature(module: Any, *arguments: Any) -> Hashable:
    """What a trace of the model depends on, or None if that cannot be hashed."""
    leaves, structure = jax.tree.flatten(arguments)
    key = module, structure, *((a.shape, a.dtype) if hasattr(a, "shape") else a for a in leaves)
    try:
        return hash(key), key
    except TypeError:
        return None


@named
def restart(state: Any, items: Sizes) -> Any:
    """Makes some items of the batch start again, while the others go on.

    Args:
        state: The state of a stream.
        items: Bools with the shape of the batch, True where an item restarts. They may be traced.
    """
    items = as_array("items", items)
    if items.dtype != jnp.bool_:
        raise ArgumentTypeError(
            f"items must be bool, got {items.dtype}; for item i, use jnp.arange(batch) == i"
        )

    def is_past(part: Any) -> bool:
        return isinstance(part, Mapping) and {"frames", "seen"} <= set(part) <= {
            "frames",
            "seen",
            "valid",
        }

    def forget(path: Any, past: Any) -> Any:
        if not is_past(past):
            raise ArgumentValueError(
                f"state{jax.tree_util.keystr(path)} is the model's own, and jaxpad does not know "
                "how it starts; take it out of the state for this call, and reset it yourself"
            )
        seen = past["seen"]
        # Layers under `nn.scan` put an axis of their own in front.
        if seen.shape[seen.ndim - items.ndim :] != items.shape:
            raise ArgumentValueError(
                f"items has shape {items.shape} but needs that of the batch, {seen.shape}"
            )
        return type(past)({**past, "seen": jnp.where(jnp.broadcast_to(items, seen.shape), 0, seen)})

    return jax.tree.map_with_path(forget, state, is_leaf=is_past)


def timeless() -> contextlib.AbstractContextManager[Any]:
    """Within this context, jaxpad's layers take it that their first spatial axis is not time."""
    return phase(None)


def start(state_after: Callable[[Any], Any], chunk: Any) -> Any:
    """A state of zeros has seen nothing."""
    with streamed("starting"), explain_chunks(state_after, chunk):
        types = jax.eval_shape(lambda chunk: state_after(chunk), chunk)
    return jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype, out_sharding=t.sharding), types)


@contextlib.contextmanager
def explain_chunks(fresh: Callable[[Any], Any], chunk: Any) -> Iterator[None]:
    """Adds the whole model's stride to a layer's complaint about its own."""
    try:
        yield
    except ChunkError as error:
        axes = sorted(range(-np.ndim(chunk), 0), key=lambda axis: axis != -2)
        multiples = (_least_length(fresh, chunk, axis) for axis in axes)
        if multiple := next(filter(None, multiples), None):
            error.advise(f"make the length of each chunk a multiple of {multiple}")
        raise


def _least_length(fresh: Callable[[Any], Any], chunk: Any, axis: int) -> int | None:
    """That of a chunk which every layer takes, if `axis` is time."""
    shape = list(np.shape(chunk))
    shape[axis] = 1
    for _ in range(24):
        try:
            with streamed("starting"):
                jax.eval_shape(lambda chunk: fresh(chunk), jax.ShapeDtypeStruct(shape, chunk.dtype))
            return shape[axis]
        except ChunkError as error:
            shape[axis] *= error.stride // math.gcd(error.frames or 1, error.stride)
        except Exception:  # The model may reject a change of another axis in any way.
            break
    return None


def _run(module: Any, variables: Any, state: Any, chunk: Any, args: Any, kwargs: Any) -> Any:
    if not (hasattr(module, "apply") and isinstance(variables, Mapping)):
        raise ArgumentTypeError(
            f"a stream needs a linen module and its variables, got {type(module).__name__} and "
            f"{type(variables).__name__}; for an NNX model use jaxpad.nnx.Stream"
        )
    y, changed = module.apply(
        {**variables, COLLECTION: state}, chunk, *args, mutable=[COLLECTION], **kwargs
    )
    return changed.get(COLLECTION, {}), y
