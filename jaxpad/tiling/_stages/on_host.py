"""Runs a script eagerly. A device holds its tiles, and the host holds what the stages store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxpad._program.read.graph import Node
from jaxpad._program.rules.reductions import neutral_value
from jaxpad.tiling._boxes import Indices
from jaxpad.tiling._devices import Device, Operand, run_tiles
from jaxpad.tiling._stages import stores
from jaxpad.tiling._stages.script import Output, Pass, Script, Unpooling


def run_on_host(
    script: Script,
    arrays: Sequence[Any],
    targets: Sequence[Any],
    folder: Path | None,
    devices: Sequence[Device],
    ticks: Iterator[object],
) -> None:
    """It fills a target for each result, and takes a tick before each tile."""
    held = dict(zip(script.plan.arguments, arrays)) | {n: n.value for n in script.constants}
    final = dict(zip(script.plan.results, targets))
    for step in script.steps:
        if isinstance(step, Unpooling):
            (node,) = step.makes
            held[node] = stores.allocate(node.shape, node.dtype, folder)
            stores.unpool(
                held[step.reads[0]], held[step.reads[1]], node.params["regions"], held[node]
            )
        elif step.counts:
            for output in step.outputs:
                is_final = output.node in final and not output.combiner
                held[output.node] = final.pop(output.node) if is_final else _blank(output, folder)
            _run_stage(step, held, devices, ticks)
        else:
            whole = (Operand(held[node], boxes).on(devices[0])(()) for node, boxes in step.operands)
            held.update(zip(step.makes, step.program.on(devices[0])((), *whole)))
        for node in step.spent:
            del held[node]
    for node, target in final.items():
        target[...] = np.asarray(held[node])


def _blank(output: Output, folder: Path | None) -> np.ndarray:
    node = output.node
    if output.combiner:
        return np.full(node.shape, neutral_value(node, output.combiner.__name__), output.sum_dtype)
    return stores.allocate(node.shape, node.dtype, folder)


def _run_stage(
    stage: Pass, held: dict[Node, Any], devices: Sequence[Device], ticks: Iterator[object]
) -> None:
    targets = [stores.in_shape(held[output.node], output.boxes.grid) for output in stage.outputs]

    def write(indices: Indices, results: list[np.ndarray]) -> None:
        moved = {axis for axis, index in enumerate(indices) if index}
        for output, target, y in zip(stage.outputs, targets, results):
            for box, there in output.boxes.of(indices) if moved <= output.axes else ():
                if output.combiner:
                    target[there] = output.combiner(target[there], y[box].astype(target.dtype))
                else:
                    target[there] = y[box]

    operands = [Operand(held[node], boxes) for node, boxes in stage.operands]
    run_tiles(stage.program, stage.counts, operands, write, devices, ticks)
    for output in stage.outputs:
        if output.combiner:
            held[output.node] = held[output.node].astype(output.node.dtype)
