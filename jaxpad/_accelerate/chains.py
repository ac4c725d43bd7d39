"""Finds the tasks that one kernel can run: a norm's map, a residual, an activation.

Nothing is known by its name. A chain is any run of the primitives that a kernel has steps for, of
which nothing else reads more than the last result. It follows a convolution, or stands on its own.
"""

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxpad._accelerate import translation
from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._accelerate.swap import Task
from jaxpad._native.seam import FLOATS
from jaxpad._ops import convolution
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read import calls

FEWEST_ELEMENTS = 2**14  # Of a chain on its own. XLA serves a smaller grid as well.


def is_own_convolution(equation: JaxprEqn) -> bool:
    """Whether it calls one of jaxpad's, which a model may have beside lax's."""
    is_a_call = calls.is_call_of(equation, "_convolve", Path(convolution.__file__).parent)
    return is_a_call or equation.primitive.name in translation.CONVOLUTIONS


def is_a_check(equation: JaxprEqn) -> bool:
    """Whether it is the empty sum that follows each of jaxpad's primitives, for `checkify`."""
    return equation.primitive.name == "reduce_sum" and not equation.params["axes"]


def is_a_convolution(task: Task) -> bool:
    return task.is_a_convolution or is_own_convolution(task.equation)


def operands_of(chain: Sequence[Task]) -> list[Var]:
    made = {variable for task in chain for variable in task.equation.outvars}
    atoms = (atom for task in chain for atom in task.operands)
    return list(dict.fromkeys(a for a in atoms if isinstance(a, Var) and a not in made))


def grids_in(operands: Collection[Var]) -> list[Var]:
    """The others are alike along all the axes, or all but one."""
    pairs = zip(operands, calls.types_of(list(operands)))
    return [var for var, t in pairs if math.prod(t.shape) > max(t.shape, default=1)]


