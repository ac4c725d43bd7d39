"""Work that is done element by element, after a convolution or on its own: see kernels/steps.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._native import seam

# By the names of their primitives.
OPERATIONS = (
    "add",
    "mul",
    "max",
    "min",
    "eq",
    "ne",
    "and",
    "sub",
    "div",
    "gt",
    "ge",
    "select_n",
    "jaxpad_affine",
    "logistic",
    "silu",  # It has no primitive: it stands for x * logistic(x).
    "tanh",
    "erfc",
    "exp",
    "expm1",
    "log1p",
    "abs",
)
_MOST_VALUES, _MOST_OPERANDS = 64, 4


class Value(NamedTuple):
    kind: Literal["convolution", "grid", "line", "step"]
    number: int = 0  # Among those of its kind.


@dataclass
class Steps:
    """The last step gives the result. The grids have its shape and its type."""

    grids: list[jax.Array] = field(default_factory=list)
    lines: list[jax.Array] = field(default_factory=list)
    steps: list[tuple[str, tuple[Value, ...]]] = field(default_factory=list)

    def grid(self, values: jax.Array) -> Value:
        self.grids.append(values)
        return Value("grid", len(self.grids) - 1)

    def line(self, values: jax.typing.ArrayLike) -> Value:
        """`values` has a row for all items or for each, and a column for all channels or each."""
        self.lines.append(jnp.atleast_2d(values).astype(np.float32))
        return Value("line", len(self.lines) - 1)

    def step(self, operation: str, *operands: Value) -> Value:
        multiplies_by_a_step = operation == "mul" and operands[1].kind == "step"
        if multiplies_by_a_step and self.steps[operands[1].number] == ("logistic", operands[:1]):
            operation, operands = "silu", operands[:1]
        if (operation, operands) not in self.steps:
            self.steps.append((operation, operands))
        return Value("step", self.steps.index((operation, operands)))

    @property
    def fits(self) -> bool:
        return 1 + len(self.grids) + len(self.lines) + len(self.steps) <= _MOST_VALUES

    def _needed(self) -> list[Value]:
        needed = {Value("step", len(self.steps) - 1)}
        for number, (_, operands) in reversed(list(enumerate(self.steps))):
            if Value("step", number) in needed:
                needed.update(operands)
        return sorted(value for value in needed if value.kind == "step")

    def buffers(self, after_a_convolution: bool) -> dict[str, seam.Buffer]:
        steps = self._needed()
        values = [Value("convolution")] * after_a_convolution
        values += [Value("grid", i) for i in range(len(self.grids))]
        values += [*(Value("line", i) for i in range(len(self.lines))), *steps]
        table = np.zeros((len(steps), 1 + _MOST_OPERANDS), np.int32)
        for row, step in zip(table, steps):
            operation, operands = self.steps[step.number]
            row[: 1 + len(operands)] = OPERATIONS.index(operation), *map(values.index, operands)
        buffers = {"steps": _rows(table)}
        buffers |= {f"grid{i}": seam.flat(grid) for i, grid in enumerate(self.grids)}
        return buffers | {f"line{i}": _rows(line) for i, line in enumerate(self.lines)}


def pointwise(steps: Steps, earlier: Sequence[jax.Array]) -> jax.Array:
    """The channels are last. XLA runs it only after it has made the `earlier` arrays."""
    y = steps.grids[0]
    items, channels = map(max, zip((1, 1), *(line.shape for line in steps.lines)))
    axes = items, 1, 1, math.prod(y.shape) // items // channels, channels
    arguments = steps.buffers(after_a_convolution=False)
    arguments |= {f"earlier{i}": seam.flat(array) for i, array in enumerate(earlier)}
    return seam.call("pointwise", arguments, {"y": seam.Buffer(y, axes)})[0]


def _rows(matrix: jax.Array | np.ndarray) -> seam.Buffer:
    return seam.Buffer(matrix, (len(matrix), 1, 1, 1, matrix.shape[1]))
