"""Programs, with their weights, as bytes that Dask sends to each worker once.

They travel as their equations. So a worker needs neither `f` nor the library that it came from, and
compiles for its own processor. An export would have lost the kernels.
"""

from __future__ import annotations

import functools
import io
import pickle
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var

from jaxpad._plan.errors import ArgumentValueError
from jaxpad._program.read import calls
from jaxpad.tiling._boxes import Indices, aligned
from jaxpad.tiling._devices import Program

_first_calls = threading.Lock()


class Parcel:
    """It is opened by the first task that needs it, and so never by the scheduler."""

    def __init__(self, contents: bytes, has_x64: bool) -> None:
        self._contents, self._has_x64 = contents, has_x64
        self._ready: dict[int, Callable[..., Sequence[jax.Array]]] = {}
        self._of_this_thread = threading.local()

    @classmethod
    def of(cls, programs: Sequence[Program]) -> Parcel:
        file = io.BytesIO()
        try:
            _Pickler(file).dump(list(programs))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ArgumentValueError(
                f"f cannot be sent to Dask's workers ({error}); take the callback or the device "
                "that holds this out of f, or pass out to run the tiles in this process"
            ) from error
        return cls(file.getvalue(), jax.enable_x64.value)

    def __reduce__(self) -> tuple[type[Parcel], tuple[bytes, bool]]:
        return Parcel, (self._contents, self._has_x64)

    def __sizeof__(self) -> int:
        return len(self._contents)

    @functools.cached_property
    def _programs(self) -> list[Program]:
        with jax.enable_x64(self._has_x64):
            return pickle.loads(self._contents)

    def rooms(self, number: int) -> list[np.ndarray]:
        """One for each operand. A thread keeps them, as fresh pages cost more than a copy."""
        own = self._of_this_thread
        if getattr(own, "number", None) != number:
            _, *types = calls.types_of(self._programs[number].jaxpr.jaxpr.invars)
            own.number, own.rooms = number, [aligned(t.shape, t.dtype) for t in types]
        return own.rooms

    def run(self, number: int, indices: Indices, *arrays: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(self._has_x64):
            return jax.device_get(list(self._start(number, indices, *arrays)))

    def _start(self, number: int, *operands: Any) -> Sequence[jax.Array]:
        if number not in self._ready:
            with _first_calls:  # Otherwise each of a worker's threads would compile it.
                run = self._ready.get(number) or self._programs[number].on(None)
                results, self._ready[number] = run(*operands), run
                return results
        return self._ready[number](*operands)


class _Equation(NamedTuple):
    """An operand is the number of an earlier value, or an array."""

    operation: Primitive | ClosedJaxpr | Jaxpr
    params: dict[str, Any]
    operands: list[int | np.ndarray]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Primitive):
            return pkgutil.resolve_name, (_name_of(value),)
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return _traced, _listed(value)
        return super().reducer_override(value)


@functools.cache
def _name_of(primitive: Primitive) -> str:
    """Where a module has it, as `pickle` finds a function."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is primitive and module_name != "__main__":
                return f"{module_name}:{name}"
    raise pickle.PicklingError(f"no module that a worker could import defines {primitive.name}")


def _listed(program: ClosedJaxpr | Jaxpr) -> tuple[Any, ...]:
    """The arguments for `_traced`. A call becomes its body, as no derivative will be taken."""
    jaxpr = calls.jaxpr_of(program)
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)]
    numbers = {variable: number for number, variable in enumerate(variables)}

    def operands(atoms: Sequence[Var | Literal]) -> list[Any]:
        return [
            np.asarray(atom.val, t.dtype) if isinstance(atom, Literal) else numbers[atom]
            for atom, t in zip(atoms, calls.types_of(atoms))
        ]

    equations = [
        _Equation(body, {}, operands(equation.invars))
        if (body := calls.inner_program(equation)) is not None
        else _Equation(equation.primitive, dict(equation.params), operands(equation.invars))
        for equation in jaxpr.eqns
    ]
    types = [(t.shape, t.dtype) for t in calls.types_of(jaxpr.invars)]
    constants = jax.device_get(list(getattr(program, "consts", ())))
    return isinstance(program, ClosedJaxpr), constants, types, equations, operands(jaxpr.outvars)


def _traced(
    is_closed: bool,
    constants: list[np.ndarray],
    types: list[tuple[tuple[int, ...], np.dtype]],
    equations: list[_Equation],
    results: list[int | np.ndarray],
) -> ClosedJaxpr | Jaxpr:
    def run(*arguments: jax.Array) -> list[Any]:
        values: list[Any] = [*constants, *arguments]

        def read(operands: list[int | np.ndarray]) -> list[Any]:
            return [values[each] if isinstance(each, int) else each for each in operands]

        for operation, params, operands in equations:
            if isinstance(operation, Primitive):
                made = operation.bind(*read(operands), **operation.get_bind_params(params))
                values += made if operation.multiple_results else [made]
            else:
                own = getattr(operation, "consts", ())
                values += jax.core.eval_jaxpr(calls.jaxpr_of(operation), own, *read(operands))
        return read(results)

    program = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct(*each) for each in types))
    return program if is_closed else calls.jaxpr_of(program)
