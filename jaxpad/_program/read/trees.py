"""Separates the arrays of a tree, which are traced, from its other leaves, which are not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_ARRAY = object()  # It stands for an array among the leaves.


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


@dataclass(frozen=True)
class Form:
    """A tree without its arrays. Other leaves, such as flags, are part of the program."""

    structure: Any
    leaves: tuple[Any, ...]

    def filled(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if leaf is _ARRAY else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def split(tree: Any) -> tuple[Form, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    form = Form(structure, tuple(_ARRAY if is_array(leaf) else leaf for leaf in leaves))
    return form, [leaf for leaf in leaves if is_array(leaf)]
