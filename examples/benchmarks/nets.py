"""The layers that the models are written in, from Flax and from PyTorch.

Each layer with parameters takes the next ones from a list, so both libraries get the same weights.
"""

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
from benchmarks import convolutions
from benchmarks.convolutions import Spec

EPSILON, GROUPS = 1e-5, 32


class Net:
    def __init__(self, parameters: Iterable[Any], training: bool) -> None:
        self.parameters, self.training = iter(parameters), training

    def conv(self, x: Any, features: int, window: int, stride: int = 1, **spec: Any) -> Any:
        spec = {"op": "conv", "padding": window // 2 * spec.get("dilation", 1)} | spec
        return self.convolve(x, spec | {"features": features, "window": window, "stride": stride})

    def up(self, x: Any, features: int, window: int, stride: int, **spec: Any) -> Any:
        spec = {"op": "conv_transpose", "padding": (window - stride) // 2} | spec
        return self.convolve(x, spec | {"features": features, "window": window, "stride": stride})

    def convolve(self, x: Any, spec: Spec) -> Any:
        raise NotImplementedError


class InFlax(Net):
    """Channels are last, and nothing is jaxpad's."""

    version = 1  # Among those of a convolution.
    relu, silu, sigmoid, tanh = map(staticmethod, (nn.relu, nn.silu, nn.sigmoid, nn.tanh))
    relu6 = staticmethod(nn.relu6)
    gelu = staticmethod(partial(nn.gelu, approximate=False))
    leaky_relu = staticmethod(partial(nn.leaky_relu, negative_slope=0.1))

    def take(self, shape: tuple[int, ...], mean: float = 0, spec: Spec | None = None) -> Any:
        """The arguments describe the parameter, for `Drawing`."""
        return next(self.parameters)

    def convolve(self, x: Any, spec: Spec) -> Any:
        rank = x.ndim - 2
        kernel = self.take(convolutions.kernel_shape(spec, x.shape[-1], rank), spec=spec)
        bias = [self.take(kernel.shape[-1:])] if spec.get("bias", True) else []
        layer = getattr(convolutions, spec["op"])(spec, rank)[self.version]
        return layer(x, *(array.astype(x.dtype) for array in (kernel, *bias)))

    def dense(self, x: Any, features: int) -> Any:
        parameters = {"kernel": self.take((x.shape[-1], features)), "bias": self.take((features,))}
        return nn.Dense(features, dtype=x.dtype).apply({"params": parameters}, x)

    def norm(self, x: Any, kind: str, gain: float = 1) -> Any:
        module: Any = {
            "batch": partial(nn.BatchNorm, use_running_average=not self.training),
            "group": partial(nn.GroupNorm, GROUPS),
            "instance": nn.InstanceNorm,
            "layer": nn.LayerNorm,
        }[kind]
        shape = x.shape[-1:]
        variables = {"params": {"scale": self.take(shape, mean=gain), "bias": self.take(shape)}}
        if kind == "batch" and not self.training:
            variables["batch_stats"] = {"mean": self.take(shape), "var": self.take(shape, mean=1)}
        return module(epsilon=EPSILON, dtype=x.dtype).apply(variables, x, mutable="batch_stats")[0]

    def scale(self, x: Any) -> Any:
        return x * self.take(x.shape[-1:]).astype(x.dtype)

    def attend(self, *grids: Any) -> Any:
        rows = (grid.reshape(len(grid), -1, 1, grid.shape[-1]) for grid in grids)
        return nn.dot_product_attention(*rows).reshape(grids[0].shape)

    def max_pool(self, x: Any, size: int, stride: int) -> Any:
        return nn.max_pool(x, (size, size), (stride, stride), [(size // 2, size // 2)] * 2)

    def doubled(self, x: Any) -> Any:
        items, height, width, channels = x.shape
        return jax.image.resize(x, (items, 2 * height, 2 * width, channels), "nearest")

    def join(self, *grids: Any) -> Any:
        return jnp.concatenate(grids, -1)

    def mean(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=True)

    def channels(self, x: Any) -> int:
        return x.shape[-1]


class ByHand(InFlax):
    """With jaxpad's layers in place of the others."""

    version = 0

    def max_pool(self, x: Any, size: int, stride: int) -> Any:
        return jaxpad.max_pool(x, (size, size), stride, size // 2)

    def doubled(self, x: Any) -> Any:
        return jaxpad.resize(x, scale=(2, 2), method="nearest")


class Drawing(InFlax):
    """Makes each parameter when a layer first takes it, in both libraries' layouts."""

    def __init__(self, training: bool) -> None:
        super().__init__((), training)
        self.drawn: list[tuple[Any, Spec | None]] = []
        self._rng = np.random.default_rng(1)

    def take(self, shape: tuple[int, ...], mean: float = 0, spec: Spec | None = None) -> Any:
        spread = math.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.1
        self.drawn.append((mean + spread * self._rng.standard_normal(shape, np.float32), spec))
        return jnp.zeros(shape)

    def for_flax(self) -> list[jax.Array]:
        return [jnp.asarray(array) for array, _ in self.drawn]

    def for_torch(self) -> list[Any]:
        return [convolutions.to_torch(spec, a) if spec else a.T for a, spec in self.drawn]


class InTorch(Net):
    """Channels are first, however they lie in memory."""

    relu, silu, sigmoid, tanh = map(staticmethod, (F.relu, F.silu, F.sigmoid, F.tanh))
    gelu, relu6 = staticmethod(F.gelu), staticmethod(F.relu6)
    leaky_relu = staticmethod(partial(F.leaky_relu, negative_slope=0.1))

    def convolve(self, x: Any, spec: Spec) -> Any:
        kernel = next(self.parameters)
        bias = next(self.parameters) if spec.get("bias", True) else None
        return getattr(convolutions, spec["op"])(spec, x.ndim - 2)[2](x, kernel, bias)

    def dense(self, x: Any, features: int) -> Any:
        weight, bias = next(self.parameters), next(self.parameters)
        return F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)

    def norm(self, x: Any, kind: str, gain: float = 1) -> Any:
        options = {"weight": next(self.parameters), "bias": next(self.parameters), "eps": EPSILON}
        if kind == "layer":
            return F.layer_norm(x.permute(0, 2, 3, 1), options["bias"].shape, **options).permute(
                0, 3, 1, 2
            )
        if kind == "batch" and self.training:
            return F.batch_norm(x, None, None, training=True, **options)
        if kind == "batch":
            return F.batch_norm(x, next(self.parameters), next(self.parameters), **options)
        if kind == "group":
            return F.group_norm(x, GROUPS, **options)
        return F.instance_norm(x, **options)

    def scale(self, x: Any) -> Any:
        return x * next(self.parameters)[:, None, None]

    def attend(self, *grids: Any) -> Any:
        rows = (grid.flatten(2).transpose(1, 2)[:, None] for grid in grids)
        return F.scaled_dot_product_attention(*rows)[:, 0].transpose(1, 2).reshape(grids[0].shape)

    def max_pool(self, x: Any, size: int, stride: int) -> Any:
        return F.max_pool2d(x, size, stride, size // 2)

    def doubled(self, x: Any) -> Any:
        return F.interpolate(x, scale_factor=2)

    def join(self, *grids: Any) -> Any:
        return torch.cat(grids, 1)

    def mean(self, x: Any) -> Any:
        return x.mean((2, 3), True)

    def channels(self, x: Any) -> int:
        return x.shape[1]
