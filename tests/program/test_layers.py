"""Each layer gives the plain call's values and gradients in each client of the reader."""

import functools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import ragged, streaming, tiling
from tests.layers import LAYERS
from tests.programs import conv, storing_freely
from tests.streaming.feeding import takes
from tests.support import normal

pytestmark = pytest.mark.usefixtures("default_promotion")
STORAGE = {1: (48,), 2: (44, 38)}
SHORTER = {1: (29,), 2: (27, 22)}  # The second item of a stream or of a ragged batch.
TILES = {1: (7,), 2: (13, 10)}


def model(name, kernel, x):
    y = LAYERS[name].f(conv(x, kernel) + 1 / 32).astype(x.dtype)
    if y.ndim != x.ndim:
        return y
    y = conv(y, normal((*kernel.shape[:-2], y.shape[-1], 2)) / 4)
    # This gradient is a sum over all the results, and so it shows any filler that is left in them.
    return y.astype("float32") * kernel.ravel()[:2].astype("float32")


def inputs(name, dtype):
    """The first convolution is exact in bfloat16 too, so that it has the same ties and no zeros."""
    rank, rng = LAYERS[name].rank, np.random.default_rng(0)
    kernel = rng.choice([-2, -1, 1, 2], (*[3] * rank, 2, 2)) / 4
    return kernel.astype(dtype), (rng.integers(-6, 7, (2, *STORAGE[rank], 2)) / 4).astype(dtype)


def with_gradients(run):
    """`run` gives the result, and anything else. Filler is zero in a result, and so in the loss."""

    def loss(*arrays):
        y, other = run(*arrays)
        return jnp.sin(y.astype("float32") / 4).sum(), (y, other)

    def step(*arrays):
        gradients, (y, other) = jax.grad(loss, (0, 1), has_aux=True)(*arrays)
        return jax.tree.map(lambda a: a.astype("float32"), (y, *gradients)), other

    return jax.jit(step)


@functools.lru_cache(maxsize=4)
def plain(name, dtype):
    """The clients share its compiled programs."""
    return with_gradients(lambda kernel, x: (model(name, kernel, x), None))


def whole(name, dtype):
    return plain(name, dtype)(*inputs(name, dtype))[0]


def each_alone(name, sizes, dtype):
    """The items' results, the kernel's gradient, and that of x, which is zero in the filler."""
    (kernel, x), ys = inputs(name, dtype), []
    dkernel, dx = np.zeros(kernel.shape), np.zeros(x.shape)
    for item, size in enumerate(sizes):
        box = slice(item, item + 1), *map(slice, size)
        (y, own, dx[box]), _ = plain(name, dtype)(kernel, x[box])
        ys.append(y[0])
        dkernel += own
    return ys, dkernel, dx


def with_filler(x, sizes):
    x = x.copy()
    for item, size in zip(x, sizes):
        for axis, length in enumerate(size):
            item.swapaxes(0, axis)[length:] = np.nan
    return x


def shorter(name):
    layer = LAYERS[name]
    return tuple(n + -n % layer.multiple for n in SHORTER[layer.rank])


def accelerated(name, dtype):
    fast, arrays = jaxpad.accelerate(partial(model, name)), inputs(name, dtype)
    (_, *gradients), _ = with_gradients(lambda *arrays: (fast(*arrays), None))(*arrays)
    return (jax.jit(fast)(*arrays), *gradients), partial(whole, name)


def tiled(name, dtype):
    def run(kernel, x):
        return tiling.apply(partial(model, name, kernel), x, TILES[LAYERS[name].rank])

    arrays = inputs(name, dtype)
    eager = run(*arrays)
    (y, *gradients), _ = with_gradients(lambda *arrays: (run(*arrays), None))(*arrays)

    def expected(dtype):
        y, *gradients = whole(name, dtype)
        return y, y, *gradients

    return (eager, y, *gradients), expected


def in_stages(name, dtype):
    with storing_freely():
        return tiled(name, dtype)


def on_a_ragged_batch(name, dtype):
    (kernel, x), sizes = inputs(name, dtype), np.array([STORAGE[LAYERS[name].rank], shorter(name)])
    run = with_gradients(
        lambda kernel, x, sizes: ragged.apply(partial(model, name, kernel), x, sizes)
    )
    (y, *gradients), lengths = jax.device_get(run(kernel, with_filler(x, sizes), sizes))
    ys = [item[*map(slice, own)] for item, own in zip(y, lengths)]
    assert np.count_nonzero(y) == sum(map(np.count_nonzero, ys))
    return (ys, *gradients), partial(each_alone, name, sizes)


