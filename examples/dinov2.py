"""Runs a pretrained DINOv2 at a size that it was not stored for, and checks it in PyTorch.

The checkpoint holds position embeddings for 37 x 37 patches. Any other picture needs them resized,
with PyTorch's cubic filter.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import photos
from compare import require_match
from jaxpad.torchlike import functional

MODEL = "facebook/dinov2-small"
PATCH, STORED, LAYERS, HEADS, WIDTH = 14, 37, 12, 6, 384
SIZE = (16 * PATCH, 23 * PATCH)
RESIZE = partial(functional.interpolate, mode="bicubic")


def embed(weights: Any, picture: jax.Array, resize: Callable[..., jax.Array] = RESIZE) -> jax.Array:
    """The tokens of a picture of shape (1, 3, height, width)."""
    picture = functional.interpolate(picture, SIZE, mode="bicubic", antialias=True)
    patches = functional.unfold(picture, PATCH, stride=PATCH)[0].T
    projection = weights["embeddings.patch_embeddings.projection.weight"].reshape(WIDTH, -1)
    tokens = patches @ projection.T + weights["embeddings.patch_embeddings.projection.bias"]

    first, stored = jnp.split(weights["embeddings.position_embeddings"][0], [1])
    grid = resize(stored.T.reshape(1, WIDTH, STORED, STORED), [n // PATCH for n in SIZE])
    positions = grid.reshape(WIDTH, -1).T
    return jnp.concatenate([weights["embeddings.cls_token"][0] + first, tokens + positions])


def embed_in_torch(weights: Any, picture: torch.Tensor) -> torch.Tensor:
    picture = F.interpolate(picture, SIZE, mode="bicubic", antialias=True)
    weight, bias = (
        weights[f"embeddings.patch_embeddings.projection.{n}"] for n in ("weight", "bias")
    )
    tokens = F.conv2d(picture, weight, bias, stride=PATCH)

    first, stored = weights["embeddings.position_embeddings"][0].split([1, STORED**2])
    grid = F.interpolate(
        stored.T.reshape(1, WIDTH, STORED, STORED), tokens.shape[2:], mode="bicubic"
    )
    return torch.cat([weights["embeddings.cls_token"][0] + first, (tokens + grid).flatten(2)[0].T])


def encode(weights: Any, x: Any, ops: Any) -> Any:
    """The transformer, in either library. `ops` has its `softmax` and its `erf`."""

    def affine(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        x = x - x.mean(-1)[:, None]
        x = x / ((x * x).mean(-1)[:, None] + 1e-6) ** 0.5
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        y = norm(x, f"{layer}.norm1")
        q, k, v = (
            affine(y, f"{layer}.attention.attention.{name}")
            .reshape(len(x), HEADS, -1)
            .swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        y = (
            (ops.softmax(q @ k.mT / q.shape[-1] ** 0.5, axis=-1) @ v)
            .swapaxes(0, 1)
            .reshape(x.shape)
        )
        y = affine(y, f"{layer}.attention.output.dense")
        x = x + weights[f"{layer}.layer_scale1.lambda1"] * y
        y = affine(norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1")
        y = affine(y * (1 + ops.erf(y / 2**0.5)) / 2, f"{layer}.mlp.fc2")
        x = x + weights[f"{layer}.layer_scale2.lambda1"] * y
    return norm(x, "layernorm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, nargs="?", default=photos.bundled("chelsea.png"))
    pixels = (photos.read(parser.parse_args().image) - [0.485, 0.456, 0.406]) / [
        0.229,
        0.224,
        0.225,
    ]
    picture = np.moveaxis(pixels, -1, 0)[None].astype(np.float32)
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    tensors = {name: torch.tensor(array) for name, array in weights.items()}
    expected = encode(tensors, embed_in_torch(tensors, torch.tensor(picture)), torch).numpy()

    with jax.default_matmul_precision("highest"):
        transformer = jax.jit(partial(encode, ops=jax.scipy.special))
        features = transformer(weights, embed(weights, jnp.asarray(picture)))
        require_match(f"features {features.shape}", features, expected, 1e-4)

        def resize_in_jax(grid: jax.Array, size: list[int]) -> jax.Array:
            return jax.image.resize(grid, (1, WIDTH, *size), "cubic")

        others = transformer(weights, embed(weights, jnp.asarray(picture), resize_in_jax))
    error = np.abs(others - expected).max() / np.abs(expected).max()
    print(f"with jax.image.resize for the positions, the relative error is {error:.1e}")


if __name__ == "__main__":
    main()
