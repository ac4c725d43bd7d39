"""What the zoo's tests need to know of a model."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

os.environ["KERAS_BACKEND"] = "jax"


class Model(NamedTuple):
    """`f` is a JAX function of `x`, which is a batch of one item.

    Attributes:
        smaller: The spatial sizes of a second item.
        piece: The length of a tile on each axis, or of a chunk.
        reference: The result in the model's own library, if that is not JAX.
        max_length: For a stream whose attention looks back to the start.
    """

    f: Callable
    x: np.ndarray
    smaller: tuple[int, ...]
    piece: int
    channels_first: bool = False
    reference: np.ndarray | None = None
    max_length: int | None = None


def load(name):
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip(name.split(".")[0], reason="needs the zoo's environment; see .ci/zoo")
        return importlib.import_module(name)


def shaken(name, values, rng):
    """Statistics and scales start out as zeros and ones, which would hide errors."""
    if values.dtype.kind != "f" or values.size < 2 or np.ptp(values) > 0:
        return values
    noise = rng.uniform(-0.2, 0.2, values.shape)
    is_a_scale = values.flat[0] == 0 and "bias" not in name and "mean" not in name
    return (values + noise + 0.5 * is_a_scale).astype(values.dtype)
