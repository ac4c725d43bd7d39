"""Runs the stages eagerly. The device holds a tile, and the host holds what the stages store."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._accelerate.rewrite import accelerated_jaxpr
from jaxpad._program.read.graph import Node, ancestors, evaluate
from jaxpad._program.read.structure import compiled
from jaxpad._program.rule import rule_of
from jaxpad._program.rules.reductions import neutral_value
from jaxpad.tiling._grids import slices
from jaxpad.tiling._stages import stores
from jaxpad.tiling._stages.demands import Demands, Use
from jaxpad.tiling._stages.plan import Plan, inputs_of
from jaxpad.tiling._stages.tile import Tile, compute_whole, is_a_literal


def _compiled(function: Callable[..., Any], *arrays: Any) -> Callable[..., Any]:
    """The blocks of a model give the same stage many times, and it is compiled once."""
    program = jax.make_jaxpr(function)(*arrays)
    run, constants = compiled(program, accelerated_jaxpr), jax.device_put(program.consts)
    return lambda *arrays: run(constants, *jax.tree.leaves(arrays))


class Runner:
    """It keeps the compiled programs of a plan, so that a later run has nothing to trace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.last_readers = plan.last_readers()
        self.programs: dict[Any, Any] = {}

    def run(
        self,
        arrays: Sequence[Any],
        targets: Sequence[Any],
        folder: Path | None,
        ticks: Iterator[Any],
    ) -> None:
        """It fills a target for each result, and takes a tick before each tile."""
        held = dict(zip(self.plan.arguments, arrays))
        final = dict(zip(self.plan.results, targets))
        for number, demands in enumerate(self.plan.stages):
            sources = self._values([piece.node for piece in inputs_of(demands)], held, folder)
            for node in demands.stage.outputs:
                held[node] = final[node] if node in final else self._blank(node, folder)
            self._run_stage(demands, sources, held, ticks)
            del sources
            for node in demands.stage.outputs:
                if self.plan.flows.of[node].summed:
                    held[node] = np.asarray(held[node], node.dtype)
            held = {node: a for node, a in held.items() if self.last_readers.get(node, 0) > number}
        small = [node for node in final if node not in held]
        for node, value in zip(small, self._values(small, held, folder)):
            final[node][...] = np.asarray(value)

    def _blank(self, node: Node, folder: Path | None) -> np.ndarray:
        if not self.plan.flows.of[node].summed:
            return stores.allocate(node.shape, node.dtype, folder)
        # Thousands of tiles may add to a sum.
        dtype = np.float64 if jnp.issubdtype(node.dtype, jnp.floating) else node.dtype
        return np.full(node.shape, neutral_value(node, rule_of(node).combiner(node)), dtype)

    def _values(self, nodes: list[Node], held: dict[Node, Any], folder: Path | None) -> list[Any]:
        """Those that are not held are computed whole."""

        for node in ancestors(nodes, held):
            if node.name == "unpool" and node not in held:
                x, indices = self._values(node.inputs, held, folder)
                held[node] = stores.allocate(node.shape, node.dtype, folder)
                stores.unpool(x, indices, node.params["regions"], held[node])
        values = {
            node: held.get(node, node.value)
            for node in ancestors(nodes, held)
            if node in held or (node.name == "constant" and not is_a_literal(node))
        }
        if missing := list(dict.fromkeys(node for node in nodes if node not in values)):
            given = [node for node in ancestors(missing, held) if node in values]
            arrays = [_on_device(values[node], node) for node in given]

            def whole(arrays: list[jax.Array]) -> list[jax.Array]:
                return evaluate(missing, dict(zip(given, arrays)), compute_whole)

            values |= zip(missing, self._call(tuple(missing), whole, arrays))
        return [values[node] for node in nodes]

    def _call(self, key: Any, function: Callable[..., Any], *arrays: Any) -> Any:
        if key not in self.programs:
            self.programs[key] = _compiled(function, *arrays)
        return self.programs[key](*arrays)

    def _run_stage(
        self, demands: Demands, sources: list[Any], held: dict[Node, Any], ticks: Iterator[Any]
    ) -> None:
        pieces = inputs_of(demands)
        sources = [
            stores.in_factors(_on_host(source), piece)
            if piece.cuts
            else _on_device(source, piece.node)
            for piece, source in zip(pieces, sources)
        ]
        targets = [stores.in_factors(held[use.piece.node], use.piece) for use in demands.outputs]

        def run(indices: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            return Tile(demands, indices).run(dict(zip(pieces, arrays)))

        for indices in itertools.product(*map(range, demands.stage.counts)):
            next(ticks, None)
            arrays = [
                stores.read(source, piece, indices) if piece.cuts else source
                for piece, source in zip(pieces, sources)
            ]
            outputs = self._call(demands, run, np.array(indices, np.int32), arrays)
            for target, y, use in zip(targets, outputs, demands.outputs):
                if not any(indices[axis] for axis in demands.axes_without(use)):
                    self._write(target, np.asarray(y), use, indices)

    def _write(self, target: Any, y: np.ndarray, use: Use, indices: Sequence[int]) -> None:
        factors, node, box = use.piece.factors, use.piece.node, []
        for axis, span in use.spans.items():
            start = int(span.starts[indices[axis]])
            box.append((factors.dims[axis], start, min(span.length, factors.length(axis) - start)))
        if any(length <= 0 for *_, length in box):
            return
        y = y[slices(y.ndim, [(dim, 0, length) for dim, _, length in box])]
        place = slices(y.ndim, box)
        if self.plan.flows.of[node].summed:
            y = getattr(np, rule_of(node).combiner(node))(
                target[place], np.asarray(y, target.dtype)
            )
        target[place] = y


def _on_host(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, jax.Array) else array


def _on_device(array: Any, node: Node) -> jax.Array:
    return array if isinstance(array, jax.Array) else jax.device_put(np.asarray(array, node.dtype))
