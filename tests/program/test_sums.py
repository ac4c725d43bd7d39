"""A sum over pieces counts each term once, and loses no more than the whole call's does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpad import streaming, tiling
from tests.programs import KERNEL, conv
from tests.ragged.test_apply import assert_each_alone
from tests.streaming.feeding import assert_streams
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
ONES = np.ones((1, 4096, 2), jnp.bfloat16)


def pooled_from(initial, reducer):
    return lambda x: lax.reduce_window(x, initial, reducer, (1, 3, 1), (1, 1, 1), "SAME")


def test_a_running_sum():
    *_, last = tiling.stream(partial(jnp.cumsum, axis=1), [ONES[:, :1, :1]] * 600, axis=1)
    assert last.dtype == jnp.bfloat16 and last.item() == 600


def test_a_narrow_total_of_format_2_is_widened():
    saved = {
        "seen": np.array([256], "int32"),
        "ends": np.full((1, 2), 2**30, "int32"),
        "spoiled": np.array([False]),
        "kept": {"0": 256 * ONES[:, :1]},
    }
    stream = streaming.Stream(partial(jnp.cumsum, axis=1), ONES[:, :1], axis=1)
    state, _, _ = stream.step(saved, ONES[:, :1])
    assert stream.step(state, ONES[:, :1])[1].tolist() == [[[258, 258]]]


@pytest.mark.parametrize("first", [lambda x: x, lambda x: x / x.max()], ids=["halos", "stages"])
def test_the_gradient_of_a_kernel_over_tiles(first):
    def loss(kernel):
        return tiling.apply(lambda x: conv(first(x), kernel), ONES, [4]).astype("float32").sum()

    gradient = jax.jit(jax.grad(loss))(KERNEL.astype(jnp.bfloat16))
    assert_close(np.float32(gradient), np.full(KERNEL.shape, 4096), 1e-2)


def test_a_product_over_traced_tiles():
    def gram(x):
        return jnp.einsum("btc,btd->cd", x, x)

    assert jax.jit(lambda x: tiling.apply(gram, x, [4]))(ONES).tolist() == [[4096] * 2] * 2


@pytest.mark.quick(1)
@pytest.mark.parametrize("reducer", [lax.add, lax.mul, lax.max])
def test_a_pool_counts_its_initial_value_once(reducer):
    f, x = pooled_from(0.5, reducer), normal((3, 24, 2))
    assert_each_alone(f, x)
    assert_streams(f, x, 4, [24, 13, 18])
    assert_close(tiling.apply(lambda x: f(x - x.mean()), x, [8]), f(x - x.mean()))


def test_a_border_never_wins_a_maximum():
    assert_each_alone(pooled_from(-np.inf, lax.max), -abs(normal((3, 24, 2))))


def test_any_other_pool_must_start_from_a_neutral_value():
    x = normal((3, 24, 2))
    assert_each_alone(pooled_from(-np.inf, jnp.logaddexp), x)
    with pytest.raises(ValueError, match=r"starts from 0\.5, which changes its result"):
        assert_each_alone(pooled_from(0.5, jnp.logaddexp), x)
