"""A small denoising U-Net, on jaxpad's layers or on those of JAX and Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxpad
import jaxpad.linen


class UNet(nn.Module):
    """The parameters are the same with and without `plain`, so one checkpoint serves both."""

    widths: tuple[int, ...] = (16, 32, 64)
    plain: bool = False

    @nn.compact
    def __call__(self, noisy: jax.Array) -> jax.Array:
        max_pool = nn.max_pool if self.plain else jaxpad.max_pool
        ConvTranspose = nn.ConvTranspose if self.plain else jaxpad.linen.ConvTranspose

        x, skips = noisy - 0.5, []
        for width in self.widths[:-1]:
            skips.append(self.block(x, width))
            x = max_pool(skips[-1], (2, 2), (2, 2), "SAME")
        x = self.block(x, self.widths[-1])
        for skip in reversed(skips):
            *_, height, length, width = skip.shape
            x = ConvTranspose(width, (2, 2), (2, 2))(x)[..., :height, :length, :]
            x = self.block(jnp.concatenate([x, skip], -1), width)
        return noisy - nn.Conv(noisy.shape[-1], (1, 1), kernel_init=nn.initializers.zeros)(x)

    def block(self, x: jax.Array, width: int) -> jax.Array:
        if self.plain:
            x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
        else:
            x = jaxpad.pad(x, (1, 1), mode="reflect")
        return nn.relu(nn.Conv(width, (3, 3), padding="VALID")(x))
