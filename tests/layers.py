"""The one table of layers. test_layers.py runs each through every client of the reader."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxpad
from jaxpad import linen, onnxlike, paddlelike, ragged, torchlike
from jaxpad.torchlike import functional
from tests.models import space
from tests.programs import KERNEL, MODES, adjoint, conv, first, with_parameters
from tests.support import normal, pick

SQUARE = normal((3, 3, 2, 2)) / 4


class Layer(NamedTuple):
    """`f` takes (batch, time, 2), or (batch, height, width, 2) if its rank is 2.

    Attributes:
        refused: The clients that must raise an error: "stream", "tiles" or "ragged".
        multiple: What the length of a signal must be a multiple of.
        is_local: Whether it has a reach.
    """

    f: Callable
    refused: str = ""
    multiple: int = 1
    rank: int = 1
    is_local: bool = False


def as_a_picture(layer):
    """A 2-D layer with its channels first, on a signal that becomes the height."""

    def run(x):
        y = layer(jnp.repeat(x.swapaxes(1, 2)[..., None], 4, -1))
        return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)

    return run


def merged(layer):
    """`layer` on the batch and the first spatial axis as one."""

    def run(x):
        y = layer(x.reshape(1, -1, *x.shape[2:]))
        return y.reshape(len(x), -1, *y.shape[2:])

    return run


def state_space(x, axis=1):
    def combine(earlier, later):
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    return lax.associative_scan(combine, (jax.nn.sigmoid(x), x), axis=axis)[1]


def spectral_gate(x):
    spectrum = jax.scipy.signal.stft(x.swapaxes(1, 2).astype("f"), nperseg=8, noverlap=6)[2]
    gated = spectrum * jax.nn.sigmoid(spectrum.real)
    return jax.scipy.signal.istft(gated, nperseg=8, noverlap=6)[1].swapaxes(1, 2)


def upsampled_by_indices(x):
    """As PyTorch decomposes it."""
    places = jnp.maximum((jnp.arange(4 * x.shape[1]) + 0.5) / 4 - 0.5, 0)
    first = places.astype("int32")
    second, share = jnp.minimum(first + 1, x.shape[1] - 1), (places - first)[:, None]
    return x[:, first] + (x[:, second] - x[:, first]) * share


def flat_norm(x):
    """As PyTorch's group norm, which merges the channels of a group with the positions."""
    y = jnp.moveaxis(jnp.concatenate([x, x**2], -1), -1, 1)
    y = jax.nn.softmax(jax.nn.standardize(y.reshape(len(x), 2, -1))).reshape(y.shape)
    return 999 * jnp.moveaxis(y, 1, -1)