def streamed(name, dtype):
    def f(x, kernel):
        return model(name, kernel, x)

    kernel, x = inputs(name, dtype)
    stream = streaming.Stream(
        f, jax.ShapeDtypeStruct((2, 60, *x.shape[2:]), x.dtype), kernel, axis=1
    )
    frames, longest = stream.multiple * math.ceil(2 / stream.multiple), x.shape[1]
    lengths = [
        next((n for n in range(longest, 0, -1) if takes(stream, n)), longest),
        next((n for n in range(shorter(name)[0], longest) if takes(stream, n)), longest),
    ]
    stream.check_length(lengths[0])
    steps = (longest + stream.delay + 16) // frames + 1
    sizes = np.clip(np.array(lengths) - frames * np.arange(steps)[:, None], 0, frames)

    def run(kernel, x):
        def step(state, given):
            state, *outputs = stream.step(state, given[0], kernel, sizes=given[1])
            return state, outputs

        x = lax.pad(
            x,
            x.dtype.type(np.nan),
            [(0, (steps * frames - longest) * (d == 1), 0) for d in range(x.ndim)],
        )
        chunks = x.reshape(2, steps, frames, *x.shape[2:]).swapaxes(0, 1)
        state, (y, valid) = lax.scan(step, stream.initial_state(), (chunks, sizes))
        return y, (valid, stream.finished(state))

    boxes = [(length,) for length in lengths]
    (y, *gradients), (valid, finished) = jax.device_get(
        with_gradients(run)(kernel, with_filler(x, boxes))
    )
    assert finished.all() and not y[~valid].any()
    return ([y[:, i][valid[:, i]] for i in range(2)], *gradients), partial(each_alone, name, boxes)


CLIENTS = {
    "accelerate": accelerated,
    "tiles": tiled,
    "stages": in_stages,
    "ragged": on_a_ragged_batch,
    "stream": streamed,
}
# The quick run has these, and tools/plant_faults.py shows that they are enough. The rest are slow.
QUICK = {
    ("accelerate", "float32"): ["nn.Conv", "layer norm"],
    ("accelerate", "bfloat16"): ["batch norm"],
    ("tiles", "float32"): [
        "conv_transpose SAME",
        "indices of nothing",
        "2-D strips",
        "2-D roots",
        "2-D roll",
        "2-D coordinates",
        "2-D unpool",
        "product",
        "LSTM",
        "an echo",
        "conv reflect",
        "padding not counted",
        "edges joined on",
    ],
    ("tiles", "bfloat16"): ["mean"],
    ("stages", "float32"): ["dilated reduce_window", "nn.min_pool", "resize cubic 1.50 half_pixel"],
    ("ragged", "float32"): [
        "conv_transpose SAME",
        "nn.max_pool",
        "indices of nothing",
        "squeeze and excitation",
        "skip",
        "roots",
        "maximum",
        "flip",
        "join",
        "causal attention",
        "last carry",
        "cubic",
        "an int",
        "a ceiling",
        "positions from NumPy",
        "two strides",
        "reflected up to a multiple",
        "a softmax of what is not zero",
        "an echo",
        "a state-space layer under vmap",
        "2-D norm of a flat group",
    ],
    ("ragged", "bfloat16"): ["deviation"],
    ("stream", "float32"): [
        "conv_transpose SAME",
        "jnp.pad reflect",
        "padding not counted",
        "resize cubic 1.50 half_pixel",
        "lax.pad",
        "split",
        "edges joined on",
        "running extremes",
        "a cell that counts",
        "attention that looks ahead",
        "overlap and add",
        "roots",
        "attention from the first position",
        "a small system in each frame",
        "a state-space layer",
        "a phase",
        "linear by indices",
        "a choice by a weight",
        "mean",
    ],
    ("stream", "bfloat16"): ["nn.max_pool"],
}


def cases():
    for name, layer in LAYERS.items():
        for dtype in "float32", "bfloat16":
            for client in CLIENTS:
                if client == "stages" and not layer.is_local:  # It stores its grids anyway.
                    continue
                marks = [] if name in QUICK.get((client, dtype), ()) else [pytest.mark.slow]
                yield pytest.param(name, dtype, client, marks=marks)


def distance(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.float64(a) - np.float64(b)).max()


@pytest.mark.parametrize(("name", "dtype", "client"), list(cases()))
def test_layer(name, dtype, client):
    if client.replace("stages", "tiles") in LAYERS[name].refused.split():
        message = "f cannot (be streamed|be split|take items|be traced)"
        with pytest.raises(ValueError, match=message):
            CLIENTS[client](name, jnp.dtype(dtype))
        return
    actual, expected = CLIENTS[client](name, jnp.dtype(dtype))
    results = actual, expected(jnp.dtype(dtype)), expected(jnp.dtype("float32"))
    for ours, theirs, exact in zip(*map(jax.tree.leaves, results), strict=True):
        # In bfloat16, the plain call's own error says how much is rounding.
        share = 1e-4 if dtype == "float32" else 2**-5
        assert distance(ours, exact) <= share * np.abs(exact).max() + 2 * distance(theirs, exact)
