"""JAX's symbolic lengths, evaluated for sizes that are known or traced."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._plan.lengths import is_symbolic, larger, smaller
from jaxpad._program.graph import Fault

_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": larger, "min": smaller}
_MOST_TRIALS = 2**18  # Sizes that a formula is tried on. Past that, those at both ends are.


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
        kind: Any = type(value)
        return kind(**substituted(fields, change))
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
        self._extremes: dict[Hashable, tuple[int, int]] = {}
        self._table = functools.cache(self._table_if_needed)

    def trials(self, *lengths: Any) -> dict[str, np.ndarray]:
        """Values for the symbols of those lengths, which broadcast to every combination."""
        names = [name for name in self.ranges if any(name in str(length) for length in lengths)]
        most, vectors = int(_MOST_TRIALS ** (1 / max(len(names), 1))) // 2, []
        for values in map(self.ranges.__getitem__, names):
            parts = [values] if len(values) <= 2 * most else [values[:most], values[-most:]]
            vectors.append(np.concatenate([np.arange(part.start, part.stop) for part in parts]))
        return dict(zip(names, np.ix_(*vectors)))

    def at(self, length: Any, symbols: Mapping[str, Any]) -> Any:
        """Traced sizes are int32. If a part of the formula would overflow, it is looked up."""
        is_traced = any(isinstance(value, jax.Array) for value in symbols.values())
        table = self._table(length) if is_traced and is_symbolic(length) else None
        if table is None:
            return evaluate(length, symbols)
        places = (symbols[name] - self.ranges[name].start for name in self.trials(length))
        return jnp.asarray(table)[tuple(places)]

    def _table_if_needed(self, length: Any) -> np.ndarray | None:
        if not self._overflows(length):
            return None
        names = list(self.trials(length))
        every = np.ix_(*(np.array(self.ranges[name]) for name in names))
        table = evaluate(length, dict(zip(names, every)))
        if abs(table).max() > np.iinfo(np.int32).max:
            raise Fault(f"f computes {length}, which is too large for int32", way_out="use floats")
        return table.astype(np.int32)

    def _overflows(self, length: Any) -> bool:
        trials = self.trials(length)
        narrow = {name: values.astype(np.int32) for name, values in trials.items()}
        try:
            return not np.array_equal(evaluate(length, narrow), evaluate(length, trials))
        except OverflowError:  # One of its constants is too large.
            return True

    def extremes(self, length: Any) -> tuple[int, int]:
        if not is_symbolic(length):
            return int(length), int(length)
        if length not in self._extremes:
            values = evaluate(length, self.trials(length))
            self._extremes[length] = int(np.min(values)), int(np.max(values))
        return self._extremes[length]

    def are_equal(self, a: Any, b: Any) -> bool:
        return self.extremes(a - b) == (0, 0)
