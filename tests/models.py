"""Small models of the usual kinds, in plain Flax. They know nothing of tiles or of sizes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests.support import normal


def variables_for(model, *inputs):
    def draw(path, array):
        values = normal(array.shape, array.size) / np.sqrt(np.prod(array.shape[:-1]), dtype="f")
        return 1 + values / 8 if path[-1].key in ("scale", "var") else values

    shapes = jax.eval_shape(model.init, jax.random.key(0), *inputs)
    return jax.tree.map_with_path(draw, shapes)


def window(x, size):
    return (size,) * (x.ndim - 2)


def space(x):
    return tuple(range(1, x.ndim - 1))


class Decoder(nn.Module):
    """As a diffusion model's: group norms, attention over the coarse grid, and a resize."""

    @nn.compact
    def __call__(self, x):
        def block(x):
            return x + nn.Conv(4, window(x, 3))(nn.silu(nn.GroupNorm(2)(x)))

        x = block(nn.Conv(4, window(x, 3))(x))
        tokens = nn.GroupNorm(2)(x).reshape(len(x), -1, 4)
        x = x + nn.MultiHeadAttention(2)(tokens).reshape(x.shape)
        return block(jax.image.resize(x, (len(x), *(2 * n for n in x.shape[1:-1]), 4), "nearest"))


class Classifier(nn.Module):
    """Batch norms in training, strided SAME layers, a squeeze-and-excitation gate, global pools."""

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(False)(nn.Conv(6, window(x, 5), 2)(x)))
        x = nn.max_pool(x, window(x, 3), window(x, 2), "SAME")
        y = nn.Conv(6, window(x, 3), feature_group_count=6)(x)
        x = x + y * nn.sigmoid(nn.Dense(6)(nn.relu(y.mean(space(x), keepdims=True))))
        return nn.Dense(3)(jnp.concatenate([x.mean(space(x)), y.max(space(x))], -1))


class UNet(nn.Module):
    """As nnU-Net. It takes only even sizes."""

    @nn.compact
    def __call__(self, x):
        def block(x, stride=1):
            return nn.leaky_relu(nn.InstanceNorm()(nn.Conv(4, window(x, 3), stride)(x)))

        fine = block(x)
        coarse = nn.ConvTranspose(4, window(x, 2), window(x, 2))(block(fine, 2))
        return nn.Conv(2, window(x, 3), padding="REFLECT")(jnp.concatenate([coarse, fine], -1))


class Swin(nn.Module):
    """Attention within windows of 4 x 4, which a roll shifts."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3))(x)
        items, height, width, _ = x.shape
        for shift in 0, 2:
            y = jnp.roll(nn.LayerNorm()(x), (-shift, -shift), (1, 2))
            y = y.reshape(items, height // 4, 4, width // 4, 4, 4).swapaxes(2, 3)
            y = nn.MultiHeadAttention(2)(y.reshape(-1, 16, 4)).reshape(y.shape).swapaxes(2, 3)
            x = x + jnp.roll(y.reshape(x.shape), (shift, shift), (1, 2))
        return x


class Recogniser(nn.Module):
    """Of speech: a strided stem, position codes, attention, and LSTMs in both directions."""

    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.GroupNorm(4)(nn.Conv(4, 4, 2, "VALID")(x)))
        x = x + jnp.sin(jnp.arange(x.shape[1])[:, None] / jnp.arange(1, 5))
        x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        directions = (nn.RNN(nn.OptimizedLSTMCell(3)) for _ in range(2))
        return nn.log_softmax(nn.Bidirectional(*directions)(x))