def _operations():
    """Every public operation that can work on a piece of a signal, through every face."""
    k5, weight = normal((5, 2, 2), 1), normal((2, 2, 4), 2)
    for mode in MODES:
        yield f"pad {mode}", partial(jaxpad.pad, padding=[(3, 2)], mode=mode)
        yield f"jnp.pad {mode}", partial(jnp.pad, pad_width=[(0, 0), (3, 2), (0, 0)], mode=mode)
        yield f"conv {mode}", partial(jaxpad.conv, kernel=k5, mode=mode, kernel_dilation=2)
        yield f"blur_pool {mode}", partial(jaxpad.blur_pool, window_shape=[4], mode=mode)
    for padding in "VALID", "SAME", "SAME_LOWER", "CAUSAL", ((1, 2),):
        geometry = {"strides": 2, "padding": padding}
        yield f"conv {padding}", partial(jaxpad.conv, kernel=k5, **geometry)
        yield f"conv_transpose {padding}", partial(jaxpad.conv_transpose, kernel=k5, **geometry)
        for pool in "max_pool", "min_pool", "avg_pool", "lp_pool":
            layer = partial(getattr(jaxpad, pool), window_shape=[3], window_dilation=2, **geometry)
            yield f"{pool} {padding}", layer
    for method in "nearest", "linear", "cubic", "lanczos", "area":
        for scale, antialias in (3, False), (1.5, False), (0.4, False), (1 / 3, True):
            for coordinates in "half_pixel", "asymmetric":
                options = {"method": method, "coordinates": coordinates, "antialias": antialias}
                layer = partial(jaxpad.resize, scale=[scale], **options)
                yield f"resize {method} {scale:.2f} {coordinates}", layer
    for rounding in "round_prefer_floor", "floor", "ceil":
        yield (
            f"resize {rounding}",
            partial(jaxpad.resize, scale=[2], method="nearest", rounding=rounding),
        )
    for mode in "nearest", "nearest-exact", "linear":
        for scale in 2, 3, 0.5:
            yield (
                f"interpolate {mode} {scale}",
                first(partial(functional.interpolate, scale_factor=scale, mode=mode)),
            )
    yield from {
        "crop": partial(jaxpad.pad, padding=[(-2, -1)]),
        "pad with a value": partial(jaxpad.pad, padding=[(2, 1)], value=3),
        "ceil mode": partial(jaxpad.avg_pool, window_shape=[3], strides=2, ceil_mode=True),
        "padding not counted": partial(
            jaxpad.avg_pool, window_shape=[5], padding="SAME", count_include_pad=False
        ),
        "sum pool": partial(jaxpad.avg_pool, window_shape=[4], strides=3, divisor=1),
        "masked avg_pool": lambda x: jaxpad.avg_pool(x, [4], 1, "SAME", mask=x[..., 0] < 1e4),
        "masked max_pool": lambda x: jaxpad.max_pool(x, [4], 1, "SAME", mask=x[..., 0] < 1e4),
        "lp_pool of order 3": partial(jaxpad.lp_pool, window_shape=[3], p=3),
        "output_padding": partial(
            jaxpad.conv_transpose, kernel=k5, strides=3, padding=1, output_padding=2
        ),
        "dilated conv_transpose": partial(
            jaxpad.conv_transpose, kernel=KERNEL, strides=2, kernel_dilation=3
        ),
        "exclude_outside": partial(jaxpad.resize, scale=[2], method="cubic", exclude_outside=True),
        "depth_to_space": partial(jaxpad.depth_to_space, block=[2]),
        "space_to_depth": partial(jaxpad.space_to_depth, block=[3]),
        "unfold": lambda x: jaxpad.unfold(x, [4], 2, 1).sum(2),
        "fold": lambda x: jaxpad.fold(jnp.stack([x] * 5, 2), [2 * x.shape[1] + 1], 2, 1),
        "upfirdn": partial(jaxpad.upfirdn, taps=[[1, 2, 4, 3, 1]], up=3, down=2, padding=2),
        "linen.Conv": with_parameters(linen.Conv(2, 4, padding=[(3, -1)], input_dilation=2)),
        "linen.ConvTranspose": with_parameters(linen.ConvTranspose(2, 6, 3)),
        "linen.CausalPad": linen.CausalPad(3, mode="edge"),
        "nn.Conv": with_parameters(nn.Conv(2, 4, 3, "REFLECT", kernel_dilation=2)),
        "nn.ConvTranspose": with_parameters(nn.ConvTranspose(2, [5], [3], kernel_dilation=[2])),
        "nn.max_pool": partial(nn.max_pool, window_shape=(5,), strides=(2,), padding="SAME"),
        "nn.min_pool": partial(nn.pooling.min_pool, window_shape=(4,), padding="SAME"),
        "nn.avg_pool": partial(
            nn.avg_pool, window_shape=(4,), padding="SAME", count_include_pad=False
        ),
        "dilated reduce_window": lambda x: lax.reduce_window(
            x, 0.0, lax.add, (1, 3, 1), (1, 2, 1), [(0, 0), (4, 9), (0, 0)], (1, 3, 1), (1, 5, 1)
        ),
        "lax.pad": lambda x: lax.pad(x, x.dtype.type(1), [(0, 0, 0), (4, 1, 2), (0, 0, 0)]),
        "strided slice": lambda x: lax.slice_in_dim(x, 2, None, 3, 1),
        "split": lambda x: jnp.split(x, [3], 1)[1],
        "diff": partial(jnp.diff, axis=1, prepend=0.0),
        "stack": lambda x: jnp.stack([x, conv(x)], 1).sum(1),
        "unstack": lambda x: jnp.unstack(jnp.stack([x, conv(x)], 0))[1],
        "merged channels": lambda x: x.reshape(len(x), -1)[:, 3:-3].reshape(len(x), -1, 2),
        "tile": lambda x: jnp.tile(conv(x), (1, 1, 2)),
        "batched product": lambda x: jnp.einsum("btc,btd->tbcd", x, conv(x)).sum(-1).swapaxes(0, 1),
        "product on the right": lambda x: conv(
            jnp.einsum("ekc,btc->ekbt", KERNEL, x)[0].transpose(1, 2, 0)
        ),
        "channel gather": lambda x: conv(x)[..., jnp.array([1, 0, 1])],
        "channel scatter": lambda x: x.at[..., 0].set(conv(x)[..., 1]),
        "torchlike.Conv1d": first(
            with_parameters(torchlike.Conv1d(2, 2, 4, 2, 3, 2, padding_mode="replicate"))
        ),
        "conv_transpose1d": first(lambda x: functional.conv_transpose1d(x, weight, None, 3, 2, 1)),
        "torchlike.MaxPool1d": first(torchlike.MaxPool1d(3, 2, 1, 2, ceil_mode=True)),
        "torchlike.AvgPool1d": first(torchlike.AvgPool1d(4, 3, 2, True, False)),
        "torchlike.LPPool1d": first(torchlike.LPPool1d(2, 3, 2)),
        "torchlike.ReflectionPad1d": first(torchlike.ReflectionPad1d((2, 3))),
        "torchlike bicubic": as_a_picture(torchlike.Upsample(scale_factor=3, mode="bicubic")),
        "torchlike antialias": as_a_picture(
            partial(functional.interpolate, scale_factor=0.5, mode="bilinear", antialias=True)
        ),
        "torchlike.PixelUnshuffle": as_a_picture(torchlike.PixelUnshuffle(2)),
        "paddlelike.Pad1D": first(paddlelike.Pad1D([3, 1], mode="replicate")),
        "onnxlike.Conv": first(lambda x: onnxlike.Conv(x, weight, auto_pad="SAME_LOWER")),
        "onnxlike.ConvTranspose": first(
            lambda x: onnxlike.ConvTranspose(x, weight, strides=[2], pads=[1, 2])
        ),
        "onnxlike.MaxPool": first(partial(onnxlike.MaxPool, kernel_shape=[3], pads=[0, 2])),
        "onnxlike.AveragePool": first(
            partial(onnxlike.AveragePool, kernel_shape=[4], strides=[2], pads=[1, 1])
        ),
        "onnxlike.Pad": first(lambda x: onnxlike.Pad(x, [0, 0, 2, 0, 0, 1], mode="reflect")),
        "onnxlike.Resize": first(lambda x: onnxlike.Resize(x, None, [1, 1, 3.0], mode="cubic")),
        "adjoint of conv": adjoint(partial(jaxpad.conv, kernel=k5, strides=2)),
        "adjoint of conv_transpose": adjoint(partial(jaxpad.conv_transpose, kernel=k5, strides=2)),
        "adjoint of lax's conv": adjoint(partial(conv, kernel=k5, stride=2)),
        "adjoint of unfold": adjoint(partial(jaxpad.unfold, window_shape=[3])),
    }.items()


