"""A `while` loop that each element runs alone, as those of `gcd` and some special functions are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.source_info_util import SourceInfo

from jaxpad._program.graph import Node, Shape, ancestors, frames_of
from jaxpad._program.rules import RULES, pointwise

Compute = Callable[[Node, Sequence[Any]], Any]


class Program(NamedTuple):
    arguments: list[Node]
    results: list[Node]

    def run(self, arrays: Sequence[Any], shape: Shape, compute: Compute) -> list[Any]:
        """Every value that is not a scalar gets the `shape`."""
        values = dict(zip(self.arguments, arrays))
        for node in ancestors(self.results):
            operands = [values[operand] for operand in node.inputs]
            if node.name == "broadcast_in_dim":
                values[node] = jnp.broadcast_to(operands[0], shape)
            elif node not in values:
                values[node] = compute(node, operands)
        return [values[result] for result in self.results]


@dataclass(frozen=True)
class ElementLoop:
    """Its operands are the condition's constants, the body's, and then the carry."""

    condition: Program
    body: Program

    @property
    def nodes(self) -> list[Node]:
        return ancestors([*self.condition.results, *self.body.results])

    def is_elementwise(self, source: SourceInfo) -> bool:
        shapes = {node.shape for node in self.condition.arguments + self.body.arguments} - {()}
        uniform: set[Node] = set()
        may_vote = _keeps_finished_elements(source)
        for node in self.nodes:
            if not node.shape or (node.inputs and uniform.issuperset(node.inputs)):
                uniform.add(node)
            is_allowed = {
                "input": True,
                "constant": node in uniform,
                "broadcast_in_dim": node in uniform,
                "reduce_or": may_vote and not node.shape,
                "reduce_and": may_vote and not node.shape,
            }.get(node.name, RULES.get(node.name) is pointwise)
            if not is_allowed:
                return False
        return len(shapes) == 1

    def run(self, operands: Sequence[Any], compute: Compute) -> list[jax.Array]:
        count = len(self.body.results)
        split = len(self.condition.arguments) - count
        ours, theirs, carry = operands[:split], operands[split:-count], list(operands[-count:])
        shape = max(map(jnp.shape, operands), key=len)

        def goes_on(carry: list[jax.Array]) -> jax.Array:
            return self.condition.run([*ours, *carry], shape, compute)[0]

        def step(carry: list[jax.Array]) -> list[jax.Array]:
            following, is_running = self.body.run([*theirs, *carry], shape, compute), goes_on(carry)
            return [jnp.where(is_running, new, old) for new, old in zip(following, carry)]

        return lax.while_loop(lambda carry: goes_on(carry).any(), step, carry)


def _keeps_finished_elements(source: SourceInfo) -> bool:
    """JAX's own loops go on while any element does. Another's might change the rest meanwhile."""
    return any(
        Path(frame.file_name).is_relative_to(jax.__path__[0])
        and (frame.function_name == "gcd" or frame.file_name.endswith("special.py"))
        for frame in frames_of(source)
    )
