import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad.initializers import bilinear, icnr
from jaxpad.linen import ConvTranspose
from tests.support import assert_close, normal

KEY = jax.random.key(0)


def interior_spread(init, sizes, strides, groups=1):
    """How much a fresh layer's output varies within a channel, for a constant input."""
    layer = ConvTranspose(4, sizes, strides, kernel_init=init, feature_group_count=groups)
    y, _ = layer.init_with_output(KEY, jnp.ones((*[8] * len(sizes), 2)))
    interior = np.asarray(y)[tuple(slice(size, -size) for size in sizes)].reshape(-1, 4)
    assert abs(interior).min() > 0
    return np.ptp(interior, axis=0).max()


@pytest.mark.quick(4)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("sizes", "strides"),
    [((4, 4), 2), ((3, 3), 2), ((2, 2), 2), ((16,), 8), ((5, 7), (2, 3)), ((3, 4, 4), 2)],
)
def test_a_constant_image_stays_constant(sizes, strides, groups):
    for init in bilinear(strides), icnr(strides):
        assert interior_spread(init, sizes, strides, groups) < 1e-5


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (4, 2), (5, 3), (8, 4), (6, 2)])
def test_bilinear_without_strides_keeps_a_constant_image_constant(size, stride):
    assert interior_spread(bilinear(), (size, size), stride) < 1e-5


def test_the_default_initializer_makes_a_checkerboard():
    assert interior_spread(jax.nn.initializers.lecun_normal(), (4, 4), 2) > 0.1


@pytest.mark.parametrize("stride", [2, 4])
def test_bilinear_is_image_resize(stride):
    x = normal((6, 5, 3))
    y = jaxpad.conv_transpose(x, bilinear()(KEY, (2 * stride, 2 * stride, 3, 3)), stride)
    inside = (slice(stride, -stride),) * 2
    assert_close(y[inside], jax.image.resize(x, y.shape, "bilinear")[inside])


def test_icnr_is_a_convolution_and_then_nearest_neighbours():
    base, x = jax.nn.initializers.normal(1), normal((4, 4, 3))
    y = jaxpad.conv_transpose(x, icnr(2, base)(KEY, (2, 2, 3, 5)), 2)
    assert_close(y, (x @ base(KEY, (1, 1, 3, 5))[0, 0]).repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("init", [bilinear(), icnr(2)])
def test_dtype(init):
    chex.assert_type(init(KEY, (4, 2, 2)), jnp.float32)
    chex.assert_type(init(KEY, (4, 2, 2), jnp.bfloat16), jnp.bfloat16)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (6, 2), (5, 2), (9, 3)])
def test_a_layer_tells_bilinear_its_strides(size, stride):
    layer = ConvTranspose(1, size, stride, kernel_init=bilinear())
    y, _ = layer.init_with_output(jax.random.key(0), np.ones((8, 1), "f"))
    np.testing.assert_allclose(y[size:-size], 1, 1e-6)
