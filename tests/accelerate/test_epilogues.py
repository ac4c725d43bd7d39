"""Under `accelerate`, a convolution's kernel also does what follows it element by element."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.experimental.jet import jet

import jaxpad
from jaxpad import accelerate
from jaxpad._native import blocking
from tests.native.test_convolutions import LEVELS, draw_choice
from tests.support import assert_close, into_poison, ints, normal, pick, seeds

pytestmark = [
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off"),
]
ACTIVATIONS = {
    "relu": nn.relu,
    "relu6": nn.relu6,
    "leaky_relu": nn.leaky_relu,
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
    "silu": nn.silu,
    "hard_swish": nn.hard_swish,
    "elu": nn.elu,
    "softplus": nn.softplus,
    "log_sigmoid": nn.log_sigmoid,
    "mish": jax.nn.mish,
    "gelu": nn.gelu,
    "exact gelu": partial(nn.gelu, approximate=False),
    "by hand": lambda x: jnp.where(x < 1, -(x**2), x / 3),
}
X, KERNEL = normal((2, 9, 10, 32)), normal((3, 3, 32, 32), 1) / 17


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def block(x, kernel):
    return nn.silu((conv(x, kernel) - kernel[0, 0, 0]) * kernel[1, 1, 1] + x)


def run_fused(f, *arrays, count=1):
    lowered = jax.jit(accelerate(f)).lower(*arrays)
    assert lowered.as_text().count("steps(") == count
    return lowered.compile()(*arrays)


def after_a_copy(activation, values):
    """Each of the values goes through a convolution that changes nothing."""
    x, ones = np.float32(values).reshape(1, -1, 1, 1).repeat(32, 3), np.ones((1, 1, 1, 32), "f")

    def f(x):
        return activation(jaxpad.conv(x, ones, feature_group_count=32))

    return run_fused(f, x)[0, :, 0, 0]


@pytest.fixture
def in_depthwise(monkeypatch):
    def choose(job):
        return next(choice for choice in blocking.choices(job) if choice.kernel == "depthwise")

    monkeypatch.setattr(blocking, "choose", choose)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.optimized
def test_an_activation_over_the_whole_range(name, in_depthwise):
    sizes = np.float32([0, 1e-30, 1e-6, *np.linspace(0.01, 12, 300), 87, 90, 1e4, 1e12, np.inf])
    values = np.float32([*sizes, *-sizes, np.nan])
    expected = jax.jit(ACTIVATIONS[name])(values)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            assert_close(after_a_copy(ACTIVATIONS[name], values), expected, 2e-6)


@pytest.mark.parametrize(
    ("function", "exact", "most", "error"),
    [
        (lax.logistic, scipy.special.expit, 80, 4e-7),
        (lax.tanh, np.tanh, 20, 4e-7),
        (lax.exp, np.exp, 80, 4e-7),
        (lax.expm1, np.expm1, 80, 6e-7),
        (lax.erfc, scipy.special.erfc, 9, 6e-6),  # Its argument's square is rounded.
    ],
)
def test_small_results_are_right_too(function, exact, most, error, in_depthwise):
    sizes = np.geomspace(1e-20, most, 4000, dtype="f")
    values = np.concatenate([sizes, -sizes])
    np.testing.assert_allclose(after_a_copy(function, values), exact(np.float64(values)), error)


def test_log1p_over_its_whole_range(in_depthwise):
    small = np.geomspace(1e-36, 1, 4000, dtype="f")
    edges = [0, -1, -1.5, -3e38, 3e38, np.inf, -np.inf, np.nan]
    values = np.float32([*small, *-small, *small - 1, *1 / small, *np.linspace(-1, 2, 999), *edges])
    with np.errstate(all="ignore"):
        expected = np.log1p(np.float64(values))
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            np.testing.assert_allclose(after_a_copy(lax.log1p, values), expected, 4e-7)


@seeds(5)
@pytest.mark.parametrize("kernel", ["dense", "winograd", "depthwise"])
def test_random_geometry(kernel, seed, monkeypatch):
    rng = np.random.default_rng([seed, *kernel.encode()])
    rank, first, channels = pick(rng, 1, 2, 3), pick(rng, False, True), pick(rng, 8, 19, 48)
    groups, dtype = channels if kernel == "depthwise" else 1, pick(rng, "f", "f", jnp.bfloat16)
    layer = partial(
        pick(rng, jaxpad.conv, jaxpad.conv_transpose),
        strides=1 if kernel == "winograd" else pick(rng, 1, 2),
        feature_group_count=groups,
        channels_first=first,
    )
    spatial, activation = (
        ints(rng, 5, (60, 14, 7)[rank - 1], rank),
        pick(rng, *ACTIVATIONS.values()),
    )
    x = normal((2, channels, *spatial) if first else (2, *spatial, channels))
    weights = normal((*[3] * rank, channels // groups, channels), 1)
    weights /= np.sqrt(weights[..., 0].size, dtype="f")
    line = normal((channels, *[1] * rank * first), 2)
    residual = normal(jax.eval_shape(layer, x, weights).shape, 3)
    arrays = [array.astype(dtype) for array in (x, weights, line, residual)]

    def f(x, weights, line, residual):
        return activation(residual + (layer(x, weights, bias=line.ravel()) - line) * line)

    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(f)(*map(np.float32, arrays))
    monkeypatch.setattr(blocking, "choose", partial(draw_choice, rng, kernel))
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            y = run_fused(f, *arrays)
        assert y.dtype == dtype
        assert_close(np.float32(y), expected, 1e-4 if dtype == "f" else 2e-2)


@seeds(4)
@pytest.mark.parametrize("kernel", ["dense", "winograd", "depthwise"])
def test_the_steps_see_zeros_past_each_item(kernel, seed, monkeypatch):
    rng = np.random.default_rng([seed, 31, *kernel.encode()])
    rank, first, channels = pick(rng, 1, 2, 3), pick(rng, False, True), pick(rng, 16, 19, 48)
    groups, spatial = (
        channels if kernel == "depthwise" else 1,
        ints(rng, 5, 60 // rank**2 + 3, rank),
    )
    sizes = np.array([spatial, *(rng.integers(0, np.add(spatial, 1)) for _ in range(3))])
    weights = normal((*[3] * rank, channels // groups, channels), 1)
    layer = partial(
        pick(rng, jaxpad.ragged.conv, jaxpad.ragged.conv_transpose),
        kernel=weights / np.sqrt(weights[..., 0].size, dtype="f"),
        strides=1 if kernel == "winograd" else pick(rng, 1, 2),
        feature_group_count=groups,
        channels_first=first,
    )
    x = normal((4, channels, *spatial) if first else (4, *spatial, channels))
    line, activation = normal((channels, *[1] * rank * first), 2), pick(rng, nn.silu, nn.sigmoid)
    residual = normal(jax.eval_shape(layer, x, sizes)[0].shape, 3)

    def f(x, sizes, residual):
        return activation((layer(x, sizes)[0] - line) * line + residual)

    with jaxpad.limit_cpu_kernels("jax"):
        expected = jax.jit(f)(x, sizes, residual)
    monkeypatch.setattr(blocking, "choose", partial(draw_choice, rng, kernel))
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            y, kernels = into_poison(accelerate(f), x, sizes, residual)
        assert kernels[-1] == kernel  # Steps that were not fused would follow it.
        assert_close(y, expected, 1e-4)


def test_a_value_that_is_read_elsewhere_ends_the_chain():
    def f(x, kernel):
        y = conv(x, kernel) * 2
        z = nn.relu(y + x)
        return y, nn.tanh(conv(z, kernel) + z) * x, jnp.cos(conv(x, -kernel))

    assert_close(run_fused(f, X, KERNEL, count=2), f(X, KERNEL), 1e-4)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y * jnp.arange(10.0)[:, None],
        lambda y: y[:1] * 2 + X[:1, :, :1],
        lambda y: (y > 0) * 1.0,
        lambda y: y**4,
        lambda y: (y * 2).astype("bfloat16"),
    ],
)
def test_what_has_no_steps_is_still_right(after):
    def f(x, kernel):
        return after(conv(x, kernel)).astype("float32")

    x, kernel = np.round(X), np.round(KERNEL * 9)
    np.testing.assert_allclose(jax.jit(accelerate(f))(x, kernel), f(x, kernel), 1e-6)


def test_every_transform_sees_the_parts(path):
    def results(f):
        gradients = jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1))
        return (
            f(X, KERNEL),
            jax.jvp(gradients, (X, KERNEL), (X, KERNEL)),
            jax.vmap(f, (None, 0))(X, jnp.stack([KERNEL, -KERNEL])),
            jax.export.export(jax.jit(f))(X, KERNEL).call(X, KERNEL),
        )

    assert_close(*(jax.jit(partial(results, f))() for f in (accelerate(block), block)), 1e-3)


def test_a_linear_chain_has_a_transpose_and_a_series():
    def f(x):
        return conv(x, KERNEL) * KERNEL[0, 0, 0] + x

    assert_close(*(jax.linear_transpose(g, X)(X) for g in (accelerate(f), f)), 1e-4)
    assert_close(*(jet(g, [X], [[X, -X]]) for g in (accelerate(f), f)), 1e-4)


def test_a_straight_through_relu_keeps_its_own_gradient():
    through = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    through.defjvp(lambda x, tangent: (through(*x), *tangent))

    def f(x):
        return through(conv(x, KERNEL)).sum()

    assert "fused" in accelerate(f).explain(X)[1].replacement
    assert_close(jax.grad(accelerate(f))(X), jax.grad(lambda x: conv(x, KERNEL).sum())(X), 1e-4)
