"""Turns the ordinary spellings of static arguments into ints and tuples."""

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex, TypeAlias

import jax
import numpy as np

from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.limits import MAX_LENGTH
from jaxpad._plan.types import PaddingName

Shape: TypeAlias = Sequence[SupportsIndex] | np.ndarray
Ints: TypeAlias = SupportsIndex | Shape
Amounts: TypeAlias = Sequence[Ints] | np.ndarray
Padding: TypeAlias = (
    PaddingName | str | SupportsIndex | Sequence[PaddingName | str | Ints] | np.ndarray
)

PAIRS_ADVICE = ", each an int or a (before, after) pair"


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def on_host(value: Any) -> Any:
    """Inside `jit`, indexing even a concrete JAX array would give tracers."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value) if is_concrete else value


def _static(name: str, value: Any) -> Any:
    """Unwraps a concrete 0-d array."""
    if isinstance(value, jax.core.Tracer):
        raise ArgumentTypeError(
            f"{arg(name)} is traced ({value}) but must be known when compiling; pass Python "
            "values, or list the argument in jit's static_argnums or static_argnames"
        )
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(name: str, value: Any, minimum: int = -MAX_LENGTH) -> int:
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{arg(name)} takes whole numbers of type int, got {value!r}")
    number = operator.index(value)
    if abs(number) > MAX_LENGTH:
        raise ArgumentValueError(f"{arg(name)} {number} is past the limit of {MAX_LENGTH} per axis")
    if number < minimum:
        raise ArgumentValueError(f"{arg(name)} must be at least {minimum}, got {number}")
    return number


def real(name: str, value: Any) -> float:
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{arg(name)} must be a real number, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    value = _static(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ArgumentTypeError(f"{arg(name)} must be True or False, got {value!r}")
    return bool(value)


def switch(name: str, value: Any) -> bool:
    """A flag that other libraries only test for truth, so that None turns it off."""
    return value is not None and flag(name, value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """The option that `value` spells, in either letter case."""
    for option in options:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    error = ArgumentValueError if isinstance(value, str) else ArgumentTypeError
    raise error(f"{arg(name)} must be one of {', '.join(options)}; got {value!r}")


def rank_of(name: str, value: Any) -> int:
    """The number of spatial axes, from an argument with one entry for each."""
    if not is_sequence(value):
        value = _static(name, value)
        example = value if isinstance(value, int) else 2
        raise ArgumentTypeError(
            f"{arg(name)} {value!r} does not say how many spatial axes there are; give one entry "
            f"per axis, as in ({example},) for 1-D or ({example}, {example}) for 2-D"
        )
    if len(value) == 0:
        raise ArgumentValueError(f"{arg(name)} {value!r} is empty; give one entry per spatial axis")
    return len(value)


def per_axis(name: str, value: Any, rank: int, advice: str = "") -> tuple[Any, ...]:
    """One entry per spatial axis; a single value stands for all of them."""
    if not is_sequence(value):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentValueError(
            f"{arg(name)} {value!r} has length {len(value)} but the operation is {rank}-D; "
            f"give one entry per spatial axis{advice}"
        )
    return tuple(on_host(value))


def integers(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, minimum) for entry in per_axis(name, value, rank))


def steps(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """Strides or dilations. None means 1, as in Flax."""
    return integers(name, 1 if value is None else value, rank)


def lengths(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Like `integers`, but an entry may be a symbolic size."""
    entries = per_axis(name, value, rank)
    return tuple(n if is_symbolic(n) else integer(name, n, minimum) for n in entries)


def pair(name: str, entry: Any, whole: Any, minimum: int) -> tuple[int, int]:
    sides = tuple(on_host(entry)) if is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise ArgumentValueError(
            f"{arg(name)} {whole!r} holds {entry!r}; each entry is an int or a (before, after) pair"
        )
    return integer(name, sides[0], minimum), integer(name, sides[1], minimum)


def pairs(name: str, value: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """A (before, after) pair per spatial axis."""
    entries = per_axis(name, value, rank, PAIRS_ADVICE)
    return tuple(pair(name, entry, value, -MAX_LENGTH) for entry in entries)


def flat_pairs(name: str, value: Any) -> tuple[tuple[int, int], ...]:
    """The pairs in a flat (before, after, before, after, ...) list, in the list's order."""
    if not is_sequence(value):
        raise ArgumentTypeError(
            f"{arg(name)} must be a flat list such as (left, right), got {_static(name, value)!r}"
        )
    amounts = [integer(name, entry) for entry in on_host(value)]
    if len(amounts) % 2:
        raise ArgumentValueError(
            f"{arg(name)} {value!r} has an odd length; give two entries per axis"
        )
    return tuple(zip(amounts[::2], amounts[1::2]))


def one_of(**options: Any) -> tuple[str, Any]:
    """The name and the value of the one option that is not None."""
    given = [(name, value) for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise ArgumentValueError(
            f"give exactly one of {' and '.join(map(arg, options))}; "
            f"got {' and '.join(map(repr, options.values()))}"
        )
    return given[0]