class Chains:
    """No task is in two of them. `fixed` is as in `Wiring`."""

    def __init__(self, tasks: Sequence[Task], results: Sequence[Any], fixed: set[Var]) -> None:
        self._tasks, self._fixed, self._free = tasks, fixed, set(range(len(tasks)))
        self._makers = {v: i for i, task in enumerate(tasks) for v in task.equation.outvars}
        self._readers: dict[Var, set[int]] = collections.defaultdict(set)
        for place, atoms in enumerate([*(task.operands for task in tasks), results]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self._readers[atom].add(place)

    def after_convolutions(self) -> Iterator[tuple[Task, list[Task]]]:
        """Each convolution, and its followers."""
        for head in self._tasks:
            if is_a_convolution(head) and _is_plain(head.result):
                places = self._followers(head)
                self._free -= set(places)
                yield head, [self._tasks[place] for place in places]

    def alone(self) -> Iterator[list[Task]]:
        """Those of the other tasks, where XLA would have no neighbour to fuse them with."""
        for place in reversed(range(len(self._tasks))):
            if not self._can_stand_alone(place):
                continue
            readers = self._readers[self._tasks[place].result]
            if any(map(self._is_a_kernel, readers)) and (places := self._leaders(place)):
                chain = [self._tasks[place] for place in places]
                shape = calls.types_of([chain[-1].result])[0].shape
                operands = operands_of(chain)
                grids = [v for v, t in zip(operands, calls.types_of(operands)) if t.shape == shape]
                if grids and all(map(self._is_stored, grids)):
                    self._free -= set(places)
                    yield chain

    def is_only_convolved(self, grid: Var) -> bool:
        readers = [self._tasks[i] if i < len(self._tasks) else None for i in self._readers[grid]]
        return all(t and t.is_a_convolution and t.operands[0] is grid for t in readers)

    def making_fixed_weights(self, head: Task) -> list[Task] | None:
        """The tasks that make a convolution's kernel, if it is fixed and its input is not."""
        x, kernel = head.operands[:2]
        if not isinstance(kernel, Var) or kernel not in self._fixed or not _is_plain(kernel):
            return None
        if not isinstance(x, Var) or x in self._fixed:
            return None
        places, waiting = set(), [kernel]
        while waiting:
            if (place := self._makers.get(waiting.pop())) is not None and place not in places:
                places.add(place)
                waiting += operands_of([self._tasks[place]])
        return [self._tasks[place] for place in sorted(places)]

    def _followers(self, head: Task) -> list[int]:
        grid: Any = head.result.aval
        made, others = {head.result}, set()
        places: list[int] = []
        longest, waiting = 0, set(self._readers[head.result])
        while waiting and self._has_steps(place := min(waiting)):
            task = self._tasks[place]
            others |= {a for a in task.operands if isinstance(a, Var) and a not in made}
            result: Any = task.result.aval
            residuals = [t.shape for t in calls.types_of(grids_in(others))]
            fits = all(map(_is_plain, others)) and residuals in ([], [grid.shape])
            if result.shape != grid.shape or not fits:
                break
            places.append(place)
            made.add(task.result)
            waiting.remove(place)
            if not waiting and result.dtype == grid.dtype:
                longest = len(places)
            waiting |= self._readers[task.result]
        return places[:longest]

    def _leaders(self, end: int) -> list[int]:
        grid: Any = self._tasks[end].result.aval
        places, waiting = set[int](), {end}
        while waiting:
            waiting.remove(place := max(waiting))
            task = self._tasks[place]
            is_inner = place == end or self._readers[task.result] <= places
            if is_inner and self._has_steps(place) and _has_channels_last(task, grid):
                places.add(place)
                waiting |= {self._makers[v] for v in operands_of([task]) if v in self._makers}
        return sorted(places)

    def _has_steps(self, place: int) -> bool:
        """A convolution that has taken in its bias stands in the place of that sum."""
        task = self._tasks[place] if place in self._free else None
        return bool(task and not task.is_a_convolution and _has_steps(task.equation))

    def _can_stand_alone(self, place: int) -> bool:
        if not self._has_steps(place) or not _is_plain(self._tasks[place].result):
            return False
        return is_a_large_grid(self._tasks[place].result)

    def _is_a_kernel(self, place: int) -> bool:
        if place == len(self._tasks):
            return False
        task = self._tasks[place]
        return is_a_convolution(task) or bool(task.replacement and not _has_steps(task.equation))

    def _is_stored(self, grid: Var) -> bool:
        place = self._makers.get(grid)
        if place is None or place not in self._free or self._is_a_kernel(place):
            return True
        return any(map(self._is_a_kernel, self._readers[grid]))


def is_a_large_grid(variable: Var) -> bool:
    (grid,) = calls.types_of([variable])
    is_large = grid.ndim > 2 and grid.size >= FEWEST_ELEMENTS
    return is_large and grid.dtype == np.float32 and not resuming_format_2.value


def _is_plain(variable: Var) -> bool:
    (array,) = calls.types_of([variable])
    is_served = array.dtype.name in FLOATS and not is_symbolic(*array.shape) and array.size > 0
    return is_served and array.sharding.mesh.empty


def _has_channels_last(task: Task, grid: Any) -> bool:
    """Whether its operands are like the grid, or differ only by item and by channel."""
    result, *operands = calls.types_of([task.result, *operands_of([task])])
    if result.shape != grid.shape or not all(t.sharding.mesh.empty for t in operands):
        return False
    return all(t.shape == grid.shape or math.prod(t.shape[1:-1]) == 1 for t in operands)


def _has_steps(equation: JaxprEqn) -> bool:
    if len(equation.outvars) != 1:
        return False
    if (program := calls.inner_program(equation)) is None:
        return equation.primitive.name in translation.NAMES or is_a_check(equation)
    inner = calls.jaxpr_of(program).eqns
    return all(_has_steps(e) or e.primitive.name == "broadcast_in_dim" for e in inner)
