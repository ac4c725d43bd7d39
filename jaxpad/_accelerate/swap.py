"""What a rule is given, and what it gives back for an equation."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxpad._accelerate.spelling import plainer
from jaxpad._native.seam import FLOATS

Replacement = Callable[..., Any]  # It takes the equation's operands, and gives its result.


class Task(NamedTuple):
    """An equation as it will run. A replacement may stand for some of the earlier ones too."""

    equation: JaxprEqn
    operands: Sequence[Any]  # Variables of the jaxpr, or literals.
    replacement: Replacement | None = None
    is_a_convolution: bool = False

    @property
    def result(self) -> Var:
        return self.equation.outvars[0]


class Wiring:
    """Which equation of a jaxpr makes each value, which ones read it, and which are swapped.

    Attributes:
        fixed: The variables that are at hand already, and those that follow from them alone.
    """

    def __init__(self, jaxpr: Jaxpr, at_hand: Iterable[Var] = ()) -> None:
        self.equations, self.fixed = plainer(jaxpr), set(at_hand)
        for equation in self.equations if self.fixed else ():
            operands = (atom for atom in equation.invars if isinstance(atom, Var))
            if self.fixed.issuperset(operands) and not equation.effects:
                self.fixed.update(equation.outvars)
        self._swaps: dict[int, Task | None] = {}  # By identity. A later swap takes in a None.
        self._makers = {variable: e for e in self.equations for variable in e.outvars}
        self._readers: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for reader, atoms in [*((e, e.invars) for e in self.equations), (None, jaxpr.outvars)]:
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
        return readers[0] if len(readers) == 1 and id(readers[0]) not in self._swaps else None

    def is_swapped(self, equation: JaxprEqn) -> bool:
        return id(equation) in self._swaps

    def replace(
        self,
        chain: Sequence[JaxprEqn],
        replacement: Replacement,
        operands: Sequence[Any],
        is_a_convolution: bool = False,
    ) -> None:
        self._swaps |= {id(equation): None for equation in chain[:-1]}
        self._swaps[id(chain[-1])] = Task(chain[-1], operands, replacement, is_a_convolution)

    def tasks(self) -> list[Task]:
        tasks = (self._swaps.get(id(e), Task(e, e.invars)) for e in self.equations)
        return [task for task in tasks if task]


class Left(Exception):
    """Why an equation stays as it is."""


def require_floats(*dtypes: np.dtype) -> None:
    for dtype in dtypes:
        if dtype.name not in FLOATS:
            raise Left(f"the kernels serve float32 and bfloat16, and this is {dtype}")
