"""The base of every linen module here."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxpad._plan.errors import ArgumentValueError

_ARRAY_FIELDS = ("mask", "_random_samples")


class Module(nn.Module):
    """Stores lists and NumPy values as tuples and numbers, so that a layer can be hashed."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.name not in _ARRAY_FIELDS:
                object.__setattr__(self, field.name, hashable(getattr(self, field.name)))
        super().__post_init__()

    @nn.nowrap
    def _arguments(self, *but: str) -> dict[str, Any]:
        """The fields by name, to pass to a function that names its arguments alike."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name not in ("parent", "name", *but)}


def hashable(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    return tuple(map(hashable, value)) if type(value) in (list, tuple) else value


def next_key(module: nn.Module, stream: str, key: jax.Array | None, rngs: Any) -> jax.Array:
    """The caller's `key`, or else one from NNX's `rngs`, or else from linen's `apply`."""
    if key is not None:
        return key
    if rngs is not None:
        return rngs[stream]()
    if module.scope is None or not (module.has_rng(stream) or module.has_rng("params")):
        raise ArgumentValueError(
            f"there is no random key; call the layer with key=... or NNX's rngs=..., or give "
            f"apply rngs={{{stream!r}: key}}"
        )
    return module.make_rng(stream)
