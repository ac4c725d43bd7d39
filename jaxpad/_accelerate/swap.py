"""What a rule is given, and what it gives back for an equation."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxpad._native.seam import FLOATS

Replacement = Callable[..., Any]  # It takes the equation's operands, and gives its result.


class Swap(NamedTuple):
    run: Replacement
    operands: Sequence[Any]  # Variables of the jaxpr, or literals.


class Wiring:
    """Which equation of a jaxpr makes each value, which ones read it, and which are swapped."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.swaps: dict[int, Swap | None] = {}  # By identity. A later swap takes in a None.
        self._makers = {variable: e for e in jaxpr.eqns for variable in e.outvars}
        self._readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for reader, atoms in [*((e, e.invars) for e in jaxpr.eqns), (None, jaxpr.outvars)]:
            for atom in atoms:
                if isinstance(atom, Var):
                    self._readers[atom].append(reader)

    def maker(self, atom: Any) -> JaxprEqn | None:
        return self._makers.get(atom) if isinstance(atom, Var) else None

    def before(self, atom: Any) -> JaxprEqn | None:
        """The maker of an operand that nothing else reads."""
        maker = self.maker(atom)
        return maker if maker and len(self._readers[atom]) == 1 else None

    def after(self, equation: JaxprEqn) -> JaxprEqn | None:
        """The only reader of the result, unless another swap has it."""
        readers = self._readers[equation.outvars[0]]
        return readers[0] if len(readers) == 1 and id(readers[0]) not in self.swaps else None

    def replace(self, chain: Sequence[JaxprEqn], run: Replacement, operands: Sequence[Any]) -> None:
        self.swaps |= {id(equation): None for equation in chain[:-1]}
        self.swaps[id(chain[-1])] = Swap(run, operands)


class Left(Exception):
    """Why an equation stays as it is."""


def require_floats(*dtypes: np.dtype) -> None:
    for dtype in dtypes:
        if dtype.name not in FLOATS:
            raise Left(f"the kernels serve float32 and bfloat16, and this is {dtype}")