LOCAL_OPERATIONS = dict(_operations())


def band(length, back, ahead=0):
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return (distance <= back) & (distance >= -ahead)


def rotary(x):
    angles = jnp.arange(x.shape[1])[:, None] * 100.0 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)], -1
    )


def attention(hide):
    def run(x):
        scores = jnp.einsum("bqc,bkc->bqk", rotary(x), rotary(conv(x, padding=[(2, 0)])))
        return jax.nn.softmax(hide(scores, x.shape[1])) @ x

    return run


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        positions = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        near = nn.make_attention_mask(positions, positions, lambda i, j: i - j < 5)
        mask = nn.combine_masks(nn.make_causal_mask(x[..., 0]), near)
        for _ in range(2):
            x = x + nn.MultiHeadAttention(2, qkv_features=8)(nn.LayerNorm(epsilon=1)(x), mask=mask)
        return x


def heads(x):
    x = jnp.stack([x, conv(x)], 2)
    y = jax.nn.dot_product_attention(x, jnp.sin(x), x, local_window_size=(4, 2))
    return y.reshape(*x.shape[:2], -1)


def blocks(length):
    block = jnp.arange(length) // 5
    return (block[:, None] >= block) & (block[:, None] - block <= 1)


def counting_cell(x):
    def step(carry, row):
        count, total = carry[0] + 1, carry[1] + row[0] * row[1]
        return (count, total), total / count

    rows = x.swapaxes(0, 1), jnp.cos(jnp.arange(x.shape[1]))
    return lax.scan(step, (0.0, x[:, 0].astype("f")), rows)[1].swapaxes(0, 1)


WINDOW = np.hanning(10)[1:-1].astype("f")


def stft_with_fold(x):
    frames = jaxpad.unfold(jaxpad.pad(x, [4], mode="reflect"), [8], 2) * WINDOW[:, None]
    spectrum = jnp.fft.rfft(frames, axis=2)
    frames = jnp.fft.irfft(spectrum * jnp.tanh(abs(spectrum)), axis=2) * WINDOW[:, None]
    size = [2 * frames.shape[1] + 6]
    envelope = jaxpad.fold(jnp.broadcast_to(WINDOW[:, None] ** 2, (frames.shape[1], 8, 1)), size, 2)
    return (jaxpad.fold(frames, size, 2) / envelope)[:, 4:-4]


