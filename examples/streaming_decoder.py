"""Serves several callers in one batch, with a small codec that is written in plain Flax.

The codec has convolutions, an LSTM, and attention over a window. It knows nothing of streams. Each
caller's output is checked against the codec's on that caller's whole signal.
"""

import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from compare import require_match
from jaxpad import streaming

RATE, STRIDES, WIDTH, WINDOW = 24_000, (2, 4, 5, 8), 8, 16
HOP = math.prod(STRIDES)
SLOTS, FRAMES = 3, 2 * HOP  # The callers in a batch, and the samples in a chunk.


def rotary(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None] * 1e4 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


class Codec(nn.Module):
    @nn.compact
    def __call__(self, audio: jax.Array) -> jax.Array:
        x = nn.Conv(WIDTH, 7, padding="CAUSAL")(audio)
        for stride in STRIDES:
            x = nn.Conv(2 * x.shape[-1], 2 * stride, stride, "CAUSAL")(nn.elu(x))

        x = x + jnp.asarray(nn.RNN(nn.OptimizedLSTMCell(x.shape[-1]))(x))
        age = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        normed, mask = nn.LayerNorm()(x), (age >= 0) & (age < WINDOW)
        x = x + nn.MultiHeadAttention(4)(rotary(normed), rotary(normed), normed, mask=mask)

        for stride in reversed(STRIDES):  # These look ahead a little.
            x = nn.ConvTranspose(x.shape[-1] // 2, (2 * stride,), (stride,))(nn.elu(x))
        return nn.Conv(1, 7)(nn.elu(x))[:, : audio.shape[1]]


def codec(audio: jax.Array, variables: Any) -> Any:
    return Codec().apply(variables, audio)


@dataclass
class Caller:
    audio: np.ndarray
    sent: int = 0
    received: list[np.ndarray] = field(default_factory=list)

    def next_samples(self) -> np.ndarray:
        self.sent += FRAMES
        return self.audio[self.sent - FRAMES : self.sent]


def serve(stream: streaming.Stream, variables: Any, callers: list[Caller]) -> list[float]:
    """Gives each caller a slot as soon as one is free. Returns the seconds that each step took."""

    @jax.jit
    def step(state: Any, variables: Any, is_new: Any, chunk: Any, sizes: Any) -> Any:
        state, y, valid = stream.step(
            streaming.restart(state, is_new), chunk, variables, sizes=sizes
        )
        return state, (y, valid, stream.finished(state))

    state, waiting, seconds = stream.initial_state(), list(callers), []
    slots: dict[int, Caller] = {}
    while waiting or slots:
        is_new, sizes = np.zeros(SLOTS, bool), np.zeros(SLOTS, np.int32)
        chunk = np.zeros((SLOTS, FRAMES, 1), np.float32)
        for slot in range(SLOTS):
            if slot not in slots and waiting:
                slots[slot], is_new[slot] = waiting.pop(0), True
            if slot in slots:
                samples = slots[slot].next_samples()
                chunk[slot, : len(samples)], sizes[slot] = samples, len(samples)

        start = time.perf_counter()
        state, results = step(state, variables, is_new, chunk, sizes)
        y, valid, is_finished = jax.device_get(results)
        seconds.append(time.perf_counter() - start)

        for slot, caller in list(slots.items()):
            caller.received.append(y[slot, valid[slot]])
            if is_finished[slot]:
                del slots[slot]
    return seconds


def main() -> None:
    rng, chunk = np.random.default_rng(0), jnp.zeros((SLOTS, FRAMES, 1))
    callers = [
        Caller(rng.standard_normal((n, 1), "f")) for n in (24_000, 9_001, 15_555, 7_000, 640)
    ]
    variables = jax.jit(Codec().init)(jax.random.key(0), chunk)
    with jax.default_matmul_precision("highest"):
        stream = streaming.Stream(codec, chunk, variables)
        print(f"The look-ahead of the codec, in samples, is {stream.delay}.")
        each = statistics.median(serve(stream, variables, callers))
        for number, caller in enumerate(callers, 1):
            whole = jax.jit(codec)(caller.audio[None], variables)[0]
            require_match(f"caller {number}", np.concatenate(caller.received), whole, 1e-4)
    print(f"A step takes {1000 * each:.2f} ms, for {SLOTS} times {FRAMES / RATE:.3f} s of audio.")


if __name__ == "__main__":
    main()
