"""What a convolution's kernel does to each result before it stores it: see kernels/epilogue.h."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._native import seam

# By the names of their primitives.
OPERATIONS = (
    "add",
    "sub",
    "mul",
    "div",
    "max",
    "min",
    "gt",
    "ge",
    "select_n",
    "jaxpad_affine",
    "logistic",
    "tanh",
    "erfc",
)
_MOST_VALUES, _MOST_OPERANDS = 64, 4


class Value(NamedTuple):
    kind: Literal["convolution", "residual", "line", "step"]
    number: int = 0  # Among those of its kind.


@dataclass
class Epilogue:
    """The last step gives the result."""

    residual: jax.Array | None = None  # It has the result's shape and type.
    lines: list[jax.Array] = field(default_factory=list)
    steps: list[tuple[str, tuple[Value, ...]]] = field(default_factory=list)

    def line(self, values: jax.typing.ArrayLike) -> Value:
        """`values` has one entry, or one for each channel."""
        self.lines.append(jnp.asarray(values).astype(np.float32))
        return Value("line", len(self.lines) - 1)

    def step(self, operation: str, *operands: Value) -> Value:
        self.steps.append((operation, operands))
        return Value("step", len(self.steps) - 1)

    @property
    def fits(self) -> bool:
        return 2 + len(self.lines) + len(self.steps) <= _MOST_VALUES

    def buffers(self) -> dict[str, seam.Buffer]:
        starts = {"convolution": 0, "residual": 1, "line": 2, "step": 2 + len(self.lines)}
        table = np.zeros((len(self.steps), 1 + _MOST_OPERANDS), np.int32)
        for row, (operation, operands) in zip(table, self.steps):
            row[0] = OPERATIONS.index(operation)
            row[1 : 1 + len(operands)] = [starts[kind] + number for kind, number in operands]
        buffers = {"steps": seam.Buffer(table, (len(table), 1, 1, 1, table.shape[1]))}
        buffers |= {f"line{i}": seam.flat(line) for i, line in enumerate(self.lines)}
        if self.residual is not None:
            buffers["residual"] = seam.flat(self.residual)
        return buffers
