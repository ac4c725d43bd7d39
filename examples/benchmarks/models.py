"""Whole training steps, with the same weights in jaxpad, in plain JAX and in PyTorch."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import jaxpad
from benchmarks import convolutions, networks
from benchmarks.convolutions import Function
from benchmarks.layers import Row, random

JAXPAD, PLAIN, TORCH = range(3)


class Net:
    """The layers of one library. They take their parameters from a list, in order."""

    def __init__(self, library: int, parameters: Iterable[Any]) -> None:
        self.library, self.parameters = library, iter(parameters)
        source: Any = F if library == TORCH else nn
        self.relu, self.tanh = source.relu, source.tanh
        self.leaky_relu = partial(source.leaky_relu, negative_slope=0.1)

    def conv(self, x: Any, features: int, window: int, stride: int = 1, **spec: Any) -> Any:
        spec |= {"op": "conv", "padding": window // 2 * spec.get("dilation", 1)}
        return self.apply(x, spec | {"features": features, "window": window, "stride": stride})

    def up(self, x: Any, features: int, window: int, stride: int, **spec: Any) -> Any:
        excess = window - stride
        spec = {"op": "conv_transpose", "padding": (excess + 1) // 2} | spec
        spec |= {"output_padding": excess % 2 * (stride > 1)}
        return self.apply(x, spec | {"features": features, "window": window, "stride": stride})

    def apply(self, x: Any, spec: dict[str, Any]) -> Any:
        layer: Any = getattr(convolutions, spec["op"])(spec, x.ndim - 2)[self.library]
        return layer(x, next(self.parameters), next(self.parameters))

    def max_pool(self, x: Any, size: int, stride: int) -> Any:
        rank, padding = x.ndim - 2, (size - 1) // 2
        if self.library == TORCH:
            return getattr(F, f"max_pool{rank}d")(x, size, stride, padding)
        pool: Any = jaxpad.max_pool if self.library == JAXPAD else nn.max_pool
        return pool(x, (size,) * rank, (stride,) * rank, ((padding, padding),) * rank)

    def join(self, *grids: Any) -> Any:
        return torch.cat(grids, 1) if self.library == TORCH else jnp.concatenate(grids, -1)

    def mean(self, x: Any) -> Any:
        return x.mean((2, 3), True) if self.library == TORCH else x.mean((1, 2), keepdims=True)


class _Drawing(Net):
    """Makes each layer's parameters when it first runs."""

    def __init__(self) -> None:
        super().__init__(JAXPAD, ())
        self.drawn: list[tuple[dict[str, Any], int, int]] = []

    def apply(self, x: Any, spec: dict[str, Any]) -> Any:
        self.drawn.append((spec, x.shape[-1], x.ndim - 2))
        self.parameters = iter([jnp.zeros(convolutions.kernel_shape(*self.drawn[-1])), None])
        return super().apply(x, spec)


def build(name: str, model: Function, shape: tuple[int, ...]) -> Row:
    x, drawing, rng = random(shape), _Drawing(), np.random.default_rng(1)
    jax.eval_shape(partial(model, drawing), x)
    ours, theirs = [], []
    for spec, channels, rank in drawing.drawn:
        sizes = convolutions.kernel_shape(spec, channels, rank)
        kernel = jnp.asarray(rng.normal(0, math.prod(sizes[:-1]) ** -0.5, sizes), "float32")
        bias = jnp.asarray(rng.normal(0, 0.1, sizes[-1]), "float32")
        ours += [kernel, bias]
        theirs += [convolutions.to_torch(spec, kernel), bias]
    return Row(
        name,
        x,
        lambda x, parameters: model(Net(JAXPAD, parameters), x),
        lambda x, parameters: model(Net(PLAIN, parameters), x),
        lambda x, *parameters: model(Net(TORCH, parameters), x),
        [ours],
        theirs,
        trains=True,
    )


SPECS = [
    {"name": "U-Net", "model": networks.unet, "shape": [4, 96, 96, 3]},
    {"name": "3-D U-Net", "model": networks.volume_unet, "shape": [2, 32, 32, 32, 1]},
    {"name": "ResNet-18", "model": networks.resnet, "shape": [8, 128, 128, 3]},
    {"name": "MobileNet", "model": networks.mobilenet, "shape": [8, 96, 96, 3]},
    {"name": "CycleGAN generator", "model": networks.cyclegan, "shape": [1, 128, 128, 3]},
    {"name": "vocoder", "model": networks.vocoder, "shape": [2, 32, 80]},
]
MORE = [{"name": "DCGAN step", "model": networks.dcgan, "shape": [16, 1, 1, 100]}]
