"""The first call of a stream, of tiles and of a ragged batch, beside that of plain `jit`.

Each is timed in a process of its own, so that none profits from another's traces.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from benchmarks import models, networks
from benchmarks.layers import random
from jaxpad import ragged, streaming, tiling

HEADER = (
    "| model | plain `jit`, s | stream | tiles | ragged | most memory, GB |\n| --- |"
    + " ---: |" * 5
)
Function = Callable[[jax.Array, Any], jax.Array]  # Of an input and the weights.


class Deep(nn.Module):
    """Causal convolutions with norms. With `needs_ints`, it divides by its length as an int."""

    layers: int
    needs_ints: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in range(self.layers):
            conv = nn.Conv(32, 3, padding="CAUSAL", kernel_dilation=2 ** (layer % 4))
            x = x + nn.gelu(conv(nn.LayerNorm()(x)))
        return x / int(x.shape[1]) if self.needs_ints else x


def _deep(layers: int, needs_ints: bool = False) -> tuple[Function, jax.Array, Any]:
    model, x = Deep(layers, needs_ints), random((2, 1024, 32))
    types = jax.eval_shape(model.init, jax.random.key(0), x)
    weights = jax.tree.map(lambda t: np.full(t.shape, 0.01, t.dtype), types)
    return lambda x, weights: model.apply(weights, x), x, jax.device_put(weights)  # type: ignore[return-value]


def _network(name: str, shape: tuple[int, ...]) -> tuple[Function, jax.Array, Any]:
    row = models.build(name, getattr(networks, name), shape, training=False)
    assert row.plain
    return row.plain, row.x, row.parameters[0]


def _plain(f: Function, x: jax.Array, weights: Any) -> Any:
    return jax.jit(f)(x, weights)


def _stream(f: Function, x: jax.Array, weights: Any) -> Any:
    stream = streaming.Stream(f, x[:, :8], weights)
    return stream.step(stream.initial_state(), x[:, :8], weights, sizes=[8] * len(x))


def _tiles(f: Function, x: jax.Array, weights: Any) -> Any:
    return tiling.apply(lambda x: f(x, weights), x, x.shape[1] // 2)


def _ragged(f: Function, x: jax.Array, weights: Any) -> Any:
    def run(x: jax.Array, sizes: jax.Array, weights: Any) -> Any:
        return ragged.apply(lambda x: f(x, weights), x, sizes)

    return jax.jit(run)(x, np.array([x.shape[1:-1]] * len(x)), weights)


_CLIENTS = {"stream": _stream, "tiles": _tiles, "ragged": _ragged}
SPECS = [
    {"name": name, "build": build, "clients": clients.split()}
    for name, build, clients in [
        ("ResNet-50", partial(_network, "resnet", (2, 224, 224, 3)), "tiles ragged"),
        ("VAE decoder", partial(_network, "decoder", (2, 16, 16, 4)), "tiles ragged"),
        ("HiFi-GAN", partial(_network, "hifigan", (2, 128, 80)), "stream tiles ragged"),
        ("30 layers", partial(_deep, 30), "stream tiles ragged"),
        ("300 layers", partial(_deep, 300), "stream tiles ragged"),
        ("30 layers that need real ints", partial(_deep, 30, True), "ragged"),
    ]
]


def _measure(build: Callable[[], Any], client: Callable[..., Any]) -> tuple[float, float]:
    f, *arguments = jax.block_until_ready(build())
    start = time.perf_counter()
    jax.block_until_ready(client(f, *arguments))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def line(spec: dict[str, Any]) -> str:
    """The clients' times are multiples of plain `jit`'s."""

    def measure(client: Callable[..., Any]) -> tuple[float, float]:
        # A spawned process would report its parent's peak of memory as its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(_measure, spec["build"], client).result()

    plain, _ = measure(_plain)
    found = {name: measure(_CLIENTS[name]) for name in spec["clients"]}
    cells = [f"{found[name][0] / plain:.1f}" if name in found else "" for name in _CLIENTS]
    memory = max(gigabytes for _, gigabytes in found.values())
    return f"| {spec['name']} | {plain:.1f} | {' | '.join(cells)} | {memory:.1f} |"
