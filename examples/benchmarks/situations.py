"""The same work in two situations, as the time of the second over that of the first."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jaxpad
from benchmarks import models, networks, timing
from benchmarks.layers import random
from jaxpad.torchlike import functional

HEADER = "| situation | ms | against, ms | ratio |\n| --- | ---: | ---: | ---: |"
Calls = list[Callable[[], Any]]


def line(spec: dict[str, Any]) -> str:
    first, second = timing.median_seconds(spec["calls"]())
    return f"| {spec['name']} | {1000 * first:.2f} | {1000 * second:.2f} | {second / first:.2f} |"


def _compiled(function: Any, *arguments: Any) -> Callable[[], Any]:
    return partial(timing.wait_for, jax.jit(function).lower(*arguments).compile(), *arguments)


def _stack(x: jax.Array, kernels: Any) -> jax.Array:
    for kernel in kernels:
        x = jax.nn.relu(jaxpad.conv(x, kernel))
    return x


def _chunk(frames: int) -> Calls:
    def layers(x: jax.Array, kernel: jax.Array, up: jax.Array) -> jax.Array:
        return jaxpad.conv_transpose(jaxpad.conv(x, kernel, padding="VALID"), up, 8, "CAUSAL")

    arrays = [random(shape) for shape in [(1, frames + 6, 1024), (7, 1024, 1024), (16, 1024, 512)]]
    with jaxpad.limit_cpu_kernels("jax"):
        stock = _compiled(layers, *arrays)
    return [_compiled(layers, *arrays), stock]


def _scanned() -> Calls:
    def scanned(x: jax.Array, kernels: jax.Array) -> jax.Array:
        return lax.scan(lambda x, kernel: (_stack(x, [kernel]), None), x, kernels)[0]

    arrays = random((4, 32, 32, 64)), random((8, 3, 3, 64, 64)) / 24
    return [_compiled(f, *arrays) for f in (scanned, _stack)]


def _per_example() -> Calls:
    gradient = jax.grad(lambda x, kernels: _stack(x, kernels).sum(), 1)
    arrays = random((8, 32, 32, 64)), [random((3, 3, 64, 64)) / 24] * 3
    return [_compiled(f, *arrays) for f in (jax.vmap(gradient, (0, None)), gradient)]


def _half_empty() -> Calls:
    def stack(x: jax.Array, sizes: jax.Array, kernels: Any) -> jax.Array:
        for kernel in kernels:
            x, sizes = jaxpad.ragged.conv(jax.nn.relu(x), sizes, kernel)
        return x

    x, kernels = random((8, 2000, 256)), [random((5, 256, 256)) / 36] * 4
    sizes = jnp.linspace(200, 1800, 8).astype(int)[:, None]
    return [_compiled(stack, x, sizes, kernels), _compiled(_stack, x, kernels)]


def _tiled() -> Calls:
    x, kernels = random((1, 768, 768, 32)), [random((3, 3, 32, 32)) / 17] * 4

    def tiled(x: jax.Array, kernels: Any) -> jax.Array:
        return jaxpad.tiling.apply(partial(_stack, kernels=kernels), x, (192, 192))

    return [_compiled(f, x, kernels) for f in (tiled, _stack)]


def _model(name: str, shape: tuple[int, ...]) -> tuple[Any, jax.Array, Any]:
    """As a function of its input and its weights, at inference."""
    row = models.build(name, getattr(networks, name), shape, training=False)
    return row.jaxpad, row.x, row.parameters[0]


def _ragged_model(name: str, shape: tuple[int, ...], share: float) -> Calls:
    """The items fill that `share` of the storage on average."""
    f, x, weights = _model(name, shape)
    spread = np.linspace(2 * share - 1, 1, len(x) + 2)[1:-1, None] ** (1 / (x.ndim - 2))
    sizes = jnp.asarray(np.round(spread * x.shape[1:-1]), int)

    def ragged(x: jax.Array, sizes: jax.Array, weights: Any) -> jax.Array:
        return jaxpad.ragged.apply(lambda x: f(x, weights), x, sizes)[0]

    return [_compiled(ragged, x, sizes, weights), _compiled(f, x, weights)]


def _staged(name: str, shape: tuple[int, ...], tile: int) -> Calls:
    f, x, weights = _model(name, shape)
    whole = partial(jax.jit(lambda weights, x: f(x, weights)), weights)
    calls: Calls = [
        partial(jaxpad.tiling.apply, whole, x, tile),
        partial(timing.wait_for, whole, x),
    ]
    for call in calls:  # The first call compiles.
        call()
    return calls


def _photograph(height: int, width: int, mode: str) -> Calls:
    x = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
    options: Any = {"size": 224, "mode": mode, "antialias": True}
    ours = partial(functional.interpolate, **options, channels_first=False)
    theirs = partial(
        torch.nn.functional.interpolate, torch.tensor(x).permute(0, 3, 1, 2), **options
    )
    return [_compiled(ours, jnp.asarray(x)), theirs]


def _items() -> Calls:
    x, sizes = random((8, 600, 600, 3)), np.random.default_rng(0).integers(200, 600, (8, 2))
    options: Any = {"size": (224, 224), "antialias": True}
    items = [x[i, :height, :width] for i, (height, width) in enumerate(sizes)]
    return [
        _compiled(partial(jaxpad.ragged.resize, **options), x, jnp.asarray(sizes)),
        _compiled(lambda items: [jaxpad.resize(item, **options) for item in items], items),
    ]


_CALLS: dict[str, Callable[[], Calls]] = {
    **{f"a codec's chunk of {n}, against the kernels off": partial(_chunk, n) for n in (1, 8)},
    "eight layers in `scan`, against unrolled": _scanned,
    "per-example gradients, against the batch's": _per_example,
    "a half-empty ragged stack, against dense": _half_empty,
    "four layers in tiles that overlap by 9%, against whole": _tiled,
    **{
        f"`ragged.apply` of {title}, {fullness}, against dense": partial(
            _ragged_model, name, shape, share
        )
        for title, name, shape in [
            ("ResNet-50", "resnet", (4, 224, 224, 3)),
            ("HiFi-GAN", "hifigan", (4, 128, 80)),
            ("the VAE decoder", "decoder", (4, 24, 24, 4)),
        ]
        for fullness, share in [("full", 1), ("half empty", 0.5)]
    },
    "the VAE decoder to 1024 x 1024 in stages, against whole": partial(
        _staged, "decoder", (1, 128, 128, 4), 32
    ),
    "68 layers of ESRGAN on 512 x 512 in stages, against whole": partial(
        _staged, "esrgan", (1, 512, 512, 3), 128
    ),
    "`ragged.resize`, against each item alone": _items,
    **{
        f"uint8 {width} x {height} to 224, {mode}, against PyTorch": partial(
            _photograph, height, width, mode
        )
        for height, width in [(375, 500), (3000, 4000)]
        for mode in ("bilinear", "bicubic")
    },
}
SPECS = [{"name": name, "calls": calls} for name, calls in _CALLS.items()]
