"""The parts of test models, and random programs of them."""

import contextlib
import os
import re
from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad.tiling import _job
from jaxpad.tiling._stages.plan import Plan
from tests.support import ints, normal, pick

KERNEL = normal((3, 2, 2))
MODES = "constant", "reflect", "edge", "symmetric"


def conv(x, kernel=KERNEL, stride=1, padding="SAME", spacing=1, dilation=1):
    rank = x.ndim - 2
    grid = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(grid, (rank + 1, rank, *range(rank)), grid)
    return lax.conv_general_dilated(
        x,
        jnp.asarray(kernel, x.dtype),
        [stride] * rank,
        padding,
        [spacing] * rank,
        [dilation] * rank,
        numbers,
    )


@contextlib.contextmanager
def storing_freely():
    """Tiles then store their grids between stages, as those of a large and deep model do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_job, "_MOST_WORK", 0)
        patch.setattr(Plan, "is_local", False)
        yield


def with_parameters(layer):
    def run(x):
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
        return layer.apply(
            jax.tree.map(lambda a: (normal(a.shape, a.size) / 2).astype(x.dtype), shapes), x
        )

    return run


def first(layer):
    """A layer that has its channels first, on an input that has them last."""
    return lambda x: jnp.moveaxis(layer(jnp.moveaxis(x, -1, 1)), 1, -1)


def adjoint(layer):
    """What `layer` gives back to an input, for its own result as the cotangent."""

    def run(x):
        y, pullback = jax.vjp(layer, x)
        return pullback(y)[0]

    return run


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


def batches_of_programs(quick, slow, floor):
    """Parametrizes `seeds` with a few, and with many for the slow set, and also `floor`."""
    first = int(os.getenv("JAXPAD_FIRST_SEED", "0"))
    many = range(first + quick, first + quick + int(os.getenv("JAXPAD_SEEDS", slow)))
    cases = [
        pytest.param(range(first, many.start), floor, id="few"),
        pytest.param(many, floor, id="many", marks=pytest.mark.slow),
    ]
    return pytest.mark.parametrize(("seeds", "floor"), cases)


def assert_most_are_taken(check, seeds, floor, refusal):
    """A refusal is no fault, but at least the share `floor` of the programs must be run."""
    refused = {}
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            if not (isinstance(error, ValueError) and re.search(refusal, str(error))):
                raise
            refused[seed] = str(error)
    assert len(seeds) - len(refused) >= floor * len(seeds), refused
