"""Finds what follows a convolution element by element: a norm's map, a residual, an activation.

Nothing is known by its name. A chain is any run of the primitives that a kernel has steps for, of
which nothing else reads more than the last result.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxpad._accelerate import fused
from jaxpad._accelerate.swap import Task
from jaxpad._native.seam import FLOATS
from jaxpad._ops import convolution
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read import calls


def is_own_convolution(equation: JaxprEqn) -> bool:
    """Whether it calls one of jaxpad's, which a model may have beside lax's."""
    return calls.is_call_of(equation, "_convolve", Path(convolution.__file__).parent)


def chains(tasks: Sequence[Task], results: Sequence[Any]) -> Iterator[list[Task]]:
    """Each starts with a convolution, and has at least one more task."""
    readers: dict[Var, set[int]] = collections.defaultdict(set)
    for place, atoms in enumerate([*(task.operands for task in tasks), results]):
        for atom in atoms:
            if isinstance(atom, Var):
                readers[atom].add(place)
    free = set(range(len(tasks)))
    for head in tasks:
        if not (head.is_a_convolution or is_own_convolution(head.equation)):
            continue
        if _is_plain(head) and (places := _followers(head, tasks, readers, free)):
            free -= set(places)
            yield [head, *(tasks[place] for place in places)]


def operands_of(chain: Sequence[Task]) -> list[Var]:
    made = {task.result for task in chain}
    atoms = (atom for task in chain for atom in task.operands)
    return list(dict.fromkeys(a for a in atoms if isinstance(a, Var) and a not in made))


def _is_plain(head: Task) -> bool:
    result: Any = head.result.aval
    is_served = result.dtype.name in FLOATS and not is_symbolic(*result.shape) and result.size > 0
    return is_served and result.sharding.mesh.empty


def _followers(
    head: Task, tasks: Sequence[Task], readers: dict[Var, set[int]], free: set[int]
) -> list[int]:
    grid: Any = head.result.aval
    made, others = {head.result}, set()
    places: list[int] = []
    longest, waiting = 0, set(readers[head.result])
    while waiting and (place := min(waiting)) in free and _can_follow(tasks[place]):
        task = tasks[place]
        others |= {atom for atom in task.operands if isinstance(atom, Var) and atom not in made}
        result: Any = task.result.aval
        if result.shape != grid.shape or not _are_lines_and_a_residual(others, grid):
            break
        places.append(place)
        made.add(task.result)
        waiting.remove(place)
        if not waiting and result.dtype == grid.dtype:
            longest = len(places)
        waiting |= readers[task.result]
    return places[:longest]


def _are_lines_and_a_residual(operands: set[Var], grid: Any) -> bool:
    types = calls.types_of(list(operands))
    if any(t.dtype.name not in FLOATS or not t.sharding.mesh.empty for t in types):
        return False
    grids = [t.shape for t in types if math.prod(t.shape) > max(t.shape, default=1)]
    return grids in ([], [grid.shape])


def _can_follow(task: Task) -> bool:
    """A convolution that has taken in its bias stands in the place of that sum."""
    return not task.is_a_convolution and _has_steps(task.equation)


def _has_steps(equation: JaxprEqn) -> bool:
    if len(equation.outvars) != 1:
        return False
    if (program := calls.inner_program(equation)) is None:
        return equation.primitive.name in fused.NAMES
    inner = calls.jaxpr_of(program).eqns
    return all(_has_steps(e) or e.primitive.name == "broadcast_in_dim" for e in inner)
