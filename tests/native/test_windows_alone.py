"""A convolution's output depends on its window alone, on layers large enough for Winograd's forms.

Each test runs at every level of the kernels. "Both directions" are the convolution and the gradient
for its input, which is the transposed convolution.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
import jaxpad.torchlike
from jaxpad._native import library
from tests.support import assert_close, kernels_in, normal, value_and_pullback

EPSILON = np.finfo("float32").eps
LAYERS = {  # The grid and the window. Between them, they take each of the forms.
    "3 x 3": ((2, 32, 32, 32), (3, 3)),
    "5 x 5": ((1, 32, 32, 32), (5, 5)),
    "3 taps": ((2, 512, 64), (3,)),
    "9 taps": ((1, 1024, 64), (9,)),
    "3-D": ((1, 8, 16, 16, 16), (3, 3, 3)),
    "deep": ((4, 14, 14, 256), (3, 3)),
}
layers = pytest.mark.parametrize("layer", LAYERS)
directions = pytest.mark.parametrize("convolve", [jaxpad.conv, jaxpad.conv_transpose])


*LOWER_LEVELS, BEST = library.LEVELS[: library.LEVELS.index(jaxpad.cpu_kernels()) + 1]


@pytest.fixture(
    autouse=True,
    params=[BEST, *(pytest.param(name, marks=pytest.mark.slow) for name in LOWER_LEVELS)],
)
def level(request):
    with jaxpad.limit_cpu_kernels(request.param):
        yield request.param


def arrays(layer):
    """An input, a kernel and a cotangent."""
    shape, window = LAYERS[layer]
    return normal(shape), normal((*window, shape[-1], shape[-1]), 1), normal(shape, 2)


def taps(x, window):
    """What each tap of a SAME window reads, in float64."""
    padded = np.pad(np.float64(x), [(0, 0), *((k // 2, k // 2) for k in window), (0, 0)])
    for tap in itertools.product(*map(range, window)):
        yield padded[:, *(slice(t, t + n) for t, n in zip(tap, x.shape[1:]))]


def direct(x, kernel):
    """At stride 1, either direction gives this for a kernel in Flax's layout."""
    matrices = kernel.reshape(-1, *kernel.shape[-2:])
    return sum(tap @ matrix for tap, matrix in zip(taps(x, kernel.shape[:-2]), matrices))


def direct_gradient(x, cotangent, window):
    rows = np.float64(cotangent).reshape(-1, cotangent.shape[-1])
    sums = [tap.reshape(len(rows), -1).T @ rows for tap in taps(x, window)]
    return np.reshape(sums, (*window, *sums[0].shape))


def kernel_gradient(x, cotangent, kernel):
    return np.asarray(value_and_pullback(jaxpad.conv, cotangent, x, kernel)[1][1])


def assert_own_rounding(actual, oracle, *operands):
    """The bound comes from the products of a result's own pixel, and is zero if they all are."""
    bound = 32 * EPSILON * oracle(*map(abs, operands)).max(-1, keepdims=True)
    assert ((abs(actual - oracle(*operands)) <= bound) | (bound > 1e30)).all()


