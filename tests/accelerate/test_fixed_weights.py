"""Weights that `f` closes over are prepared once, when the program is lowered."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import accelerate, streaming
from jaxpad._native import blocking
from tests.accelerate.test_epilogues import KERNEL, X, conv
from tests.native.test_convolutions import LEVELS, draw_choice
from tests.support import assert_close, ints, normal, pick, seeds

pytestmark = [
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off"),
]


def run_packed(f, x):
    lowered = jax.jit(accelerate(f)).lower(x)
    assert "packed(" in lowered.as_text()
    return lowered.compile()(x)


@seeds(5)
@pytest.mark.parametrize("kernel", ["dense", "winograd"])
def test_random_geometry(kernel, seed, monkeypatch):
    rng = np.random.default_rng([seed, *kernel.encode()])
    rank, first, groups = pick(rng, 1, 2, 2, 3), pick(rng, False, True), pick(rng, 1, 1, 2)
    channels, features = pick(rng, 27, 32, 50), pick(rng, 29, 48, 70)
    window = pick(rng, (3,) * rank, ints(rng, 3, 5, rank))
    weights = normal((*window, channels, groups * features), 1)
    weights /= np.sqrt(weights[..., 0].size, dtype="f")
    layer = partial(
        pick(rng, jaxpad.conv, jaxpad.conv_transpose),
        kernel=weights,
        strides=1 if kernel == "winograd" else pick(rng, 1, 2),
        feature_group_count=groups,
        channels_first=first,
    )
    x = normal((2, *ints(rng, 5, (60, 14, 7)[rank - 1], rank), groups * channels))
    x = np.moveaxis(x, -1, 1) if first else x

    def f(x):
        return nn.relu6(layer(x) * 2)

    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(f)(x)
    monkeypatch.setattr(blocking, "choose", partial(draw_choice, rng, kernel))
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            assert_close(run_packed(f, x), expected, 1e-4)


@pytest.mark.optimized
def test_a_scale_that_is_zero_or_infinite_gives_what_the_model_gives():
    scale = np.resize(np.float32([0, np.inf, -np.inf, 1e30, 1]), 32)
    x = X.copy()
    x[0, 4, 4, 0] = np.inf

    def f(x):
        return nn.relu((conv(x, KERNEL) - 0.5) * scale + 1)

    ours, theirs = run_packed(f, x), jax.jit(f)(x)
    assert_close(*(np.where(scale == 1e30, y / 1e30, y) for y in (ours, theirs)), 1e-4)


def test_designed_weights_still_give_exact_sums(monkeypatch):
    monkeypatch.setattr(
        blocking, "choose", partial(draw_choice, np.random.default_rng(0), "winograd")
    )
    f, x = partial(conv, kernel=np.round(KERNEL * 30)), np.round(X * 50)
    np.testing.assert_array_equal(run_packed(f, x), f(x))


def test_a_weight_norm_is_not_computed_in_each_call():
    weights = jnp.asarray(KERNEL)

    @jax.jit
    def f(weights, x):
        return conv(x, weights * lax.rsqrt((weights**2).sum((0, 1, 2), keepdims=True)))

    assert_close(run_packed(partial(f, weights), X), f(weights, X), 1e-4)
    assert "rsqrt" not in jax.jit(accelerate(partial(f, weights))).lower(X).as_text()


def test_every_transform_has_the_weights(path):
    def f(x):
        return nn.silu(conv(x, KERNEL))

    def results(f):
        gradient = jax.grad(lambda x: jnp.sin(f(x)).sum())
        return (
            jax.jvp(gradient, [X], [X]),
            jax.vmap(f)(jnp.stack([X, -X])),
            jax.export.export(jax.jit(f))(X).call(X),
        )

    assert_close(*(jax.jit(partial(results, g))() for g in (accelerate(f), f)), 1e-3)


def test_weights_that_change_between_eager_calls_are_packed_anew():
    for kernel in KERNEL, -KERNEL, jnp.asarray(2 * KERNEL):
        assert_close(accelerate(partial(conv, kernel=kernel))(X), conv(X, kernel), 1e-4)


def test_a_stream_packs_its_large_kernels():
    kernel, x = normal((3, 256, 256)) / 28, normal((1, 8, 256))
    f = partial(jaxpad.conv, kernel=kernel, padding="CAUSAL")
    stream = streaming.Stream(f, x, axis=1)
    lowered = jax.jit(stream.step).lower(state := stream.initial_state(), x)
    assert "packed(" in lowered.as_text()
    assert_close(lowered.compile()(state, x)[1], f(x), 1e-4)
