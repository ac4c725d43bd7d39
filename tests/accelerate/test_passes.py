"""Under `accelerate`, norms and activations take one pass each, and channels stay last."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import accelerate
from tests.accelerate.test_epilogues import ACTIVATIONS, KERNEL, conv
from tests.native.test_convolutions import LEVELS
from tests.support import assert_close, kernels_in, normal

pytestmark = [
    pytest.mark.usefixtures("default_promotion"),
    pytest.mark.skipif(not LEVELS, reason="the kernels are not built, or are off"),
    pytest.mark.optimized,
]
X, SCALE = normal((2, 16, 17, 32)), normal(32, 2)


def block(activation, axes, x, kernel, scale):
    y = conv(x, kernel)
    y = (y - y.mean(axes, keepdims=True)) * lax.rsqrt(y.var(axes, keepdims=True) + 1e-5)
    return conv(activation(y * scale + scale[::-1]), kernel)


def gradients_of(f):
    return jax.jit(jax.value_and_grad(lambda *arrays: jnp.sin(f(*arrays)).mean() * 99, (0, 1, 2)))


@pytest.mark.quick(4)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_norm_and_its_activation_under_grad(name, axes):
    f = partial(block, ACTIVATIONS[name], axes)
    expected = gradients_of(f)(X, KERNEL, SCALE)
    for level in LEVELS:
        with jaxpad.limit_cpu_kernels(level):
            lowered = gradients_of(accelerate(f)).lower(X, KERNEL, SCALE)
            assert kernels_in(lowered).count("pointwise") >= 2
            assert_close(lowered.compile()(X, KERNEL, SCALE), expected, 2e-4)


def test_the_backward_pass_keeps_one_grid_for_each_block():
    def temporaries(depth):
        def f(x, kernel, scale):
            for _ in range(depth):
                y = conv(x, kernel)
                x = nn.silu((y - y.mean((0, 1, 2))) * scale)
            return conv(x, kernel)

        program = gradients_of(accelerate(f)).lower(large, KERNEL, SCALE).compile()
        return program.memory_analysis().temp_size_in_bytes

    large = normal((2, 64, 64, 32))
    assert temporaries(6) - temporaries(2) < 4 * 1.3 * large.nbytes


def test_second_derivatives_and_batches(path):
    def results(f):
        gradient = gradients_of(f)
        arrays = X, KERNEL, SCALE
        mapped = jax.vmap(gradient, (None, None, 0))(X, KERNEL, jnp.stack([SCALE, -SCALE]))
        return jax.jvp(gradient, arrays, arrays), mapped

    f = partial(block, nn.silu, (0, 1, 2))
    assert_close(*(jax.jit(partial(results, g))() for g in (accelerate(f), f)), 2e-3)


def guided_relu():
    relu = jax.custom_vjp(nn.relu)
    relu.defvjp(lambda x: (nn.relu(x), x), lambda x, g: (jnp.where(x > 0, nn.relu(g), 0),))
    return relu


def straight_through():
    step = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
    step.defjvp(lambda x, tangent: (step(*x), *tangent))
    return step


def with_a_stopped_gate():
    return lambda x: x * lax.stop_gradient(nn.sigmoid(x))


def with_other_values_in_a_vjp():
    relu = jax.custom_vjp(nn.relu)
    relu.defvjp(lambda x: (nn.leaky_relu(x, 0.5), x), lambda x, g: (g * (x > 0),))
    return relu


def with_other_values_in_a_jvp():
    relu = jax.custom_jvp(nn.relu)
    relu.defjvp(lambda x, tangent: (nn.leaky_relu(*x, 0.5), *tangent))
    return relu


def between_two_layers(activation, x, kernel, scale):
    return conv(activation(conv(x, kernel) * scale), kernel)


def with_channels_first(activation, x, kernel, scale):
    x = jnp.moveaxis(x, -1, 1)
    for _ in range(8):
        x = activation(lax.conv(x, kernel.transpose(3, 2, 0, 1), (1, 1), "SAME") * scale[0] / 2)
    return x


@pytest.mark.parametrize(
    "make",
    [
        guided_relu,
        straight_through,
        with_a_stopped_gate,
        with_other_values_in_a_vjp,
        with_other_values_in_a_jvp,
    ],
)
def test_an_activation_keeps_its_own_derivative(make):
    activation = make()
    others = (partial(f, activation) for f in (between_two_layers, with_channels_first))
    for model in partial(block, activation, (1, 2)), *others:
        assert_close(*(gradients_of(f)(X, KERNEL, SCALE) for f in (accelerate(model), model)), 2e-4)


def in_torchs_layout(x, kernel, scale):
    def layer(x, kernel, groups=1):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)

    kernel, scale = kernel.transpose(3, 2, 0, 1), scale[:, None, None]
    for _ in range(3):
        y = nn.relu(layer(x, kernel) * scale)
        y = nn.hard_swish(layer(y, kernel[:, :1], 32))
        y = y * nn.sigmoid(y.mean((2, 3), keepdims=True))
        y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 1, 1), "SAME")
        y = jnp.pad(y, [(0, 0), (0, 0), (1, 0), (0, 2)])[:, :, :-1, 2:]
        x = x + layer(jnp.concatenate([y[:, 8:], x[:, :8]], 1), kernel)
    return x


def test_a_model_with_its_channels_first_is_turned_only_at_its_ends():
    arrays = np.moveaxis(X, -1, 1), KERNEL, SCALE / 2
    ours = jax.jit(accelerate(in_torchs_layout))
    assert "channels_first(1)" not in ours.lower(*arrays).as_text()
    assert "channels_first(0)" in ours.lower(*arrays).as_text()
    assert_close(ours(*arrays), in_torchs_layout(*arrays), 1e-4)
    assert_close(*(gradients_of(f)(*arrays) for f in (ours, in_torchs_layout)), 1e-3)


def test_a_grid_that_is_turned_both_ways():
    """All its axes have one length, so only the values tell the two apart."""

    def f(x):
        for _ in range(12):
            x = nn.tanh(lax.conv(x, KERNEL.transpose(3, 2, 0, 1), (1, 1), "SAME"))
        return x, (x + x.transpose(0, 2, 3, 1)).sum((2, 3))

    x = normal((1, 32, 32, 32))
    assert "channels_first(1)" not in jax.jit(accelerate(f)).lower(x).as_text()
    assert_close(accelerate(f)(x), f(x), 1e-4)


def test_a_ragged_batch_is_turned_packed_and_fused_too():
    def f(y):
        for stride in 1, 1, 1, 1, 1, 1, 2:
            y = lax.conv(y, KERNEL.transpose(3, 2, 0, 1), (stride, stride), "SAME")
            y = nn.relu(y * SCALE[:, None, None] + 0.3)
        return y / jnp.broadcast_to(jnp.linalg.norm(y, axis=1, keepdims=True), y.shape)

    x, sizes = normal((2, 32, 31, 34)), np.array([[31, 34], [18, 25]])
    items = [x[None, i, :, :height, :width] for i, (height, width) in enumerate(sizes)]
    x[1, :, 18:] = np.nan

    def batched(x, sizes):
        return jaxpad.ragged.apply(f, x, sizes, channels_first=True)[0]

    lowered = jax.jit(batched).lower(x, sizes)
    calls = [line for line in lowered.as_text().splitlines() if "channels_first(" in line]
    assert len(calls) == 7
    assert all(word in call for call in calls for word in ("first(0)", "packed(", "steps("))
    ys = lowered.compile()(x, sizes)
    slopes = jax.jit(jax.grad(lambda *arrays: jnp.sin(batched(*arrays)).sum()))(x, sizes)
    for y, slope, item in zip(ys, slopes, items):
        (expected,), gradient = f(item), jax.grad(lambda x: jnp.sin(f(x)).sum())(item)[0]
        assert_close(y[*map(slice, expected.shape)], expected, 1e-4)
        assert_close(slope[*map(slice, gradient.shape)], gradient, 1e-3)


def test_a_ragged_batch_keeps_a_users_derivative_of_a_relu():
    leaky = jax.custom_jvp(nn.relu)
    leaky.defjvps(lambda change, _, x: change * jnp.where(x > 0, 1, 0.5))

    def total(x):
        return jaxpad.ragged.apply(leaky, x, [[3]])[0].sum()

    assert jax.grad(total)(jnp.array([[-1.0, 2.0, -3.0, 4.0]])).tolist() == [[0.5, 1, 0.5, 0]]
