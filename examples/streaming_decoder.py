"""Runs a causal two-layer decoder on chunks as they arrive, and checks it against one shot."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from compare import require_match
from jaxpad.linen import ConvTranspose, StreamingConvTranspose

LAYERS = [(16, 8, 4), (1, 10, 5)]  # Features, kernel size and stride.


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for i, layer in enumerate(LAYERS):
            x = ConvTranspose(*layer, padding="CAUSAL", name=f"up{i}")(nn.elu(x))
        return x


class StreamingDecoder(nn.Module):
    """It has the parameters of `Decoder`, and a carry per layer."""

    @nn.compact
    def __call__(self, carries: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        carries = list(carries)
        for i, layer in enumerate(LAYERS):
            carries[i], x = StreamingConvTranspose(*layer, name=f"up{i}")(carries[i], nn.elu(x))
        return carries, x


def silence(batch: int, channels: int) -> list[jax.Array]:
    inputs = [channels, *(features for features, _, _ in LAYERS)]
    return [
        StreamingConvTranspose(*layer).initialize_carry((batch, 1, n))
        for layer, n in zip(LAYERS, inputs)
    ]


def main() -> None:
    codes = jax.random.normal(jax.random.key(0), (2, 24, 32))
    expected, variables = Decoder().init_with_output(jax.random.key(1), codes)

    @jax.jit
    def step(carries: list[jax.Array], chunk: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        return StreamingDecoder().apply(variables, carries, chunk)  # type: ignore[return-value]

    carries, pieces = silence(2, 32), []
    for chunk in jnp.split(codes, [1, 8, 9], axis=1):
        carries, samples = step(carries, chunk)
        pieces.append(samples)
        print(f"{chunk.shape[1]:2} frames in, {samples.shape[1]:3} samples out")
    require_match("uneven chunks", jnp.concatenate(pieces, 1), expected, 1e-5)

    _, frames = jax.lax.scan(step, silence(2, 32), jnp.moveaxis(codes, 1, 0)[:, :, None])
    require_match("one frame at a time in lax.scan", jnp.concatenate(frames, 1), expected, 1e-5)


if __name__ == "__main__":
    main()
