"""The models whose stream states are pinned. Never change one: saved states belong to them."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxpad
from jaxpad import linen, streaming, tiling

FRAMES, LENGTHS = 8, np.array([48, 20, 12])
# After so many chunks: near the start, with an item that has just ended, and with two.
MOMENTS = 1, 2, 3


def weights(*shape, seed=0):
    """They do not depend on NumPy's generators, which may change."""
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    scale = np.sqrt(2 / np.prod(shape[:-1]))
    return np.float32(scale * np.sin((numbers + 1.0) ** 2 * 0.7 + seed))


X = 8 * weights(3, 48, 4)


def flax(layer, seed=0):
    def run(x, **options):
        types = jax.eval_shape(partial(layer.init, **options), jax.random.key(0), x)
        leaves, structure = jax.tree.flatten(types)
        arrays = [weights(*t.shape, seed=seed + i) for i, t in enumerate(leaves)]
        return layer.apply(jax.tree.unflatten(structure, arrays), x, **options)

    return run


def conv(x, size=3, seed=0, **options):
    return flax(nn.Conv(x.shape[-1], size, **options), seed)(x)


def causal(x, size=3, seed=0, **options):
    return conv(x, size, seed, padding="CAUSAL", **options)


def band(length, back, ahead=0):
    age = jnp.arange(length)[:, None] - jnp.arange(length)
    return (age <= back) & (age >= -ahead)


def residual_stack(x):
    for dilation in 1, 2, 4:
        x = x + causal(nn.leaky_relu(x), seed=dilation, kernel_dilation=dilation)
    return x


def looking_ahead(x):
    for seed in 0, 1:
        x = nn.gelu(x + conv(nn.relu(conv(x, 5, seed)), 3, seed + 2))
    return x


def gated(x):
    """Its two branches have the same shapes, and the later one is used first."""
    a, b = conv(x, 1, seed=1), conv(x, 1, seed=2)
    late = conv(x, 5)
    return causal(jnp.tanh(late * b), seed=3) * causal(nn.sigmoid(a + late), seed=4)


def padded(x, mode):
    y = conv(jnp.pad(x, [(0, 0), (3, 1), (0, 0)], mode), 5, padding="VALID")
    y = conv(jnp.pad(x + y, [(0, 0), (2, 0), (0, 0)], mode), 3, 1, padding="VALID")
    return y + conv(jnp.pad(y, [(0, 0), (0, 2), (0, 0)], mode), 3, 2, padding="VALID")


def codec(x):
    for stride in 2, 2:
        x = jnp.pad(nn.elu(x), [(0, 0), (stride, -x.shape[1] % stride), (0, 0)], "reflect")
        x = conv(x, 2 * stride, strides=stride, padding="VALID")
    x = x + flax(nn.RNN(nn.OptimizedLSTMCell(4)))(x)
    for seed in 0, 1:
        x = flax(nn.ConvTranspose(4, [4], [2], "VALID"), seed)(nn.elu(x))[:, :-2]
    return x


def unet(x):
    coarse = conv(nn.max_pool(conv(x), (2,), (2,)), seed=1)
    fine = flax(nn.ConvTranspose(4, [4], [2]))(coarse)
    return conv(jnp.concatenate([x, fine], -1), seed=2)


def resizes(x):
    """Only `accelerate` let the linear one stream."""

    def doubled(x, method):
        return jax.image.resize(x, (len(x), 2 * x.shape[1], 4), method)

    coarse = conv(nn.avg_pool(x, (4,), (4,)))
    return conv(doubled(conv(jaxpad.accelerate(doubled)(coarse, "linear"), seed=1), "nearest"))


def pools(x):
    x = nn.avg_pool(x, (3,), padding="SAME", count_include_pad=False)
    return nn.pooling.min_pool(x, (4,), (1,), [(3, 0)]) + nn.max_pool(x, (3,), (1,), "SAME")


def own_layers(x):
    x = flax(linen.Conv(4, 4, 2, [(2, 0)], mode="edge"))(x)
    x = jaxpad.resize(jaxpad.max_pool(nn.relu(x), [3], 1, "CAUSAL"), scale=[2])
    return flax(linen.ConvTranspose(2, 5, 2, "CAUSAL"))(x)


def transformer(x, ahead):
    x = x + jnp.sin(jnp.arange(x.shape[1])[:, None] / jnp.arange(1, 5))
    for seed in 0, 9:
        attend = flax(nn.MultiHeadAttention(2), seed)
        x = x + attend(flax(nn.LayerNorm())(x), mask=band(x.shape[1], 5, ahead))
    return x


def conformer(x):
    """It is wide enough for `accelerate` to take its dense layers and its norms."""
    x = flax(nn.Dense(16))(x)
    x = x + flax(nn.MultiHeadAttention(2))(flax(nn.LayerNorm())(x), mask=band(x.shape[1], 3))
    y = flax(nn.LayerNorm())(causal(nn.glu(flax(nn.Dense(32))(x)), feature_group_count=16))
    return x + conv(flax(nn.Dense(16), 1)(nn.silu(y)))


