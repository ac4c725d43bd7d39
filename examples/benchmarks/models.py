"""Whole training steps of a Flax model, under `accelerate` and as it is, and of PyTorch's."""

from functools import partial
from typing import Any

import jax

import jaxpad
from benchmarks import networks
from benchmarks.convolutions import Function
from benchmarks.layers import Row, random
from benchmarks.nets import Drawing, InFlax, InTorch


def build(name: str, model: Function, shape: tuple[int, ...]) -> Row:
    x, drawing = random(shape), Drawing()
    jax.eval_shape(partial(model, drawing), x)

    def in_flax(x: jax.Array, parameters: Any) -> Any:
        return model(InFlax(parameters), x)

    return Row(
        name,
        x,
        jaxpad.accelerate(in_flax),
        in_flax,
        lambda x, *parameters: model(InTorch(parameters), x),
        [drawing.for_flax()],
        drawing.for_torch(),
        trains=True,
    )


SPECS = [
    {"name": "ResNet-50", "model": networks.resnet, "shape": [8, 128, 128, 3]},
    {"name": "EfficientNet-B0", "model": networks.efficientnet, "shape": [8, 128, 128, 3]},
    {"name": "ConvNeXt", "model": networks.convnext, "shape": [8, 128, 128, 3]},
    {"name": "VAE decoder", "model": networks.decoder, "shape": [2, 16, 16, 4]},
    {"name": "nnU-Net", "model": networks.nnunet, "shape": [2, 32, 32, 32, 1]},
    {"name": "HiFi-GAN", "model": networks.hifigan, "shape": [4, 32, 80]},
]
MORE = [{"name": "DCGAN step", "model": networks.dcgan, "shape": [16, 1, 1, 100]}]
