"""Training steps of whole models. The Flax model is unchanged, and runs under `accelerate`."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jaxpad
from benchmarks import networks, timing
from benchmarks.convolutions import Function, Spec
from benchmarks.layers import Row, random
from benchmarks.nets import ByHand, Drawing, InFlax, InTorch
from benchmarks.report import Comparison

SPECS = [
    {"name": "ResNet-50", "model": networks.resnet, "shape": [8, 128, 128, 3]},
    {"name": "EfficientNet-B0", "model": networks.efficientnet, "shape": [8, 128, 128, 3]},
    {"name": "ConvNeXt", "model": networks.convnext, "shape": [8, 128, 128, 3]},
    {"name": "VAE decoder", "model": networks.decoder, "shape": [2, 16, 16, 4]},
    {"name": "nnU-Net", "model": networks.nnunet, "shape": [2, 32, 32, 32, 1]},
    {"name": "HiFi-GAN", "model": networks.hifigan, "shape": [4, 32, 80]},
]
_REQUEST_SHAPES = [
    [1, 224, 224, 3],
    [1, 224, 224, 3],
    [1, 224, 224, 3],
    [1, 32, 32, 4],
    [2, 32, 32, 32, 1],
    [1, 128, 80],
]
REQUESTS = [spec | {"shape": shape} for spec, shape in zip(SPECS, _REQUEST_SHAPES)]
REQUESTS += [{"name": "MobileNetV2", "model": networks.mobilenet, "shape": [1, 224, 224, 3]}]
MORE = [{"name": "DCGAN step", "model": networks.dcgan, "shape": [16, 1, 1, 100]}]


def build(name: str, model: Function, shape: tuple[int, ...], training: bool = True) -> Row:
    x, drawing = random(shape), Drawing(training)
    jax.eval_shape(partial(model, drawing), x)

    def in_flax(x: jax.Array, parameters: Any) -> Any:
        return model(InFlax(parameters, training), x)

    return Row(
        name,
        x,
        jaxpad.accelerate(in_flax),
        in_flax,
        lambda x, *parameters: model(InTorch(parameters, training), x),
        [drawing.for_flax()],
        drawing.for_torch(),
        trains=training,
    )


def compare(spec: Spec, left_out: Collection[str]) -> Comparison:
    jax.clear_caches()  # Compile times must not profit from an earlier row.
    row = build(**spec)
    operands = timing.operands_of(row)
    versions = {
        "jaxpad": timing.in_jax(row, row.jaxpad, *operands),
        "PyTorch": _in_faster_layout(row, operands[1]),
    }
    if "compile" not in left_out:
        torch.compiler.reset()  # After eight programs of one function, it would run eagerly.
        compiled = replace(row, torch=torch.compile(row.torch, dynamic=False))
        # Inductor chooses the layouts inside for itself.
        layout = timing.torch_layouts(row.x.ndim)[-1]
        versions["`torch.compile`"] = timing.in_torch(compiled, layout, operands[1])
    if "plain" not in left_out:
        assert row.plain
        versions["plain JAX"] = timing.in_jax(row, row.plain, *operands)
    if "hand" not in left_out:
        versions["layers swapped by hand"] = timing.in_jax(
            row, lambda x, parameters: spec["model"](ByHand(parameters, True), x), *operands
        )
    for name, version in versions.items():
        timing.check(f"{row.name}: jaxpad and {name}", versions["jaxpad"], version, row)
    return _timed(row.name, versions)


def compare_in_bfloat16(spec: Spec, left_out: Collection[str]) -> Comparison:
    """The weights are float32, as under autocast. Rounding leaves only the outputs comparable."""
    row = build(**spec)
    operands = timing.operands_of(row)

    def ours(x: jax.Array, parameters: Any) -> jax.Array:
        return row.jaxpad(x.astype(jnp.bfloat16), parameters).astype(x.dtype)

    def theirs(*tensors: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tensors[0].device.type, torch.bfloat16):
            return row.torch(*tensors).float()

    versions = {
        "jaxpad": timing.in_jax(row, ours, *operands),
        "PyTorch's autocast": _in_faster_layout(replace(row, torch=theirs), operands[1]),
        "jaxpad in float32": timing.in_jax(row, row.jaxpad, *operands),
    }
    for name, version in versions.items():
        outputs = versions["jaxpad"].results[0], version.results[0]
        timing.require_close(f"{row.name}: jaxpad and {name}", *outputs, tolerance=0.2)
    return _timed(row.name, versions)


def _in_faster_layout(row: Row, cotangent: jax.Array) -> timing.Version:
    layouts = timing.torch_layouts(row.x.ndim)
    versions = [timing.in_torch(row, layout, cotangent) for layout in layouts]
    return versions[timing.fastest([version.both for version in versions])]


def _timed(name: str, versions: dict[str, timing.Version]) -> Comparison:
    steps: list[Callable[[], Any]] = [version.both for version in versions.values()]
    seconds = dict(zip(versions, timing.median_seconds(steps)))
    costs = {
        "compile, s": versions["jaxpad"].compile_seconds,
        "temporaries, MB": versions["jaxpad"].temporary_bytes / 1e6,
    }
    if by_hand := versions.get("layers swapped by hand"):
        costs["by hand: compile, s"] = by_hand.compile_seconds
        costs["by hand: temporaries, MB"] = by_hand.temporary_bytes / 1e6
    ours = seconds.pop("jaxpad")
    return Comparison(name, ours, {rival: time / ours for rival, time in seconds.items()}, costs)
