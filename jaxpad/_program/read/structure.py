"""Tells whether two programs compute the same, so that they can share what is made from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxpad._program.read import calls

# It takes a program, its constants, and then its arguments.
Evaluator = Callable[..., Sequence[jax.Array]]
_MOST_PROGRAMS = 256


class Contents:
    """What an array holds now. If that is changed in place, this equals nothing any more."""

    def __init__(self, array: object) -> None:
        self._array = array
        self._is_opaque = isinstance(array, jax.core.Tracer | jax.Ref)
        self._can_change = not (self._is_opaque or isinstance(array, jax.Array))
        self._snapshot = _bytes_of(array) if self._can_change else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Contents):
            return False
        if self._is_opaque or other._is_opaque:
            return self._array is other._array
        if self._array is other._array and not self._can_change:
            return True
        now = _bytes_of(self._array)
        snapshots = (each._snapshot for each in (self, other) if each._can_change)
        return now == _bytes_of(other._array) and all(now == then for then in snapshots)

    def __hash__(self) -> int:
        return hash(np.shape(self._array))  # type: ignore[arg-type]


def _bytes_of(array: object) -> tuple[tuple[int, ...], np.dtype, bytes]:
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with calls.eagerly():
            array = jax.random.key_data(array)
    values = np.asarray(array)
    return values.shape, values.dtype, values.tobytes()


@dataclass(frozen=True)
class Structure:
    """Two are equal if their programs give the same values. Custom derivatives may differ."""

    program: ClosedJaxpr = field(compare=False)
    equations: Hashable
    constants: tuple[Contents, ...]

    @classmethod
    def of(cls, program: ClosedJaxpr) -> Structure:
        return cls(program, _of_jaxpr(calls.jaxpr_of(program)), _constants_of(program))


def compiled(program: ClosedJaxpr, evaluate: Evaluator = jax.core.eval_jaxpr) -> Evaluator:
    """A function of the constants and then the arguments. It must not be differentiated."""
    # Without its constants, which the cache would otherwise keep alive.
    bare = ClosedJaxpr(calls.jaxpr_of(program), [None] * len(program.consts))
    return _jitted(Structure(bare, _of_jaxpr(calls.jaxpr_of(bare)), ()), evaluate)


def interned(program: ClosedJaxpr) -> ClosedJaxpr:
    """An earlier program with the same values, if there is one. JAX knows a program by identity."""
    return _first(Structure.of(program))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _jitted(structure: Structure, evaluate: Evaluator) -> Evaluator:
    jaxpr = calls.jaxpr_of(structure.program)
    return jax.jit(lambda constants, *arrays: evaluate(jaxpr, constants, *arrays))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _first(structure: Structure) -> ClosedJaxpr:
    return structure.program


def _constants_of(program: ClosedJaxpr) -> tuple[Contents, ...]:
    return tuple(map(Contents, getattr(program, "consts", ())))


def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Var, int] = {}

    def defined(variables: Sequence[Var]) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(calls.types_of(variables))

    def used(atoms: Sequence[Var | Literal]) -> Hashable:
        return tuple(
            (atom.aval, Contents(atom.val)) if isinstance(atom, Literal) else numbers[atom]
            for atom in atoms
        )

    arguments = defined(jaxpr.constvars), defined(jaxpr.invars)
    equations = tuple((_of_equation(e), used(e.invars), defined(e.outvars)) for e in jaxpr.eqns)
    return arguments, equations, used(jaxpr.outvars)


def _of_equation(equation: JaxprEqn) -> Hashable:
    params = equation.params
    if loop := calls.loop_of(equation):
        params = vars(loop)
    elif equation.primitive.name != "jit" and (body := calls.inner_program(equation)) is not None:
        params = {"body": body}
    elif any(True for _ in jaxprs_in_params(params)):
        # The function that a program was traced from is made anew each time, and adds nothing.
        params = {name: value for name, value in params.items() if not callable(value)}
    return equation.primitive, equation.ctx, _of_parameter(params)


def _of_parameter(value: object) -> Hashable:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        return _of_jaxpr(calls.jaxpr_of(value)), _constants_of(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return tuple((name, _of_parameter(entry)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_of_parameter, value))
    if isinstance(value, float | complex | np.inexact | np.ndarray | jax.Array):
        return Contents(value)
    return value if isinstance(value, Hashable) else object()  # A new object equals no other.
