"""Runs a function that is written for whole signals a chunk at a time, with no work done twice."""

from jaxpad.streaming._carry import conv_transpose, initial_carry
from jaxpad.streaming._model import apply, initial_state
from jaxpad.streaming._stream import Stream, restart

__all__ = ["Stream", "apply", "conv_transpose", "initial_carry", "initial_state", "restart"]
