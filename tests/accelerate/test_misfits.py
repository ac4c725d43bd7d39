"""What only looks like one of `accelerate`'s patterns still gives the values of `f`."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import accelerate
from tests.programs import conv, with_parameters
from tests.support import assert_close, normal, pick, seeds

pytestmark = pytest.mark.usefixtures("default_promotion")
X, KERNEL, LINE = normal((2, 20, 16)), normal((3, 16, 16), 1) / 7, normal((16,), 2)


def after_a_convolution(tail):
    return lambda x: tail(conv(x, KERNEL))


def gate(x):
    squeezed = with_parameters(nn.Conv(4, 1))(x.mean(1, keepdims=True))
    return x * nn.sigmoid(with_parameters(nn.Conv(16, 1))(nn.silu(squeezed)))


MISFITS = {
    "one channel twice": with_parameters(nn.Sequential([nn.Conv(1, 3), nn.Conv(1, 3)])),
    "one position twice": lambda x: with_parameters(nn.Sequential([nn.Conv(4, 1), nn.Conv(4, 1)]))(
        x[:1, :1]
    ),
    "a gate": gate,
    "a minimum of bools": after_a_convolution(lambda y: jnp.where(jnp.minimum(y > 0, y < 1), y, 0)),
    "a maximum of bools": after_a_convolution(lambda y: jnp.where(jnp.maximum(y > 1, y < 0), y, 0)),
    "bools compared": after_a_convolution(lambda y: jnp.where(lax.gt(y > 0, y > 1), y, 0)),
    "bools chosen": after_a_convolution(
        lambda y: jnp.where(lax.select(y > 0, y > 1, y < -1), y, 0)
    ),
    "integers": after_a_convolution(lambda y: (y.astype("int32") * 2).astype("float32")),
    "three cases": after_a_convolution(lambda y: lax.select_n((y > 0).astype("int32"), y, -y, y)),
    "a sum with itself": after_a_convolution(lambda y: y + y),
    "a pad of a vector": lambda x: jnp.pad(x[0, 0], 2, "reflect"),
    "a pad of every axis": lambda x: jnp.pad(x, 1, "edge"),
    "a resize of the batch": lambda x: jax.image.resize(x, (4, 20, 16), "linear"),
    "a resize to nothing": lambda x: jax.image.resize(x, (2, 0, 16), "nearest"),
    "a pool of a vector": lambda x: lax.reduce_window(x[0, 0], 0.0, lax.add, [3], [1], "SAME"),
    "a pool that crops": lambda x: nn.max_pool(x, (3,), (1,), [(-2, 4)]),
    "a pool wider than its input": lambda x: nn.avg_pool(x, (30,)),
}


@pytest.mark.parametrize("name", MISFITS)
def test_it_is_left_or_right(name):
    assert_close(jax.jit(accelerate(MISFITS[name]))(X), jax.jit(MISFITS[name])(X), 1e-4)


def draw_tail(rng):
    """Steps on floats, bools and integers, with operands of every rank that broadcasts."""
    shapes = (), (16,), (1, 1, 16), (20, 1), (2, 1, 16), (2, 1, 1), (2, 20, 1), X.shape
    operations = [jnp.add, jnp.multiply, jnp.minimum, jnp.maximum, jnp.greater, jnp.less_equal]
    operations += [lambda a, b: jnp.where(a > 0, b, a), lambda a, b: 1.0 * a - b]
    operations += [lambda a, b: a / (2 + abs(b)), lambda a, b: a.astype("int32") + b]
    steps = [
        (pick(rng, *operations), rng.integers(-number - 1, 0, 2), rng.random() < 0.5)
        for number in range(rng.integers(2, 7))
    ]
    operands = [np.round(4 * normal(pick(rng, *shapes), i)) / 4 for i in range(len(steps))]

    def tail(y):
        values = [y]
        for (operation, (_, other), is_given), operand in zip(steps, operands):
            values.append(
                operation(values[-1], jnp.asarray(operand) if is_given else values[other])
            )
        return jnp.where(values[-1] > 0, y, 1.0 * values[-1])

    return tail


@seeds(4)
def test_random_steps_after_a_convolution(seed):
    rng = np.random.default_rng([seed, 6])
    tails = [draw_tail(rng) for _ in range(8)]

    def f(x, kernel):  # Whole numbers keep the comparisons exact.
        return [tail(conv(x, kernel + i)) for i, tail in enumerate(tails)]

    arrays = np.round(X), np.round(4 * KERNEL)
    assert_close(jax.jit(accelerate(f))(*arrays), jax.jit(f)(*arrays), 1e-4)


def full(value, *shape):
    return np.full(shape, value, "f")


@pytest.mark.parametrize(
    ("f", "x", "a", "b"),
    [
        (lambda x, a, b: x * a * b, 1e-30, full(1e20, 1, 1, 16), full(1e20, 1, 1, 16)),
        (lambda x, a, b: x / a / b, 1e30, full(1e25, 1, 1, 16), full(1e25, 1, 1, 16)),
        (lambda x, a, b: x * (a * b), 1e30, full(1e20, 2, 20, 1), full(1e-20, 1, 1, 16)),
        (lambda x, a, b: 1 / (x * a), -0.0, full(2, 1, 1, 16), 0),
    ],
)
def test_products_keep_their_order(f, x, a, b):
    x = full(x, *X.shape)
    assert any(finding.replacement for finding in accelerate(f).explain(x, a, b))
    np.testing.assert_allclose(jax.jit(accelerate(f))(x, a, b), f(jnp.asarray(x), a, b), 1e-6)


def test_the_slope_of_a_shift_beside_an_infinity():
    def slopes(speed_up):
        f = speed_up(lambda shift: jnp.full(X.shape, -jnp.inf) * LINE + shift)
        return jax.jvp(f, [LINE], [LINE])[1], jax.vjp(f, LINE)[1](X)

    assert_close(slopes(accelerate), slopes(partial))


@pytest.mark.parametrize("padding", [(-5, 1), (-1, 1), (4, 0)])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_padding_that_xla_would_read_past(padding, groups, path):
    x, kernel = normal((2, 20, 32)), normal((3, 32 // groups, 32), 1) / 7

    def step(f):
        return jax.jit(jax.value_and_grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1)))

    def written_out(x, kernel):
        x = lax.optimization_barrier(lax.pad(x, 0.0, [(0, 0, 0), (*padding, 0), (0, 0, 0)]))
        return jaxpad.conv(x, kernel, padding="VALID", feature_group_count=groups)

    def f(x, kernel):
        numbers = "NHC", "HIO", "NHC"
        return lax.conv_general_dilated(x, kernel, [1], [padding], None, None, numbers, groups)

    assert_close(step(accelerate(f))(x, kernel), step(written_out)(x, kernel), 1e-3)
