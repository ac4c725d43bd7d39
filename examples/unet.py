"""A small denoising U-Net. It uses nothing of jaxpad's but Flax's own names and fields."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxpad
import jaxpad.linen


class UNet(nn.Module):
    """With `plain` it runs on Flax's layers. One checkpoint serves both."""

    widths: tuple[int, ...] = (16, 32, 64)
    plain: bool = False

    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        layers: Any = nn if self.plain else jaxpad.linen
        max_pool = nn.max_pool if self.plain else jaxpad.max_pool

        def block(x: jax.Array, width: int) -> jax.Array:
            return nn.relu(layers.Conv(width, (3, 3), padding="REFLECT")(x))

        x, skips = noisy - 0.5, []
        for width in self.widths[:-1]:
            skips.append(block(x, width))
            x = max_pool(skips[-1], (2, 2), (2, 2), "SAME")
        x = block(x, self.widths[-1])
        for skip in reversed(skips):
            *_, height, length, width = skip.shape
            x = layers.ConvTranspose(width, (2, 2), (2, 2))(x)[..., :height, :length, :]
            x = block(jnp.concatenate([x, skip], -1), width)
        return noisy - layers.Conv(noisy.shape[-1], (1, 1), kernel_init=nn.initializers.zeros)(x)