def middle(x):
    return (0, *(n // 2 + 1 for n in x.shape[1:-1]))


@layers
def test_these_layers_take_the_fast_forms(layer, level):
    if level == "jax":
        pytest.skip("there are no kernels to choose from")
    x, kernel, cotangent = arrays(layer)
    step = jax.jit(partial(value_and_pullback, jaxpad.conv, jit=False))
    assert set(kernels_in(step.lower(cotangent, x, kernel))) == {"winograd", "winograd_gradient"}


def test_a_huge_frame_leaves_those_before_it():
    x = jnp.ones((1, 256, 64)).at[:, 2].set(1e20)
    y = jaxpad.conv(x, jnp.ones((3, 64, 64)), padding="CAUSAL")
    np.testing.assert_array_equal(y[0, :2], np.repeat([[64], [128]], 64, 1))


@layers
@directions
def test_a_no_data_pixel_keeps_to_its_windows(layer, convolve):
    for value, channels in itertools.product([-9999, 1e20, -3.4e38], [3, slice(None)]):
        x, kernel, _ = arrays(layer)
        x[*middle(x), channels] = value
        assert_own_rounding(np.asarray(convolve(x, kernel)), direct, x, kernel)


@pytest.mark.quick(3)
@layers
def test_a_no_data_pixel_that_the_loss_leaves_out_stays_out_of_the_gradient(layer):
    for value, channels in itertools.product([-9999, 1e20, -3.4e38], [3, slice(None)]):
        x, kernel, cotangent = arrays(layer)
        x[*middle(x), channels], window = value, kernel.shape[:-2]
        cotangent[sum(taps(x == np.float32(value), window)).any(-1)] = 0
        oracle = partial(direct_gradient, window=window)
        assert_own_rounding(kernel_gradient(x, cotangent, kernel), oracle, x, cotangent)


@layers
def test_an_outlier_in_a_corner_reaches_only_the_taps_that_read_it(layer):
    x, kernel, cotangent = arrays(layer)
    window = kernel.shape[:-2]
    x.flat[0] = cotangent.flat[-1] = 1e12
    expected = direct_gradient(x, cotangent, window)
    is_spared = abs(expected) < 1e4
    assert_close(kernel_gradient(x, cotangent, kernel)[is_spared], expected[is_spared], 2e-3)


@layers
@directions
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_keeps_to_its_windows(layer, convolve, value):
    x, kernel, _ = arrays(layer)
    x[*middle(x), 3] = value
    assert_close(convolve(x, kernel), direct(x, kernel), 1e-3)


@layers
@directions
def test_a_window_of_zeros_gives_exactly_the_bias(layer, convolve):
    x, kernel, _ = arrays(layer)
    x *= np.random.default_rng(0).random((*x.shape[:-1], 1)) < 0.01
    bias, is_empty = normal(x.shape[-1:]), direct(abs(x), abs(kernel)) == 0
    y = np.asarray(convolve(x, kernel, bias=bias))
    assert is_empty.any() and (y == bias)[is_empty].all()
    assert_close(y, direct(x, kernel) + bias, 1e-3)


@layers
def test_the_gradient_of_one_output_is_zero_outside_its_window(layer):
    x, kernel, _ = arrays(layer)
    gradient = jax.grad(lambda x: jaxpad.conv(x, kernel)[*middle(x), 5])(x)
    assert np.count_nonzero(gradient) == kernel[..., 5].size


@layers
@pytest.mark.parametrize("density", [0.002, 0.02])
def test_weights_that_meet_only_zeros_get_no_gradient(layer, density):
    x, kernel, cotangent = arrays(layer)
    rng, window = np.random.default_rng(0), kernel.shape[:-2]
    x, cotangent = (a * (rng.random(a.shape) < density) for a in (x, cotangent))
    actual, expected = kernel_gradient(x, cotangent, kernel), direct_gradient(x, cotangent, window)
    assert not actual[expected == 0].any()
    assert_close(actual, expected, 1e-4)


@layers
def test_no_negative_comes_from_what_has_none(layer):
    x, kernel, cotangent = (np.exp(8 * a) * (a > 1) for a in arrays(layer))
    y, gradients = value_and_pullback(jaxpad.conv, cotangent, x, kernel + np.float32(1e-3))
    assert min(float(result.min()) for result in (y, *gradients)) >= 0


def test_one_column_without_a_negative_weight_gives_none():
    x, kernel, _ = arrays("3 x 3")
    kernel[..., 17] = np.exp(8 * kernel[..., 17] - 40)
    assert jaxpad.conv(np.exp(8 * x), kernel)[..., 17].min() >= 0


@layers
@pytest.mark.parametrize("unit", [1, 1 / 16])
def test_small_whole_numbers_are_exact(layer, unit):
    x, kernel, cotangent = (np.ceil(abs(a)) * np.sign(a) * np.float32(unit) for a in arrays(layer))
    y, (dx, dk) = value_and_pullback(jaxpad.conv, cotangent, x, kernel)
    mirrored = np.flip(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)
    np.testing.assert_array_equal(y, direct(x, kernel))
    np.testing.assert_array_equal(dx, direct(cotangent, mirrored))
    np.testing.assert_array_equal(dk, direct_gradient(x, cotangent, kernel.shape[:-2]))


def causal_layers(kernel, axis):
    """Every way to make `axis` causal. The other axes keep their lengths."""
    window = kernel.shape[:-2]
    past = window[axis] - 1

    def padding(time, others="SAME"):
        return [time if a == axis else others for a in range(len(window))]

    def chomped(x):
        y = jaxpad.conv(x, kernel, padding=padding(past))
        return jax.lax.slice_in_dim(y, 0, -past, axis=axis + 1)

    masked = kernel * (np.indices(kernel.shape)[axis] <= past // 2)
    return [
        lambda x: jaxpad.conv(x, kernel, padding=padding("CAUSAL")),
        lambda x: jaxpad.conv(x, kernel, padding=padding((past, 0)), mode="edge"),
        lambda x: jaxpad.conv(jaxpad.pad(x, padding((past, 0), 0)), kernel, 1, padding("VALID")),
        lambda x: jaxpad.conv_transpose(x, kernel, padding=padding("CAUSAL")),
        chomped,
        lambda x: jaxpad.conv(x, masked),
    ]


@pytest.mark.parametrize(
    ("layer", "axis"),
    [("3 taps", 0), ("9 taps", 0), ("3 x 3", 0), ("3 x 3", 1), ("5 x 5", 1), ("3-D", 0)],
)
def test_the_future_changes_no_bit_of_the_past(layer, axis):
    x, kernel, other = arrays(layer)
    for run, now in itertools.product(causal_layers(kernel, axis), [3, 5]):
        is_past = np.indices(x.shape)[axis + 1] < now
        for future in other, -1e9, np.inf:
            changed = np.where(is_past, x, np.float32(future))
            ours, theirs = np.asarray(run(changed)), np.asarray(run(x))
            compared = is_past & ~np.isnan(ours)  # A masked tap makes NaN of infinity, as in lax.
            np.testing.assert_array_equal(ours[compared], theirs[compared])
            assert future is np.inf or compared.sum() == is_past.sum()


@pytest.mark.parametrize("padding", ["CAUSAL", "VALID"])
def test_the_gradients_of_a_loss_on_the_past_do_not_see_the_future(padding):
    x, kernel, cotangent = arrays("3 taps")
    run = partial(jaxpad.conv, padding=padding)
    cotangent = cotangent[:, : run(x, kernel).shape[1]]
    cotangent[:, 201:] = 0
    dx, dk = value_and_pullback(run, cotangent, x, kernel)[1]
    now = 201 if padding == "CAUSAL" else 203
    x[:, now:] = -1e9
    assert not dx[:, now:].any()
    np.testing.assert_array_equal(value_and_pullback(run, cotangent, x, kernel)[1][1], dk)


def test_an_item_changes_no_bit_of_another():
    x, kernel, _ = arrays("deep")
    before = jaxpad.conv(x, kernel)
    x[1, 5, 5] = 1e20
    np.testing.assert_array_equal(jaxpad.conv(x, kernel)[::2], before[::2])


@directions
def test_the_laplacian_of_a_constant_is_zero(convolve):
    stencil = np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    kernel = stencil[..., None, None] * np.eye(32, dtype="f")
    assert not convolve(np.full((2, 32, 32, 32), 101325, "f"), kernel)[:, 1:-1, 1:-1].any()


@pytest.mark.torch
def test_partial_convolutions_fill_a_hole_as_in_pytorch():
    import torch

    def inpaint(convolve, xp, x, valid, kernels):
        for kernel in kernels:
            count = convolve(valid, xp.ones_like(kernel))
            valid = xp.clip(count, 0, 1)
            x = convolve(x, kernel) * 288 / (count + 1e-8) * valid
        return x

    valid, kernels = np.ones((1, 32, 64, 64), "f"), normal((3, 32, 32, 3, 3)) / 17
    valid[..., 13:45, 18:51] = 0
    given = normal(valid.shape, 1) * valid, valid, kernels
    ours = inpaint(partial(jaxpad.torchlike.functional.conv2d, padding=1), jnp, *given)
    theirs = inpaint(partial(torch.conv2d, padding=1), torch, *map(torch.tensor, given))
    assert_close(ours, theirs.numpy(), 1e-4)
