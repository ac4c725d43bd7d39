"""Traces a function of signals at any length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh

from jaxpad._plan.layout import with_lengths


@dataclass
class Probes:
    """`f` takes the leaves of the signals, and then arrays that do not vary in time.

    Lengths count in frames of the fastest signal.
    """

    f: Callable[..., Any]
    signals: Sequence[jax.ShapeDtypeStruct]
    dims: Sequence[int]  # Where each signal has time.
    others: Sequence[jax.ShapeDtypeStruct]
    traces: dict[int, tuple[ClosedJaxpr, Any]] = field(default_factory=dict)

    @property
    def frames(self) -> int:
        return max(signal.shape[dim] for signal, dim in zip(self.signals, self.dims))

    @property
    def rates(self) -> list[Fraction]:
        return [Fraction(s.shape[dim], self.frames) for s, dim in zip(self.signals, self.dims)]

    def trace(self, length: int) -> tuple[ClosedJaxpr, Any]:
        """The program, and the structure of its results. It raises whatever `f` raises."""
        if length not in self.traces:
            signals = [
                jax.ShapeDtypeStruct(with_lengths(s.shape, [(dim, ceil(rate * length))]), s.dtype)
                for s, dim, rate in zip(self.signals, self.dims, self.rates)
            ]
            # The program is read as one device would run it.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                trace = jax.make_jaxpr(lambda *arrays: self.f(*arrays), return_shape=True)
                program, types = trace(*signals, *self.others)
            self.traces[length] = program, jax.tree.structure(types)
        return self.traces[length]

    def forget(self, length: int) -> None:
        self.traces.pop(length, None)
