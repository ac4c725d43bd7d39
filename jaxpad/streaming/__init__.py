"""Runs a causal model, or one causal transposed convolution, a chunk at a time."""

from jaxpad.streaming._audit import StreamWarning
from jaxpad.streaming._carry import conv_transpose, initial_carry
from jaxpad.streaming._model import apply, initial_state, restart, timeless

__all__ = [
    "StreamWarning",
    "apply",
    "conv_transpose",
    "initial_carry",
    "initial_state",
    "restart",
    "timeless",
]
