"""Streams a causal audio encoder and decoder, checks them against one shot, and times a chunk."""

import math
import statistics
import time
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from compare import require_match
from jaxpad import streaming
from jaxpad.linen import Conv, ConvTranspose

RATE, STRIDES, WIDTH = 24_000, (2, 4, 5, 8), 16
HOP = math.prod(STRIDES)


def conv(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
    return Conv(features, size, stride, [(size - stride, 0)])(x)


def residual(x: jax.Array) -> jax.Array:
    return x + conv(nn.elu(conv(nn.elu(x), x.shape[-1] // 2, 3)), x.shape[-1], 1)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, audio: jax.Array) -> jax.Array:
        x = conv(audio, WIDTH, 7)
        for stride in STRIDES:
            x = conv(nn.elu(residual(x)), 2 * x.shape[-1], 2 * stride, stride)
        return x


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stride in reversed(STRIDES):
            x = residual(ConvTranspose(x.shape[-1] // 2, 2 * stride, stride, "CAUSAL")(nn.elu(x)))
        return conv(nn.elu(x), 1, 7)


def main() -> None:
    codec = nn.Sequential([Encoder(), Decoder()])
    audio = jax.random.normal(jax.random.key(0), (1, 150 * HOP, 1))
    expected, variables = jax.jit(codec.init_with_output)(jax.random.key(1), audio)

    chunks = jnp.split(audio, 75, axis=1)
    fresh = state = streaming.initial_state(codec, variables, chunks[0])
    step = jax.jit(partial(streaming.apply, codec))
    pieces, seconds = [], []
    for chunk in chunks:
        start = time.perf_counter()
        state, samples = jax.block_until_ready(step(variables, state, chunk))
        seconds.append(time.perf_counter() - start)
        pieces.append(samples)
    require_match("a loop over chunks", jnp.concatenate(pieces, 1), expected, 1e-5)

    hops: Any = jnp.stack(jnp.split(audio, 150, axis=1))
    _, outputs = jax.lax.scan(partial(step, variables), fresh, hops)
    require_match("one hop at a time in lax.scan", outputs.reshape(audio.shape), expected, 1e-5)

    duration = chunks[0].shape[1] / RATE
    for name, part in ("early", seconds[1:21]), ("late", seconds[-20:]):
        each = statistics.median(part)
        print(
            f"{name} chunks: {1000 * each:.2f} ms for {1000 * duration:.1f} ms of audio, "
            f"{duration / each:.0f} times real time"
        )


if __name__ == "__main__":
    main()
