"""Classifies a photograph with a pretrained ResNet-18 ported to Flax, and checks it in PyTorch."""

import argparse
import json
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch
import torch.nn.functional as F
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import photos
from compare import require_match
from jaxpad import torchlike

MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # Its configuration names the ImageNet classes, and timm's does not.
BLOCKS = [
    (f"layer{stage}.{block}", width, 2 if stage > 1 and block == 0 else 1)
    for stage, width in enumerate([64, 128, 256, 512], start=1)
    for block in range(2)
]
Weights = dict[str, np.ndarray]


class ResNet18(nn.Module):
    """Channels last, with the layers named as in the checkpoint."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(self.conv_norm(x, "conv1", "bn1", 64, 7, 2))
        x = torchlike.MaxPool2d(kernel_size=3, stride=2, padding=1, channels_first=False)(x)
        for name, width, stride in BLOCKS:
            y = nn.relu(self.conv_norm(x, f"{name}.conv1", f"{name}.bn1", width, 3, stride))
            y = self.conv_norm(y, f"{name}.conv2", f"{name}.bn2", width, 3, 1)
            if stride > 1:
                x = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", width, 1, 2)
            x = nn.relu(x + y)
        x = torchlike.AdaptiveAvgPool2d(1, channels_first=False)(x)
        return nn.Dense(1000, name="fc")(x[:, 0, 0])

    def conv_norm(
        self, x: jax.Array, conv: str, norm: str, width: int, size: int, stride: int
    ) -> jax.Array:
        geometry = x.shape[-1], width, size, stride, size // 2
        x = torchlike.Conv2d(*geometry, bias=False, channels_first=False, name=conv)(x)
        return nn.BatchNorm(use_running_average=True, name=norm)(x)


def to_variables(weights: Weights) -> Any:
    variables = {}
    for key, array in weights.items():
        layer, field = key.rsplit(".", 1)
        if array.ndim == 4:
            variables["params", layer, field] = array
        elif array.ndim == 2:
            variables["params", layer, "kernel"] = array.T
        elif field in ("weight", "bias"):
            variables["params", layer, field.replace("weight", "scale")] = array
        elif field.startswith("running_"):
            variables["batch_stats", layer, field.removeprefix("running_")] = array
    return unflatten_dict(variables)


def logits_in_torch(weights: Weights, images: np.ndarray) -> np.ndarray:
    tensors = {key: torch.tensor(array) for key, array in weights.items()}

    def conv_norm(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        weight = tensors[f"{conv}.weight"]
        fields = "running_mean", "running_var", "weight", "bias"
        mean, variance, scale, bias = (tensors[f"{norm}.{field}"] for field in fields)
        x = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return F.batch_norm(x, mean, variance, scale, bias)

    x = conv_norm(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    x = F.max_pool2d(x, kernel_size=3, stride=2, padding=1)
    for name, _, stride in BLOCKS:
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + y).relu()
    x = F.adaptive_avg_pool2d(x, 1).flatten(1)
    return F.linear(x, tensors["fc.weight"], tensors["fc.bias"]).numpy()


def read_config(repository: str) -> Any:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", type=Path, default=photos.bundled("chelsea.png"))
    photograph = photos.read(parser.parse_args().photograph)
    jax.config.update("jax_default_matmul_precision", "highest")  # GPUs round more by default.

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    statistics, labels = read_config(MODEL)["pretrained_cfg"], read_config(LABELS)["id2label"]
    for size in 224, 225:
        image = (photos.square(photograph, size) - statistics["mean"]) / statistics["std"]
        images = image[None].astype(np.float32)
        logits = jax.jit(ResNet18().apply)(to_variables(weights), images)
        require_match(f"{size}x{size} logits", logits, logits_in_torch(weights, images), 1e-4)
        for probability, index in zip(*jax.lax.top_k(jax.nn.softmax(logits[0]), 3)):
            print(f"  {probability:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
