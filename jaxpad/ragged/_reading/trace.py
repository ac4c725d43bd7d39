"""Traces a function for as many sizes at once as it accepts.

A U-Net takes only multiples of some number, and a reflected border needs a few positions to copy.
Such conditions show only as an error while tracing, so they are found by trial.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ITEM, ceil_div
from jaxpad._program.graph import is_a_users_file
from jaxpad.ragged._reading.comparisons import compared_by_value
from jaxpad.ragged._reading.formulas import Formulas

_USUAL_MULTIPLES, _LARGEST_MULTIPLE = (1, 2, 4, 8, 16, 32, 64), 1024


@dataclass
class Trace:
    """On each axis, an item's size is a multiple times a symbol."""

    program: ClosedJaxpr
    structure: Any  # Of the results.
    formulas: Formulas
    symbols: tuple[Any, ...]
    multiples: tuple[int, ...]
    limit: str = ""  # Why it does not hold for every size.


class _Tracer:
    def __init__(self, f: Callable[[Any], Any], item: Any, dims: Sequence[int]) -> None:
        self.f, self.item, self.dims = f, item, dims
        self.storage = [item.shape[dim] for dim in dims]
        self.first_error: Exception | None = None
        self.attempt = functools.cache(self._attempt)

    def _attempt(self, multiples: tuple[int, ...], least: int) -> Trace | None:
        """For sizes from `least` on. At least the two largest are always among them."""
        tops = [length // multiple for length, multiple in zip(self.storage, multiples)]
        ranges = {
            f"{ITEM}{axis}_": range(max(min(ceil_div(least, multiple), top - 1), 1), top + 1)
            for axis, (multiple, top) in enumerate(zip(multiples, tops))
        }
        bounds = [f"{name} >= {own[0]}" for name, own in ranges.items()]
        bounds += [f"{name} <= {own[-1]}" for name, own in ranges.items()]
        symbols = jax.export.symbolic_shape(", ".join(ranges), constraints=bounds)
        lengths = (multiple * symbol for multiple, symbol in zip(multiples, symbols))
        shape, formulas = with_lengths(self.item.shape, zip(self.dims, lengths)), Formulas(ranges)
        try:
            with compared_by_value(formulas, symbols[0]):
                trace = jax.make_jaxpr(lambda x: self.f(x), return_shape=True)
                program, types = trace(jax.ShapeDtypeStruct(shape, self.item.dtype))
        except Exception as error:  # A function may refuse a size in any way.
            self.first_error = self.first_error or error
            return None
        return Trace(program, jax.tree.structure(types), formulas, tuple(symbols), multiples)

    def find_multiples(self) -> tuple[int, ...] | None:
        longest = max(self.storage)
        divisors = (n for n in range(1, _LARGEST_MULTIPLE) if any(s % n == 0 for s in self.storage))
        candidates = sorted({*_USUAL_MULTIPLES, *divisors, *self.storage})
        for multiple in candidates:
            multiples = tuple(min(multiple, length) for length in self.storage)
            if self.attempt(multiples, longest):
                break
        else:
            return None
        for axis in range(len(multiples)) if len(multiples) > 1 else ():
            for smaller in reversed(candidates):
                if smaller < multiples[axis] and multiples[axis] % smaller == 0:
                    fewer = with_lengths(multiples, [(axis, smaller)])
                    if not self.attempt(fewer, longest):
                        break
                    multiples = fewer
        return multiples


def trace_item(f: Callable[[Any], Any], item: Any, dims: Sequence[int]) -> Trace:
    """`item` has the type of the largest one, and `dims` its spatial dimensions."""
    tracer = _Tracer(f, item, dims)
    if trace := tracer.attempt((1,) * len(dims), 1):
        return trace
    assert tracer.first_error
    cause = _described(tracer.first_error)
    if (multiples := tracer.find_multiples()) is None:
        raise ArgumentValueError(
            f"f cannot be traced for items of any size, as {cause}. A size is a symbol there, so "
            "compute with it as with an int, or with jnp and not with NumPy or floats"
        ) from tracer.first_error

    def holds_from(least: int) -> bool:
        return tracer.attempt(multiples, least) is not None

    # Most functions need only a few positions, so the search starts there.
    longest = max(tracer.storage)
    bounds = [2**power for power in range(math.ceil(math.log2(longest)))]
    enough = next(filter(holds_from, bounds), longest)
    sizes = range(enough // 2 + 1, enough + 1)
    trace = tracer.attempt(multiples, sizes[bisect.bisect(sizes, False, key=holds_from)])
    assert trace
    trace.limit = cause
    return trace


def _described(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_a_users_file(f.filename)]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "it"
    message = ""
    with contextlib.suppress(IndexError):
        message = str(error).strip().splitlines()[0].rstrip(".")
    return f"{place} raised {type(error).__name__}: {message}"
