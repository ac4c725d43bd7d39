"""Transcribes clips of different lengths in one batch, with a wav2vec 2.0 that has no masks.

The model normalises each clip over its whole length, and attends to all of it, so padding changes
its answers. Under `ragged.apply`, each clip gets the logits that it gets alone, from one compile.
"""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import onnx
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxpad
import piper
from compare import require_match

MODEL = "facebook/wav2vec2-base-960h"
PHRASES = [
    "ɡˈʊd mˈɔːɹnɪŋ.",  # noqa: RUF001
    "ðə wˈɛðɚɹ ɪz vˈɛɹi fˈaɪn tədˈeɪ.",  # noqa: RUF001
    "ʃiː wˈɔːkt slˈoʊli dˈaʊn ðə ɹˈoʊd tə ðɪ ˈoʊld hˈaʊs.",  # noqa: RUF001
]
VOICE_RATE, MODEL_RATE = 22_050, 16_000
WIDTH, HEADS = 768, 12
gelu = partial(nn.gelu, approximate=False)  # These two are PyTorch's defaults, and not Flax's.
LayerNorm = partial(nn.LayerNorm, epsilon=1e-5)


class Wav2Vec2(nn.Module):
    """Its layers are named as in the checkpoint."""

    @nn.compact
    def __call__(self, audio: jax.Array) -> jax.Array:
        x = (audio - audio.mean(1, keepdims=True)) / (audio.var(1, keepdims=True) + 1e-7) ** 0.5
        for layer, (size, stride) in enumerate([(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 2]):
            name = f"feature_extractor.conv_layers.{layer}"
            x = nn.Conv(512, size, stride, "VALID", use_bias=False, name=f"{name}.conv")(x)
            if layer == 0:
                x = nn.GroupNorm(512, epsilon=1e-5, name=f"{name}.layer_norm")(x)
            x = gelu(x)
        x = LayerNorm(name="feature_projection.layer_norm")(x)
        x = nn.Dense(WIDTH, name="feature_projection.projection")(x)
        name = "encoder.pos_conv_embed.conv"
        x += gelu(nn.Conv(WIDTH, 128, padding=[(64, 63)], feature_group_count=16, name=name)(x))
        x = LayerNorm(name="encoder.layer_norm")(x)
        for layer in range(12):
            x = self.block(x, f"encoder.layers.{layer}")
        return nn.Dense(32, name="lm_head")(x)

    def block(self, x: jax.Array, name: str) -> jax.Array:
        projected = (nn.Dense(WIDTH, name=f"{name}.attention.{part}_proj")(x) for part in "qkv")
        query, key, value = (y.reshape(*x.shape[:2], HEADS, -1) for y in projected)
        y = nn.dot_product_attention(query, key, value).reshape(x.shape)
        y = nn.Dense(WIDTH, name=f"{name}.attention.out_proj")(y)
        x = LayerNorm(name=f"{name}.layer_norm")(x + y)
        y = gelu(nn.Dense(4 * WIDTH, name=f"{name}.feed_forward.intermediate_dense")(x))
        y = nn.Dense(WIDTH, name=f"{name}.feed_forward.output_dense")(y)
        return LayerNorm(name=f"{name}.final_layer_norm")(x + y)


def load_variables() -> Any:
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    normed = "wav2vec2.encoder.pos_conv_embed.conv.weight"
    length, direction = weights.pop(f"{normed}_g"), weights.pop(f"{normed}_v")
    weights[normed] = length * direction / np.linalg.norm(direction, axis=(0, 1), keepdims=True)
    variables = {}
    for key, array in weights.items():
        layer, field = key.removeprefix("wav2vec2.").rsplit(".", 1)
        if field == "weight":
            field = "scale" if array.ndim == 1 else "kernel"
        variables["params", layer, field] = jax.device_put(array.T)
    return unflatten_dict(variables)


def spoken(phonemes: str) -> jax.Array:
    """A clip of shape (samples, 1), in a Piper voice."""
    voice = onnx.load(hf_hub_download(piper.REPOSITORY, piper.VOICE))
    audio = piper.speak(voice, ["output"], phonemes)["output"].reshape(-1, 1)
    return jaxpad.resize(audio, scale=[MODEL_RATE / VOICE_RATE], method="lanczos", antialias=True)


def transcript(logits: Any) -> str:
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_text("utf-8"))
    letters = {number: letter for letter, number in vocabulary.items()} | {0: "", 4: " "}
    return "".join(letters[n] for n, _ in itertools.groupby(logits.argmax(-1).tolist())).strip()


@jax.jit
def ragged_logits(variables: Any, batch: jax.Array, sizes: jax.Array) -> tuple[Any, Any]:
    return jaxpad.ragged.apply(partial(Wav2Vec2().apply, variables), batch, sizes)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round more by default.
    variables, clips = load_variables(), list(map(spoken, PHRASES))
    sizes = np.array([[len(clip)] for clip in clips])
    batch = np.stack([jaxpad.pad_to(clip, sizes.max(0)) for clip in clips])

    logits, frames = ragged_logits(variables, batch, sizes)
    plain = jax.jit(jaxpad.accelerate(Wav2Vec2().apply))  # It compiles again for every length.
    for clip, ours, (count,), padded in zip(clips, logits, frames, plain(variables, batch)):
        alone = plain(variables, clip[None])[0]
        require_match(transcript(ours[:count]), ours[:count], alone, 1e-3)
        error = abs(padded[:count] - alone).max() / abs(alone).max()
        print(f"  With padding and no jaxpad, the relative error is {error:.1e}.")


if __name__ == "__main__":
    main()
