"""Whole training steps, with the same weights in all three versions."""

from typing import Any

import flax.linen as nn
import jax
import torch
import torch.nn.functional as F

import jaxpad
import jaxpad.linen
from benchmarks.layers import Function, Row, random
from unet import UNet


class Generator(nn.Module):
    """DCGAN's generator for 64 x 64 images, without the batch norms."""

    plain: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        ConvTranspose = nn.ConvTranspose if self.plain else jaxpad.linen.ConvTranspose
        x = ConvTranspose(512, (4, 4), padding="VALID")(x)
        for features in 256, 128, 64, 3:
            x = ConvTranspose(features, (4, 4), (2, 2))(nn.relu(x))
        return nn.tanh(x)


def _torch_generator(x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    first, *others = zip(parameters[::2], parameters[1::2])
    x = F.conv_transpose2d(x, *first)
    for weight, bias in others:
        x = F.conv_transpose2d(x.relu(), weight, bias, 2, 1)
    return x.tanh()


def _torch_unet(noisy: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    layers = list(zip(parameters[::2], parameters[1::2]))
    upsampling, convolutions = iter(layers[:2]), iter(layers[2:])

    def block(x: torch.Tensor) -> torch.Tensor:
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), *next(convolutions)).relu()

    x, skips = noisy - 0.5, []
    for _ in range(2):
        skips.append(block(x))
        x = F.max_pool2d(skips[-1], 2)
    x = block(x)
    for skip in reversed(skips):
        x = block(torch.cat([F.conv_transpose2d(x, *next(upsampling), stride=2), skip], 1))
    return noisy - F.conv2d(x, *next(convolutions))


def build(name: str, model: Any, in_torch: Function, shape: tuple[int, ...]) -> Row:
    x = random(shape)
    variables = jax.tree.map(
        lambda a: a + 0.01 * random(a.shape), model().init(jax.random.key(0), x)
    )
    tensors = []
    for layer, arrays in sorted(variables["params"].items()):
        kernel = arrays["kernel"]
        is_transposed = layer.startswith("ConvTranspose")
        tensors += [
            jaxpad.kernel_to_torch(kernel) if is_transposed else kernel.transpose(3, 2, 0, 1)
        ]
        tensors += [arrays["bias"]]
    return Row(
        name,
        x,
        lambda x, variables: model().apply(variables, x),
        lambda x, variables: model(plain=True).apply(variables, x),
        in_torch,
        [variables],
        tensors,
        trains=True,
    )


SPECS = [
    {"name": "U-Net step", "model": UNet, "in_torch": _torch_unet, "shape": [8, 48, 48, 3]},
    {
        "name": "DCGAN step",
        "model": Generator,
        "in_torch": _torch_generator,
        "shape": [16, 1, 1, 100],
    },
]
