"""One step of a stream, beside the ways to get as many frames without one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxpad
from benchmarks import timing
from benchmarks.layers import random
from jaxpad import linen, streaming, tiling

HEADER = (
    "| model | chunk | step, ms | the chunk with its whole context, ms | ratio | flops, over the "
    "whole call's |\n| --- | ---: | ---: | ---: | ---: | ---: |"
)


class PiperDecoder(nn.Module):
    """The HiFi-GAN of a medium Piper voice, with random weights."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = linen.Conv(256, 7)(x)
        for stride in 8, 8, 4:
            x = linen.ConvTranspose(x.shape[-1] // 2, 2 * stride, stride)(nn.leaky_relu(x, 0.1))
            branches = []
            for size, dilations in (3, (1, 2)), (5, (2, 6)), (7, (3, 12)):
                y = x
                for dilation in dilations:
                    y += linen.Conv(x.shape[-1], size, kernel_dilation=dilation)(
                        nn.leaky_relu(y, 0.1)
                    )
                branches.append(y)
            x = sum(branches) / jnp.float32(3)
        return jnp.tanh(linen.Conv(1, 7, use_bias=False)(nn.leaky_relu(x)))


class CausalCodec(nn.Module):
    """An encoder and a decoder like EnCodec's, without the LSTMs."""

    strides = 2, 4, 5, 8

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            return linen.Conv(features, size, stride, [(size - stride, 0)])(x)

        def residual(x: jax.Array) -> jax.Array:
            return x + conv(nn.elu(conv(nn.elu(x), x.shape[-1] // 2, 3)), x.shape[-1], 1)

        x = conv(x, 16, 7)
        for stride in self.strides:
            x = conv(nn.elu(residual(x)), 2 * x.shape[-1], 2 * stride, stride)
        for stride in reversed(self.strides):
            x = residual(
                linen.ConvTranspose(x.shape[-1] // 2, 2 * stride, stride, "CAUSAL")(nn.elu(x))
            )
        return conv(nn.elu(x), 1, 7)


def _flops(function: Callable[..., Any], *arguments: Any) -> float:
    with jaxpad.limit_cpu_kernels("jax"):
        costs: Any = jax.jit(function).lower(*arguments).compile().cost_analysis()
    return costs["flops"]


def line(spec: dict[str, Any]) -> str:
    model, chunk = spec["model"], random(spec["shape"])
    variables, (_, frames, channels) = jax.jit(model.init)(jax.random.key(0), chunk), chunk.shape

    def f(x: jax.Array, variables: Any) -> Any:
        return model.apply(variables, x)

    stream = streaming.Stream(f, chunk, variables)
    (reach,) = tiling.reach(partial(f, variables=variables), chunk)
    context = math.ceil(reach.before / reach.multiple) * reach.multiple + reach.after
    arguments = stream.initial_state(), chunk, variables
    step, window = timing.median_seconds(
        [
            partial(timing.wait_for, jax.jit(stream.step), *arguments),
            partial(
                timing.wait_for, jax.jit(f), random((1, frames + context, channels)), variables
            ),
        ]
    )
    whole = _flops(f, jax.ShapeDtypeStruct((1, 256 * frames, channels), "f"), variables) / 256
    figures = 1000 * step, 1000 * window, window / step, _flops(stream.step, *arguments) / whole
    return f"| {spec['name']} | {frames} | " + " | ".join(f"{n:.2f}" for n in figures) + " |"


SPECS = [
    *({"name": "Piper's decoder", "model": PiperDecoder(), "shape": (1, n, 192)} for n in (1, 8)),
    *({"name": "a causal codec", "model": CausalCodec(), "shape": (1, n, 1)} for n in (320, 2560)),
]
