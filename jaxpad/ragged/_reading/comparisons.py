"""Has JAX compare an item's symbolic lengths by their values, and not by their spelling.

JAX takes two formulas that are spelled differently to be unequal, which is unsound. It bounds a
formula by elimination, which takes hours for a stack of seven strided layers. It has no hook for
either, so its own functions are wrapped while a trace is read, and for that trace's symbols alone.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxpad.ragged._reading.formulas import Assumption, Formulas

_JAX, _JAXPAD = Path(jax.__file__).parent, Path(__file__).parents[2]
_lock = threading.RLock()


@contextlib.contextmanager
def compared_by_value(formulas: Formulas, symbol: Any) -> Iterator[None]:
    """Where the user's code is told that two lengths differ, and they may not, that is noted."""
    kind: Any = type(symbol)
    module: Any = inspect.getmodule(kind)

    def is_ours(length: Any) -> bool:
        return getattr(length, "scope", None) is symbol.scope

    def equals(a: Any, b: Any) -> bool:
        b = int(b) if is_ours(a) and isinstance(b, float) and b.is_integer() else b
        answer = their_equals(a, b)
        if answer or not is_ours(a) or not (is_ours(b) or isinstance(b, int | np.integer)):
            return answer
        caller = _caller(inspect.currentframe())
        if Path(caller.f_code.co_filename).name.startswith("shape_poly"):
            return answer
        least, most = formulas.extremes(a - b)
        if least <= 0 <= most and least < most and _is_users(caller):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            formulas.assumptions.append(Assumption(a - b, place))
        return least == most == 0

    def is_true(length: Any) -> bool:
        return not equals(length, 0) if is_ours(length) else their_truth(length)

    def bounds(length: Any, *options: Any) -> Any:
        return formulas.extremes(length) if is_ours(length) else their_bounds(length, *options)

    def divide_into(length: Any, number: Any) -> Any:
        """`jnp.pad` counts its wraps so, and needs ints if every size gives the same."""
        parts = their_division(length, number)
        if not is_ours(length) or not isinstance(number, int | np.integer):
            return parts
        each = zip(parts, map(formulas.extremes, parts))
        return tuple(least if least == most else part for part, (least, most) in each)

    with _lock:
        their_equals, their_truth = kind.__eq__, getattr(kind, "__bool__", lambda _: True)
        their_division = kind.__rdivmod__
        their_bounds: Any = getattr(module, "_bounds_decision", None)
        kind.__eq__, kind.__bool__ = equals, is_true
        kind.__rdivmod__, module._bounds_decision = divide_into, bounds
        try:
            yield
        finally:
            kind.__eq__, kind.__bool__ = their_equals, their_truth
            kind.__rdivmod__, module._bounds_decision = their_division, their_bounds


def _caller(frame: Any) -> FrameType:
    while frame.f_code.co_name in ("equals", "is_true", "__eq__", "__ne__"):
        frame = frame.f_back
    return frame


def _is_users(frame: FrameType) -> bool:
    """JAX and jaxpad's core compare lengths only to choose between ways that give one result."""
    file = Path(frame.f_code.co_filename)
    is_a_quirk = file.is_relative_to(_JAXPAD) and frame.f_code.co_name == "keeps_the_scale"
    return is_a_quirk or not (file.is_relative_to(_JAX) or file.is_relative_to(_JAXPAD))
