"""Layers and random programs, for the tests of tiles and of streams."""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxpad
from jaxpad import linen, onnxlike, paddlelike, ragged, torchlike
from jaxpad.torchlike import functional
from tests.support import ints, normal, pick

KERNEL = normal((3, 2, 2))
MODES = "constant", "reflect", "edge", "symmetric"


def conv(x, kernel=KERNEL, stride=1, padding="SAME", spacing=1, dilation=1):
    rank = x.ndim - 2
    grid = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(grid, (rank + 1, rank, *range(rank)), grid)
    return lax.conv_general_dilated(
        x, kernel, [stride] * rank, padding, [spacing] * rank, [dilation] * rank, numbers
    )


def with_parameters(layer):
    def run(x):
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        return layer.apply(jax.tree.map(lambda a: normal(a.shape, a.size) / 2, shapes), x)

    return run


def first(layer):
    """A layer that has its channels first, on an input that has them last."""
    return lambda x: jnp.moveaxis(layer(jnp.moveaxis(x, -1, 1)), 1, -1)


def as_a_picture(layer):
    """A 2-D layer with its channels first, on a signal that becomes the height."""

    def run(x):
        y = layer(jnp.repeat(x.swapaxes(1, 2)[..., None], 4, -1))
        return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)

    return run


def adjoint(layer):
    """What `layer` gives back to an input, for its own result as the cotangent."""

    def run(x):
        y, pullback = jax.vjp(layer, x)
        return pullback(y)[0]

    return run


def merged(layer):
    """`layer` on the batch and the first spatial axis as one."""

    def run(x):
        y = layer(x.reshape(1, -1, *x.shape[2:]))
        return y.reshape(len(x), -1, *y.shape[2:])

    return run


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
        "nn.avg_pool": partial(
            nn.avg_pool, window_shape=(4,), padding="SAME", count_include_pad=False
        ),
        "dilated reduce_window": lambda x: lax.reduce_window(
            x, 0.0, lax.add, (1, 3, 1), (1, 2, 1), [(0, 0), (4, 9), (0, 0)], (1, 3, 1), (1, 5, 1)
        ),
        "lax.pad": lambda x: lax.pad(x, 1.0, [(0, 0, 0), (4, 1, 2), (0, 0, 0)]),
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


def draw_layer(rng, rank, hides):
    """A function of two channels, with positive weights so that no derivative cancels.

    If it `hides`, it may crop or skip inputs that a tile must hold all the same.
    """
    k = rng.integers(1, 5)
    s = pick(rng, 1, 1, 2, 3)
    d = pick(rng, 1, 1, 2)
    (p, q) = ints(rng, 0, 3, 2)
    k, d = (k, d) if hides else (max(k, 3), 1)
    kernel = rng.uniform(0.5, 1.5, (*[k] * rank, 2, 2)).astype("f") / 2 / k**rank
    window, strides, name = (int(k),) * rank, (s,) * rank, pick(rng, "SAME", "VALID")
    mode, axis = pick(rng, *MODES), int(rng.integers(1, rank + 1))
    same = partial(conv, kernel=kernel)

    def shuffle(x):
        return jnp.stack([x, same(x)], axis + 1).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])

    def skip(x):
        coarse = same(jaxpad.avg_pool(x, (2,) * rank, 2, ceil_mode=True))
        fine = jaxpad.resize(coarse, scale=[2] * rank)[tuple(map(slice, x.shape))]
        return jnp.concatenate([x[..., :1], fine[..., 1:]], -1)

    return pick(
        rng,
        partial(conv, kernel=kernel, stride=s, padding=name, dilation=d),
        partial(conv, kernel=kernel, padding=[(p, q)] * rank, spacing=2, stride=s),
        partial(jaxpad.conv, kernel=kernel, strides=s, padding=[(p, q)] * rank, mode=mode),
        partial(jaxpad.conv_transpose, kernel=kernel, strides=s, padding=name),
        partial(
            nn.avg_pool, window_shape=window, strides=strides, padding=name, count_include_pad=False
        ),
        partial(jaxpad.avg_pool, window_shape=window, strides=s, ceil_mode=True),
        partial(jaxpad.pad, padding=[(p - hides, q)] * rank, mode=mode, value=1),
        partial(jaxpad.resize, scale=[pick(rng, 0.5, 1.5, 2)] * rank, antialias=True),
        partial(jnp.pad, pad_width=[(0, 0), *[(p, q)] * rank, (0, 0)], mode=mode),
        lambda x: lax.slice_in_dim(x, p * hides, x.shape[axis] - q * hides, s**hides, axis),
        partial(jnp.repeat, repeats=2, axis=axis),
        lambda x: (x.reshape(-1, 2) @ kernel.reshape(-1, 2)[:2]).reshape(x.shape),
        lambda x: same(x.swapaxes(1, rank)).swapaxes(1, rank) + x,
        lambda x: lax.scan(lambda x, k: (conv(x, k), None), x, np.stack([kernel] * 2))[0],
        jax.checkpoint(jax.jit(lambda x: jax.nn.relu(same(x)))),
        shuffle,
        *[skip] * hides,
    )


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


def draw_program(rng, rank, length, draw):
    """A jitted chain of the layers that `draw()` gives, and an input."""
    while True:
        layers = [draw() for _ in range(rng.integers(1, 5 if rank == 1 else 4))]
        f = jax.jit(lambda x, layers=layers: reduce(lambda x, layer: layer(x), layers, x))
        shape = (pick(rng, 1, 2), *ints(rng, length, length + 12, rank), 2)
        x = rng.uniform(1, 2, shape).astype("f")
        try:
            y = jax.eval_shape(f, x)
        except (TypeError, ValueError):  # A window or a block does not fit.
            continue
        if min(y.shape[1:-1]) >= 4 and y.size < 10**5:
            return f, x
