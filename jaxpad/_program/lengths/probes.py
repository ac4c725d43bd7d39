"""Traces a function of signals at any length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import inf
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import ceil_div
from jaxpad._program.lengths.length import Size
from jaxpad._program.lengths.symbols import Symbolic, with_symbols
from jaxpad._program.read import calls

Traced = tuple[ClosedJaxpr, Any]  # A program, and the structure of its results.
MOST_FRAMES = 2**29  # Of any value in a trace.
_MOST_EQUATIONS, _MOST_ELEMENTS = 2**12, 2**24  # That a trace may gain by its length.


def _of_one_device() -> AbstractMesh:
    """A program is read as one device would run it. Inside `shard_map`, one does."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.are_all_axes_manual else AbstractMesh((), ())


@dataclass
class Probes:
    """`f` takes the leaves of the signals, and then arrays that do not vary in time.

    Lengths count in frames of the fastest signal.

    Attributes:
        max_length: No trace is longer.
        aligns_blocks: Whether all chunks will hold whole blocks of attention, if the signals do.
    """

    f: Callable[..., Any]
    signals: Sequence[jax.ShapeDtypeStruct]
    dims: Sequence[int]  # Where each signal has time.
    others: Sequence[jax.ShapeDtypeStruct]
    max_length: int | None = None
    aligns_blocks: bool = True
    mesh: AbstractMesh = field(default_factory=_of_one_device)
    _traces: dict[int, Traced] = field(default_factory=dict, init=False)
    _symbolic: dict[int, Symbolic[Traced]] = field(default_factory=dict, init=False)

    @property
    def frames(self) -> int:
        return max(signal.shape[dim] for signal, dim in zip(self.signals, self.dims))

    @property
    def rates(self) -> list[Fraction]:
        return [Fraction(s.shape[dim], self.frames) for s, dim in zip(self.signals, self.dims)]

    def trace(self, length: int) -> Traced:
        """It raises whatever `f` raises."""
        if self.max_length and length > self.max_length:
            raise ValueError(f"max_length is {self.max_length}")
        if length not in self._traces:
            self._traces[length] = self._traced(length)
        return self._traces[length]

    def symbolic(self, witness: int) -> Symbolic[Traced]:
        witness = min(witness, self.max_length or witness)
        if witness not in self._symbolic:
            lengths = [range(1, (self.max_length or max(MOST_FRAMES, 2 * witness)) + 1)]
            self._symbolic[witness] = with_symbols(lambda n: self._traced(*n), lengths, (witness,))
        return self._symbolic[witness]

    def _traced(self, length: Size) -> Traced:
        lengths = (ceil_div(length * rate.numerator, rate.denominator) for rate in self.rates)
        signals = [
            jax.ShapeDtypeStruct(with_lengths(signal.shape, [(dim, n)]), signal.dtype)
            for signal, dim, n in zip(self.signals, self.dims, lengths)
        ]
        with jax.sharding.use_abstract_mesh(self.mesh):
            trace = jax.make_jaxpr(lambda *arrays: self.f(*arrays), return_shape=True)
            program, types = trace(*signals, *self.others)
        return program, jax.tree.structure(types)

    def forget(self, length: int) -> None:
        self._traces.pop(length, None)

    def affordable(self, shorter: int, longer: int) -> int:
        """The longest length that is cheap to trace, to judge by two others.

        A loop in Python grows with the length, and a mask from NumPy with its square.
        """
        gains = bulk_of(self.trace(longer)[0]) - bulk_of(self.trace(shorter)[0])
        equations, elements = abs(gains)  # A cache of f's may make the later trace the larger.
        by_equations = _MOST_EQUATIONS * (longer - shorter) / equations if equations > 8 else inf
        by_elements = _MOST_ELEMENTS * (longer**2 - shorter**2) / elements if elements > 0 else inf
        return int(min(by_equations, by_elements**0.5, 2**62))


def spare_traces(nodes: int) -> int:
    """How many lengths to try where no symbol has shown which matter. Small programs get more."""
    return int(np.clip(2**11 // nodes, 3, 48))


def ladder(least: int, most: int, count: int) -> list[int]:
    """Lengths that have equal ratios."""
    return np.unique(np.geomspace(least, max(least, most), count).round().astype(int)).tolist()


def bulk_of(program: ClosedJaxpr) -> np.ndarray:
    """Its equations, and the elements of its constants."""
    return np.array([_equations_in(program), sum(map(np.size, calls.constants_in(program)))])


def _equations_in(program: ClosedJaxpr) -> int:
    bodies = map(calls.body_of, calls.jaxpr_of(program).eqns)
    return sum(_equations_in(body) if body else 1 for body in bodies)
