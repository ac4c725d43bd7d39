"""One forward pass with fixed weights, beside the runtimes that are made for it."""

import io
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import openvino
import torch

from benchmarks import models, timing
from benchmarks.convolutions import Spec
from benchmarks.layers import Row
from benchmarks.report import Comparison

Request = Callable[[], Any]


class _Module(torch.nn.Module):
    def __init__(self, row: Row, layout: torch.memory_format) -> None:
        super().__init__()
        self.run = row.torch
        self.weights = [timing.tensor(a, row.x.ndim, layout) for a in row.torch_parameters]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.run(x, *self.weights)


def compare(spec: Spec, left_out: Collection[str]) -> Comparison:
    row = models.build(**spec, training=False)
    (weights,) = row.parameters
    ours = {
        "jaxpad": partial(timing.wait_for, jax.jit(lambda x: row.jaxpad(x, weights)), row.x),
        "arguments": partial(timing.wait_for, jax.jit(row.jaxpad), row.x, weights),
    }
    if "plain" not in left_out:
        assert row.plain
        ours["plain JAX"] = partial(timing.wait_for, jax.jit(row.plain), row.x, weights)
    peers = {"PyTorch": _in_torch(row)} | _in_runtimes(row)

    expected = np.asarray(ours["jaxpad"]())
    for name, request in (ours | peers).items():
        y = np.moveaxis(np.asarray(request()), 1 if name in peers else -1, -1)
        timing.require_close(f"{row.name}: jaxpad and {name}", expected, y, tolerance=2e-3)

    requests: dict[str, Request] = peers | ours
    seconds = dict(zip(requests, timing.median_seconds(list(requests.values()))))
    own, as_arguments = seconds.pop("jaxpad"), seconds.pop("arguments")
    best = min(seconds[name] for name in peers)
    ratios = {name: time / own for name, time in seconds.items()}
    ratios |= {
        "the fastest": best / own,
        "the fastest, with weights as arguments": best / as_arguments,
    }
    return Comparison(row.name, own, ratios, {})


def _in_torch(row: Row) -> Request:
    requests = [
        partial(_Module(row, layout), timing.tensor(jnp.moveaxis(row.x, -1, 1), row.x.ndim, layout))
        for layout in timing.torch_layouts(row.x.ndim)
    ]
    return requests[timing.fastest(requests)]


def _in_runtimes(row: Row) -> dict[str, Request]:
    x, file = np.moveaxis(np.asarray(row.x), -1, 1).copy(), io.BytesIO()
    module = _Module(row, torch.contiguous_format)
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of every shape it reads.
        torch.onnx.export(module, (torch.from_numpy(x),), file, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    session = onnxruntime.InferenceSession(file.getvalue())
    core = openvino.Core()
    # Without the second hint it computes in bfloat16, on a CPU that has it.
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(file.getvalue()), "CPU", hints)
    return {
        "ONNX Runtime": lambda: session.run(None, {"x": x})[0],
        "OpenVINO": lambda: compiled(x)[0],
    }