def stft_with_indices(x):
    index = 2 * jnp.arange((x.shape[1] - 8) // 2 + 1)[:, None] + jnp.arange(8)
    frames = jnp.fft.irfft(jnp.fft.rfft(x[:, index].astype("f"), axis=2)[:, :, :3], 8, axis=2)
    return jnp.zeros_like(x, "f").at[:, index].add(frames)


def overlap_and_add(x):
    index = 2 * jnp.arange((x.shape[1] - 6) // 2 + 1)[:, None] + jnp.arange(6)
    return jnp.zeros_like(x).at[:, index].add(jnp.cos(x[:, index]))


def valid(x):
    return conv(x, padding="VALID")


def codec_padding(x, mode):
    """As EnCodec's: enough is added at the end for a last, whole window."""
    x = jnp.pad(x, [(0, 0), (2, -x.shape[1] % 2), (0, 0)], mode)
    return conv(x, normal((4, 2, 2)), 2, "VALID")


def unet(x):
    coarse = conv(conv(x, stride=2, padding=[(1, 1)]), dilation=3)
    return x + jaxpad.conv_transpose(coarse, normal((4, 2, 2)), 2)[:, : x.shape[1]]


TABLE = normal((64, 2))


def resized(method, **options):
    return lambda x: jax.image.resize(x, (len(x), x.shape[1] * 3 // 2, 2), method, **options)


def skip(x):
    coarse = conv(x, stride=2)
    return x + jnp.repeat(coarse + nn.avg_pool(x, (3,), (2,), [(1, 1)]), 2, 1)[:, : x.shape[1]]


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def summed_directions(x):
    def step(total, frame):
        return (total + unit(frame),) * 2

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def definite(x):
    return x[..., None] * x[..., None, :] + jnp.eye(2)


def solved(x):
    return jnp.linalg.solve(definite(x.astype("f")), jnp.sin(x.astype("f"))[..., None])[..., 0]


def mask_from_the_first_position(scores, n):
    t = jnp.arange(n)
    age = (t - t[:1])[:, None] - t
    return jnp.where((age >= 0) & (age < 4), scores, -1e9)


def centred(x):
    return x - x.mean(space(x), keepdims=True)


def blur(x):
    return conv(x, SQUARE)


def scaled(method, scale):
    def resize(x):
        shape = len(x), int(x.shape[1] * scale), int(x.shape[2] * scale), x.shape[3]
        return jax.image.resize(x, shape, method)

    return resize


def pooled_and_unpooled(x):
    values, indices = jaxpad.max_pool_with_indices(x, (3, 3), 2, 1)
    return jaxpad.max_unpool(blur(values), indices, x.shape[1:3])


def padded(mode):
    return partial(jnp.pad, pad_width=[(0, 0), (3, 2), (1, 4), (0, 0)], mode=mode)


IN_BLOCKS = {"space_to_depth": 3, "torchlike.PixelUnshuffle": 2}
LAYERS = {
    **{
        name: Layer(f, multiple=IN_BLOCKS.get(name, 1), is_local=True)
        for name, f in LOCAL_OPERATIONS.items()
    },
    "zeros joined on": Layer(lambda x: valid(jnp.concatenate([jnp.zeros_like(x[:, :2]), x], 1))),
    "edges joined on": Layer(
        lambda x: valid(jnp.concatenate([x[:, :1], x[:, :1], x, 2 * x[:, -1:]], 1))
    ),
    "a learned start": Layer(
        lambda x: conv(jnp.concatenate([jnp.broadcast_to(TABLE[:3], (len(x), 3, 2)), x], 1))
    ),
    "odd reflection": Layer(
        lambda x: valid(jnp.pad(conv(x), [(0, 0), (3, 2), (0, 0)], "reflect", reflect_type="odd"))
    ),
    "written into zeros": Layer(
        lambda x: valid(jnp.zeros((len(x), x.shape[1] + 3, 2)).at[:, 2:-1].set(x)),
    ),
    "updated slice": Layer(
        lambda x: lax.dynamic_update_slice(
            jnp.ones((len(x), x.shape[1] + 2, 2), x.dtype), x, (0, 2, 0)
        ),
    ),
    "stuffed zeros": Layer(
        lambda x: conv(
            jnp.zeros((len(x), 2 * x.shape[1], 2)).at[:, 2 * jnp.arange(x.shape[1])].set(x)
        ),
        refused="tiles",
    ),
    "shifted right": Layer(
        lambda x: conv(jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1], padding=[(2, 0)])
    ),
    "chomped": Layer(lambda x: conv(x, padding=[(2, 2)])[:, :-2]),
    "cropped at the end": Layer(lambda x: x[:, :-1]),
    "two pads, two layers": Layer(
        lambda x: valid(jnp.tanh(valid(linen.CausalPad(2, mode="edge")(linen.CausalPad(2)(x)))))
    ),
    "less its first frame": Layer(lambda x: conv(conv(x) - conv(x)[:, :1])),
    "padded to a multiple": Layer(
        lambda x: conv(jaxpad.pad_to(x, multiple=[4], mode="edge"))[:, : x.shape[1]]
    ),
    **{f"codec padding, {mode}": Layer(partial(codec_padding, mode=mode)) for mode in MODES},
    "U-Net": Layer(unet),
    "extremes in one channel": Layer(lambda x: x.at[..., 0].max(x[..., 1]).at[..., 1].min(0.5)),
    "a small system in each frame": Layer(solved),
    "factors of each frame": Layer(
        lambda x: jnp.linalg.cholesky(definite(x.astype("f")))[..., 1, :]
    ),
    "ranks of the channels": Layer(
        lambda x: (
            jnp.put_along_axis(x, x.argmax(-1, keepdims=True), 0, -1, inplace=False) + x.sort()
        )
    ),
    "a channel that each frame picks": Layer(
        lambda x: x * x[jnp.arange(len(x))[:, None], jnp.arange(x.shape[1]), x.argmax(-1), None]
    ),
    "a softmax of what is not zero": Layer(
        lambda x: jax.nn.softmax(jnp.where(x != 0, x, -jnp.inf) * KERNEL[0, 0, 0] ** 2)
    ),
    "an echo": Layer(lambda x: x.at[:, 5:].add(x[:, :-5] / 2)),
    "an int": Layer(
        lambda x: x / (x.shape[1] if isinstance(x.shape[1], int) else 1), refused="stream"
    ),
    "a ceiling": Layer(lambda x: x[:, : math.ceil(x.shape[1] / 3)], refused="stream"),
    "positions from NumPy": Layer(lambda x: x * np.arange(x.shape[1], dtype="f")[:, None] / 32),
    "frequencies": Layer(
        lambda x: x[:, : x.shape[1] // 2 + 1] * jnp.fft.rfftfreq(x.shape[1])[:, None],
        refused="stream",
    ),
    "two strides": Layer(lambda x: x[:, ::2] + jnp.repeat(x[:, ::4], 2, 1), multiple=4),
    "reflected up to a multiple": Layer(
        lambda x: conv(jnp.pad(x, [(0, 0), (0, -x.shape[1] % 4), (0, 0)], "reflect"), stride=4)
    ),
    "attention from the first position": Layer(attention(mask_from_the_first_position)),
    "less in one channel": Layer(lambda x: x.at[..., 0].subtract(x[..., 1])),
    "nearest of jax.image": Layer(
        lambda x: jax.image.resize(x, (len(x), 2 * x.shape[1], 2), "nearest")
    ),
    "weight norm": Layer(with_parameters(nn.WeightNorm(linen.Conv(2, 3, padding="CAUSAL")))),
    "indices": Layer(
        lambda x: jaxpad.max_pool_with_indices(jnp.where(x > 0, x, -jnp.inf), [3], 1, 1)[1] / 9
    ),
    "indices of nothing": Layer(
        lambda x: jaxpad.max_pool_with_indices(x * 0 - jnp.inf, [5], 2, "SAME")[1] / 9
    ),
    "squeeze and excitation": Layer(
        lambda x: (
            x
            * nn.sigmoid(
                with_parameters(nn.Sequential([nn.Conv(1, 1), nn.Conv(2, 1)]))(
                    x.mean(1, keepdims=True)
                )
            )
        ),
        refused="stream",
    ),
    "layer norm": Layer(
        lambda x: with_parameters(nn.LayerNorm())(x @ normal((2, 16)).astype(x.dtype))
    ),
    "batch norm": Layer(lambda x: nn.relu((conv(x) - KERNEL[0, 0]) * KERNEL[1, 0] + x)),
    "rotary": Layer(lambda x: conv(rotary(conv(x)))),
    "embedded positions": Layer(
        lambda x: x + jnp.take(normal((9000, 2)), jnp.arange(x.shape[1]), 0)
    ),
    "LSTM": Layer(
        lambda x: with_parameters(nn.RNN(nn.OptimizedLSTMCell(3)))(conv(x)), refused="tiles"
    ),
    "GRU": Layer(
        with_parameters(nn.RNN(nn.GRUCell(3, carry_init=nn.initializers.ones))), refused="tiles"
    ),
    "a cell that counts": Layer(counting_cell, refused="tiles"),
    "running mean": Layer(lambda x: conv(x).cumsum(1) / jnp.arange(1, x.shape[1] + 1)[:, None]),
    "running extremes": Layer(
        lambda x: lax.cummax(x, 1) - lax.cummin(x, 1) + lax.cumlogsumexp(x, 1)
    ),
    "running count": Layer(lambda x: x * jnp.cumprod(jnp.full(x.shape[1], 0.99))[:, None]),
    "attention by where": Layer(attention(lambda s, n: jnp.where(band(n, 5), s, -jnp.inf))),
    "attention that looks ahead": Layer(attention(lambda s, n: s + (1 - band(n, 3, 2)) * -1e9)),
    "attention with two masks": Layer(
        attention(
            lambda s, n: jnp.where(
                jnp.tri(n, dtype=bool), jnp.where(jnp.tri(n, k=-4, dtype=bool), -1e30, s), -1e30
            )
        )
    ),
    "attention in blocks": Layer(attention(lambda s, n: jnp.where(blocks(n), s, -1e9))),
    "attention with a bias": Layer(
        attention(
            lambda s, n: jnp.where(
                band(n, 4),
                s + jnp.asarray(TABLE)[jnp.clip(jnp.arange(n)[:, None] - jnp.arange(n), 0, 9), 0],
                -1e9,
            )
        )
    ),
    "Flax's attention": Layer(with_parameters(Attention())),
    "JAX's attention": Layer(heads),
    "STFT by fold": Layer(stft_with_fold),
    "overlap and add": Layer(overlap_and_add),
    "STFT by indices": Layer(stft_with_indices),
    "a dense layer on merged frames": Layer(
        lambda x: (conv(x).reshape(-1, 2) + x.reshape(-1, 2) @ KERNEL[0]).reshape(x.shape)
    ),
    "a map over frames": Layer(
        lambda x: lax.map(jnp.sin, conv(x).swapaxes(0, 1)).swapaxes(0, 1), refused="tiles"
    ),
    "a state-space layer": Layer(state_space),
    "a state-space layer under vmap": Layer(jax.vmap(partial(state_space, axis=0))),
    "a scan of maxima": Layer(lambda x: lax.associative_scan(jnp.maximum, x, axis=1)),
    "a scan of the channels": Layer(lambda x: conv(state_space(x, axis=2))),
    "JAX's STFT and its inverse": Layer(spectral_gate, multiple=2, refused="tiles"),
    "linear by indices": Layer(upsampled_by_indices),
    "a table by ints": Layer(
        lambda x: (
            x + jnp.asarray(TABLE).take(jnp.arange(int(x.shape[1])) % 9, 0, fill_value=float("nan"))
        )
    ),
    "a phase": Layer(
        lambda x: conv(x).at[:, 0].add(KERNEL[0, 0].astype(x.dtype)).at[:, 1:3].set(1)
    ),
    "a choice by a weight": Layer(
        lambda x: lax.cond(jnp.sin(KERNEL.sum()) < 2, conv, lambda x: jnp.sqrt(x - 99), x)
    ),
    "a choice by the first frame": Layer(
        lambda x: jax.vmap(lambda x: lax.switch(x[0].argmax(), [jnp.sin, jnp.cos], x))(x)
    ),
    "2-D norm of a flat group": Layer(flat_norm, refused="stream", rank=2),
    "mean": Layer(lambda x: x - x.mean(1, keepdims=True), refused="stream"),
    "deviation": Layer(lambda x: x / x.std(), refused="stream"),
    "maximum": Layer(
        lambda x: (x - 9).max(1) + (x + 9).min(1) + x.argmax(1) / 64, refused="stream"
    ),
    "product": Layer(lambda x: jnp.tanh(x).prod(1), refused="stream"),
    "softmax": Layer(lambda x: jax.nn.softmax(x, 1), refused="stream"),
    "logsumexp": Layer(lambda x: jax.nn.logsumexp(x, 1), refused="stream"),
    "length": Layer(
        lambda x: x / x.shape[1] + x[:, -1:] * x[:, jnp.asarray(x.shape[1] // 2), None],
        refused="stream",
    ),
    "roots": Layer(lambda x: jnp.log(x**2) + x / jnp.linalg.norm(x, axis=-1, keepdims=True)),
    "running sums": Layer(lambda x: x.cumsum(1) + lax.cummax(x, 1, reverse=True), refused="stream"),
    "flip": Layer(lambda x: x + x[:, ::-1] * jnp.flip(x, (1, 2)), refused="stream"),
    "roll": Layer(lambda x: jnp.roll(x, 3, 1), refused="stream"),
    "join": Layer(
        lambda x: jnp.concatenate([jnp.ones_like(x[:, :1]), x, x[:, 2:], x[:, :2]], 1),
        refused="stream",
    ),
    "table": Layer(lambda x: x + jnp.asarray(normal((9000, 2)))[: x.shape[1]]),
    "channels first, flat": Layer(
        lambda x: jnp.sin(x.swapaxes(1, 2).reshape(1, -1, 1).cumsum(1)), refused="stream tiles"
    ),
    "twice over": Layer(lambda x: jnp.tile(x, (1, 2, 1)), refused="stream tiles"),
    "writes": Layer(
        lambda x: x.at[:, -1].set(5).at[:, jnp.array([1, 15])].add(1), refused="stream tiles"
    ),
    "takes": Layer(
        lambda x: jnp.take(x, jnp.array([0, 15, 20]), 1, mode="clip").sum(1), refused="stream"
    ),
    "causal attention": Layer(
        lambda x: jax.nn.dot_product_attention(*[x[:, :, None]] * 3, is_causal=True)[:, :, 0],
        refused="stream",
    ),
    "backward GRU": Layer(
        with_parameters(nn.RNN(nn.GRUCell(2), reverse=True, keep_order=True)),
        refused="stream tiles",
    ),
    "last carry": Layer(
        lambda x: lax.scan(lambda c, a: (c / 2 + a, None), 0 * x[:, 0], x.swapaxes(0, 1))[0],
        refused="stream tiles",
    ),
    "layers in a scan": Layer(
        lambda x: lax.scan(lambda x, _: (conv(x) - x.mean(), None), x, length=2)[0],
        refused="stream",
    ),
    "cond": Layer(
        lambda x: lax.cond(x.sum() > 0, conv, lambda x: x - x.mean(), x), refused="stream"
    ),
    "skip": Layer(skip),
    "wrap": Layer(partial(jaxpad.conv, kernel=KERNEL, padding="CIRCULAR"), refused="stream"),
    "jnp's wrap": Layer(lambda x: jnp.pad(x, [(0, 0), (2, 3), (0, 0)], "wrap"), refused="stream"),
    "wrapped adjoint": Layer(
        partial(jaxpad.conv_transpose, kernel=KERNEL, strides=2, padding="CIRCULAR"),
        refused="stream",
    ),
    "pad_to": Layer(partial(jaxpad.pad_to, multiple=[5], center=True, mode="reflect")),
    "global pools": Layer(
        lambda x: nn.max_pool(x, x.shape[1:2]) + jaxpad.adaptive_max_pool(x, [1]), refused="stream"
    ),
    "bins": Layer(
        lambda x: jaxpad.adaptive_avg_pool(x, [5]) + jaxpad.adaptive_max_pool(x, [5]),
        refused="stream tiles",
    ),
    "unpool": Layer(
        lambda x: jaxpad.max_unpool(*jaxpad.max_pool_with_indices(x, [3], 2), x.shape[1:2]),
        refused="stream",
    ),
    "nearest": Layer(resized("nearest"), refused="stream"),
    "cubic": Layer(resized("cubic")),
    "to a size": Layer(partial(jaxpad.resize, size=[7], antialias=True), refused="stream"),
    "aligned": Layer(
        partial(jaxpad.resize, scale=[2], coordinates="align_corners"), refused="stream"
    ),
    "back to the size": Layer(
        lambda x: x + jaxpad.resize(jaxpad.adaptive_avg_pool(x, [3]), x.shape[1:2]),
        refused="stream",
    ),
    "wrapped resize": Layer(
        partial(jaxpad.resize, size=[7], antialias=True, method="cubic", mode="wrap"),
        refused="stream",
    ),
    "wrapped nearest": Layer(partial(jaxpad.resize, scale=[2], method="nearest", mode="wrap")),
    "warp": Layer(
        lambda x: jaxpad.warp(x, 3 * x[..., :1], method="cubic", mode="edge"),
        refused="stream tiles",
    ),
    "unit grid": Layer(
        lambda x: functional.grid_sample(x, x[..., :1] / 2, channels_first=False),
        refused="stream tiles",
    ),
    "float32 positions": Layer(first(partial(functional.interpolate, size=31)), refused="stream"),
    "2-D centre": Layer(centred, refused="stream", rank=2),
    "2-D strips": Layer(
        lambda x: x * x.mean(1, keepdims=True) + x.max(2, keepdims=True), refused="stream", rank=2
    ),
    "2-D least and all": Layer(
        lambda x: x - x.min() + (x > -9).all((1, 2), keepdims=True), refused="stream", rank=2
    ),
    "2-D softmax over space": Layer(
        lambda x: jax.nn.softmax(x, (1, 2)) * x.shape[1] * x.shape[2], refused="stream", rank=2
    ),
    "2-D global pools": Layer(
        lambda x: x * nn.avg_pool(x, x.shape[1:3]) + jaxpad.adaptive_max_pool(x, (1, 1)),
        refused="stream",
        rank=2,
    ),
    "2-D pyramid": Layer(
        lambda x: x + jaxpad.resize(jaxpad.adaptive_avg_pool(x, (3, 3)), x.shape[1:3]),
        refused="stream",
        rank=2,
    ),
    "2-D image pooling": Layer(
        lambda x: x + jaxpad.resize(x.mean((1, 2), keepdims=True), x.shape[1:3]),
        refused="stream",
        rank=2,
    ),
    "2-D channel attention": Layer(
        lambda x: jnp.einsum("bhwc,bcd->bhwd", x, jnp.einsum("bhwc,bhwd->bcd", x, x) / 1e3),
        refused="stream",
        rank=2,
    ),
    "2-D keys on the left": Layer(
        lambda x: jnp.einsum(
            "bkwq,bkwc->bqwc", jax.nn.softmax(jnp.einsum("bkwc,bqwc->bkwq", x, jnp.sin(x)), 1), x
        ),
        refused="stream",
        rank=2,
    ),
    "2-D jnp.pad wrap": Layer(padded("wrap"), refused="stream", rank=2),
    **{f"2-D jnp.pad {mode}": Layer(padded(mode), rank=2) for mode in ("reflect", "edge")},
    "2-D circular": Layer(
        partial(jaxpad.conv, kernel=SQUARE, padding="CIRCULAR"), refused="stream", rank=2
    ),
    "2-D circular transposed": Layer(
        partial(
            jaxpad.conv_transpose,
            kernel=SQUARE,
            strides=2,
            padding="CIRCULAR",
            bias=SQUARE[0, 0, 0],
        ),
        refused="stream",
        rank=2,
    ),
    "2-D pole": Layer(
        partial(jaxpad.conv, kernel=SQUARE, mode="pole_symmetric"), refused="stream", rank=2
    ),
    "2-D roll": Layer(lambda x: x + jnp.roll(x, (3, -20), (1, 2)), refused="stream", rank=2),
    "2-D flip": Layer(lambda x: x + x[:, ::-1, ::-1], refused="stream", rank=2),
    "2-D turn": Layer(
        lambda x: x[:, :20, :20] + x[:, :20, :20].swapaxes(1, 2), refused="stream", rank=2
    ),
    "2-D halves": Layer(
        lambda x: jnp.concatenate([x[:, -22:] * x[:, :22], jnp.ones_like(x[:, :3]), x], 1),
        refused="stream",
        rank=2,
    ),
    "2-D coordinates": Layer(
        lambda x: x + jnp.stack(jnp.indices(x.shape[1:3]), -1) / x.shape[1],
        refused="stream",
        rank=2,
    ),
    "2-D constant": Layer(lambda x: x * normal(x.shape[1:], 5), refused="ragged", rank=2),
    "2-D noise": Layer(
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape), refused="ragged stream", rank=2
    ),
    "2-D counted mean": Layer(
        partial(nn.avg_pool, window_shape=(3, 3), padding="SAME", count_include_pad=False), rank=2
    ),
    "2-D nearest": Layer(scaled("nearest", 1.5), refused="stream", rank=2),
    "2-D cubic": Layer(scaled("cubic", 2), rank=2),
    "2-D antialiased": Layer(scaled("linear", 0.1), rank=2),
    "2-D aligned": Layer(
        partial(jaxpad.resize, scale=(2, 2), coordinates="align_corners"), refused="stream", rank=2
    ),
    "2-D fold": Layer(
        lambda x: jaxpad.fold(jaxpad.unfold(x, (4, 4), 2, 1) ** 2, x.shape[1:3], 2, 1), rank=2
    ),
    "2-D unpool": Layer(pooled_and_unpooled, refused="stream", rank=2),
    "2-D shuffles": Layer(
        lambda x: jaxpad.depth_to_space(jnp.cos(jaxpad.space_to_depth(x, (2, 2))), (2, 2)),
        multiple=2,
        rank=2,
    ),
    "2-D roots": Layer(
        lambda x: jnp.sqrt(x**2) / jnp.linalg.norm(x, axis=-1, keepdims=True), rank=2
    ),
    "2-D layers in a scan": Layer(
        lambda x: lax.scan(lambda x, _: (centred(blur(x)), None), x, length=2)[0],
        refused="stream",
        rank=2,
    ),
}


def _whole(x):
    return np.full((len(x), 1), x.shape[1])


OTHER_OPERATIONS = [  # A piece of a signal is not enough for these, or not for all of their sizes.
    partial(jaxpad.pad, padding=[2], mode="wrap"),
    partial(jaxpad.pad_to, multiple=[4], mode="edge"),
    partial(jaxpad.pad_to, multiple=[5], center=True),
    partial(jaxpad.conv_transpose, kernel=KERNEL, strides=2, padding="CIRCULAR"),
    partial(jaxpad.resize, scale=[2], coordinates="align_corners"),
    partial(jaxpad.resize, scale=[0.5], coordinates="half_pixel_symmetric"),
    first(partial(functional.interpolate, scale_factor=2.7)),
    lambda x: jaxpad.adaptive_avg_pool(x, [x.shape[1] // 2]),
    lambda x: jaxpad.adaptive_max_pool(x, [2 * x.shape[1] // 3]),
    lambda x: jaxpad.max_pool_with_indices(x, [3], 2)[1].astype(x.dtype) / 64,
    lambda x: jaxpad.max_unpool(*jaxpad.max_pool_with_indices(x, [2], 2), x.shape[1:2]),
    lambda x: jaxpad.fractional_max_pool(jax.random.key(0), x, [2], x.shape[1] // 2),
    lambda x: ragged.conv(x, _whole(x), KERNEL)[0],
    lambda x: ragged.avg_pool(x, _whole(x), [2], 2)[0],
    lambda x: jax.image.resize(x, (len(x), 2 * x.shape[1], 2), "nearest"),
    lambda x: x.reshape(-1, 2)[: -len(x)].reshape(len(x), -1, 2),
    lambda x: jnp.pad(x.reshape(-1, 2), [(0, len(x)), (0, 0)]).reshape(len(x), -1, 2),
    lambda x: conv(x.swapaxes(0, 1).reshape(1, -1, 2)).reshape(-1, len(x), 2).swapaxes(0, 1),
    merged(conv),
    merged(jnp.sin),
]


def draw_any_layer(rng):
    """Any operation on a signal, or its adjoint. It may well be one that has to be refused."""
    layer = pick(rng, *(OTHER_OPERATIONS if rng.random() < 0.15 else LOCAL_OPERATIONS.values()))
    layer = adjoint(layer) if rng.random() < 0.15 else layer
    return lambda x: jnp.tanh(layer(x) / 4)[..., np.array([0, -1])]
