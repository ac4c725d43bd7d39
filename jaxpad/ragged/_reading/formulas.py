"""JAX's symbolic lengths, evaluated for sizes that are known or traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpad._plan.lengths import is_symbolic, larger, smaller

_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": larger, "min": smaller}
_MOST_TRIALS = 2**18  # Sizes that a formula is tried on. Past that, those at both ends are.
_JAX, _JAXPAD = Path(jax.__file__).parent, Path(__file__).parents[2]
_comparing = threading.RLock()


def evaluate(length: Any, symbols: Mapping[str, Any]) -> Any:
    """`symbols` holds ints, or arrays of NumPy or of JAX."""
    if not is_symbolic(length):
        return length
    return eval(_code(str(length)), {"__builtins__": {}, **_FUNCTIONS}, symbols)


@functools.lru_cache(maxsize=4096)
def _code(formula: str) -> Any:
    """JAX prints a formula as it would parse it, which is Python but for the powers."""
    return compile(formula.replace("^", "**"), "<a length>", "eval")


def substituted(value: Any, change: Callable[[Any], Any]) -> Any:
    """An equation's parameters, or one of jaxpad's plans, with each symbolic length changed."""
    if is_symbolic(value):
        return change(value)
    if isinstance(value, dict):
        return {name: substituted(entry, change) for name, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)(substituted(entry, change) for entry in value)
    if type(value).__module__.startswith("jaxpad._plan") and dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**substituted(fields, change))  # type: ignore[call-overload]
    return value


def lengths_in(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(length: Any) -> Any:
        found.append(length)
        return length

    substituted(value, note)
    return found


class Assumption(NamedTuple):
    """Python compared two lengths, and was told that they differ."""

    difference: Any
    place: str


class Formulas:
    """`ranges` has the values that each symbol can take."""

    def __init__(self, ranges: Mapping[str, range]) -> None:
        self.ranges = ranges
        self.assumptions: list[Assumption] = []
        self._extremes: dict[str, tuple[int, int]] = {}

    def trials(self, *lengths: Any) -> dict[str, np.ndarray]:
        """Values for the symbols of those lengths, which broadcast to every combination."""
        names = [name for name in self.ranges if any(name in str(length) for length in lengths)]
        most, vectors = int(_MOST_TRIALS ** (1 / max(len(names), 1))) // 2, []
        for values in map(self.ranges.__getitem__, names):
            parts = [values] if len(values) <= 2 * most else [values[:most], values[-most:]]
            vectors.append(np.concatenate([np.arange(part.start, part.stop) for part in parts]))
        return dict(zip(names, np.ix_(*vectors)))

    def extremes(self, length: Any) -> tuple[int, int]:
        if not is_symbolic(length):
            return int(length), int(length)
        if (formula := str(length)) not in self._extremes:
            values = evaluate(length, self.trials(length))
            self._extremes[formula] = int(np.min(values)), int(np.max(values))
        return self._extremes[formula]

    def are_equal(self, a: Any, b: Any) -> bool:
        return self.extremes(a - b) == (0, 0)

    @contextlib.contextmanager
    def deciding_equality(self, symbol: Any) -> Iterator[None]:
        """JAX takes two formulas that are spelled differently to be unequal, which is unsound.

        Within this context, those that agree at every size are equal. Where the user's code is told
        that two differ, and they agree at some size, that is noted. JAX has no hook for either, so
        the comparisons of its class are wrapped, for the symbols of this trace alone.
        """
        kind = type(symbol)

        def equals(a: Any, b: Any) -> bool:
            if (answer := theirs(a, b)) or a.scope is not symbol.scope:
                return answer
            if not (isinstance(b, int | np.integer) or getattr(b, "scope", None) is a.scope):
                return answer
            caller = _caller(inspect.currentframe())
            if Path(caller.f_code.co_filename).name.startswith("shape_poly"):
                return answer
            least, most = self.extremes(a - b)
            if least <= 0 <= most and least < most and _is_users(caller):
                place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                self.assumptions.append(Assumption(a - b, place))
            return least == most == 0

        def is_true(a: Any) -> bool:
            return not equals(a, 0) if a.scope is symbol.scope else truth(a)

        with _comparing:
            theirs, truth = kind.__eq__, getattr(kind, "__bool__", lambda _: True)
            kind.__eq__, kind.__bool__ = equals, is_true
            try:
                yield
            finally:
                kind.__eq__, kind.__bool__ = theirs, truth


def _caller(frame: Any) -> FrameType:
    while frame.f_code.co_name in ("equals", "is_true", "__eq__", "__ne__"):
        frame = frame.f_back
    return frame


def _is_users(frame: FrameType) -> bool:
    """JAX and jaxpad's core compare lengths only to choose between ways that give one result."""
    file = Path(frame.f_code.co_filename)
    is_a_quirk = file.is_relative_to(_JAXPAD) and frame.f_code.co_name == "keeps_the_scale"
    return is_a_quirk or not (file.is_relative_to(_JAX) or file.is_relative_to(_JAXPAD))