def recurrent(x):
    a, b = (flax(nn.RNN(nn.GRUCell(4)), seed)(x) for seed in (0, 20))
    return conv(b) * causal(a)


def layers_in_a_scan(x):
    def layer(x, kernel):
        y = lax.conv_general_dilated(x, kernel, [1], [(2, 0)], None, None, ("NHC", "HIO", "NHC"))
        return x + jnp.tanh(y), None

    return lax.scan(layer, x, weights(3, 3, 4, 4))[0]


def running_sums(x):
    mean = conv(x).cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None]
    decay = jnp.cumprod(jnp.full(x.shape[1], 0.99))[:, None]
    return causal(lax.cummax(x, 1) * decay) - mean


def other_orders(x):
    """Its channels come first, and then time does."""
    y = lax.conv(x.swapaxes(1, 2), weights(4, 4, 3), [1], "SAME").transpose(2, 0, 1)
    z = lax.conv_general_dilated(
        y, weights(3, 4, 4), [1], "SAME", None, None, ("HNC", "HIO", "HNC")
    )
    return (y + z).swapaxes(0, 1)


def video(x):
    """Time is the second spatial axis of its convolution."""
    y = jnp.stack([x, jnp.sin(x), -x], 1)
    return (y + flax(nn.Conv(4, (3, 3), padding="REFLECT"))(y)).sum(1)


def in_tiles(x, net, tile):
    """A video of 21 by 9 positions, in tiles of space."""
    y = jnp.sin(x[:, :, None, None] * weights(21, 9, 4) * 20)
    return tiling.apply(net, y, (None, *tile)).mean((2, 3))


def local(y):
    y = y + conv(nn.relu(conv(y, (3, 3, 3))), (2, 3, 1), 1)
    coarse = conv(y, (3, 3, 1), 2, strides=(1, 2, 1))
    return flax(nn.ConvTranspose(4, (2, 4, 1), (1, 2, 1)))(coarse)


def normalized(y):
    y = conv(y, (3, 3, 3))
    return conv(y - y.mean((2, 3), keepdims=True), (3, 3, 1), 1)


def spectral(x):
    index = 2 * jnp.arange((x.shape[1] - 8) // 2 + 1)[:, None] + jnp.arange(8)
    frames = jnp.fft.irfft(jnp.fft.rfft(conv(x)[:, index], axis=2)[:, :, :3], 8, axis=2)
    return jnp.zeros_like(x).at[:, index].add(frames)


def joined(x):
    return conv(jnp.concatenate([x[:, :1], x[:, :1], x, x[:, -1:]], 1), 4, padding="VALID")


def crossed(x):
    """Its branches have different rates, and the second is used first."""
    coarse = conv(conv(x, 4, strides=2), 5, seed=1)
    fine = conv(conv(x, 5, seed=2), 4, strides=2, seed=3)
    return fine - coarse


MODELS = {
    **{
        f.__name__: f
        for f in (
            residual_stack,
            looking_ahead,
            gated,
            codec,
            unet,
            resizes,
            pools,
            own_layers,
            conformer,
            recurrent,
            layers_in_a_scan,
            running_sums,
            other_orders,
            video,
            spectral,
            joined,
            crossed,
        )
    },
    **{f"{mode}_pads": partial(padded, mode=mode) for mode in ("constant", "reflect", "edge")},
    "local_tiles": partial(in_tiles, net=local, tile=(5, 3)),
    "small_tiles": partial(in_tiles, net=partial(conv, size=(3, 5, 1)), tile=(2, None)),
    "normalized_tiles": partial(in_tiles, net=normalized, tile=(8, 5)),
    "causal_attention": partial(transformer, ahead=0),
    "attention_ahead": partial(transformer, ahead=2),
}
WAYS = {"plain": lambda f: f, "accelerated": jaxpad.accelerate}


def stream_of(f):
    return streaming.Stream(f, X[:, :FRAMES], axis=1)


def take_a_step(stream, state, number):
    """The filler is NaN."""
    positions = number * FRAMES + np.arange(FRAMES)
    is_real = positions < LENGTHS[:, None]
    chunk = np.where(is_real[..., None], X.take(positions, 1, mode="clip"), np.float32(np.nan))
    return stream.step(state, chunk, sizes=is_real.sum(1))


def recording(f):
    """For each of the moments: the state, and how many frames each item has been given."""
    stream, found = stream_of(f), {}
    state, given = stream.initial_state(), 0
    for number in range(max(MOMENTS)):
        state, _, valid = take_a_step(stream, state, number)
        given = given + np.sum(valid, 1)
        found[str(number + 1)] = {"state": state, "given": np.asarray(given)}
    return found
