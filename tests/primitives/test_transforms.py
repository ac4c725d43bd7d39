"""Every transform on every operation. All tests run under strict dtype and rank promotion."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.experimental import checkify
from jax.experimental.jet import jet

import jaxpad
from tests.operations import KERNEL, OPERATIONS, X
from tests.support import assert_close, back_end, kernels_in, normal


@pytest.fixture(params=OPERATIONS, scope="module")
def operation(request):
    return OPERATIONS[request.param]


def loss_of(operation):
    return lambda x, kernel: jnp.sin(operation(x, kernel)).sum()


def gradient_of(operation):
    return jax.grad(loss_of(operation), (0, 1))


@pytest.fixture(scope="module")
def expected(operation):
    """The eager value and gradients."""
    return operation(X, KERNEL), gradient_of(operation)(X, KERNEL)


def value_and_gradients(operation):
    return lambda x, kernel: (operation(x, kernel), gradient_of(operation)(x, kernel))


def test_derivatives_match_finite_differences_in_float64(operation, path):
    """Forward mode, reverse mode, and both orders of a second derivative."""
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        point = X.astype(float), KERNEL.astype(float)
        direction = tuple(rng.standard_normal(a.shape) for a in point)

        def along_direction(gradients):
            return sum(map(jnp.vdot, gradients, direction))

        @jax.jit
        def derivatives(*point):
            loss, slope = jax.jvp(loss_of(operation), point, direction)
            gradients, forward = jax.jvp(gradient_of(operation), point, direction)
            reverse = jax.grad(lambda *p: along_direction(gradient_of(operation)(*p)), (0, 1))
            return (
                (loss, gradients),
                (slope, forward),
                (along_direction(gradients), reverse(*point)),
            )

        def at(step):
            return derivatives(*(a + step * d for a, d in zip(point, direction)))

        (loss, _), forward, reverse = at(0)
        differences = jax.tree.map(lambda a, b: (a - b) / 2e-6, at(1e-6)[0], at(-1e-6)[0])
        chex.assert_type(loss, jnp.float64)
        assert_close(forward, differences)
        assert_close(reverse, forward, 1e-9)


def test_jit_remat_and_scan(operation, expected, path):
    def scanned(x, kernel):
        step = jax.checkpoint(lambda kernel, x: (kernel, operation(x, kernel)))
        return lax.scan(step, kernel, x[None])[1][0]

    assert_close(jax.jit(value_and_gradients(scanned))(X, KERNEL), expected, 1e-4)


def test_vmap_over_inputs_and_kernels(operation, path):
    xs, kernels = np.stack([X, -X], 2), np.stack([KERNEL, 2 * KERNEL], -1)
    run = value_and_gradients(operation)
    over_kernels = jax.vmap(run, (None, -1))
    actual = jax.jit(jax.vmap(over_kernels, (2, None)))(xs, kernels)
    with back_end("native"):
        for i, j in (0, 1), (1, 0):
            one = jax.tree.map(lambda a: a[i, j], actual)  # noqa: B023
            assert_close(one, run(xs[:, :, i], kernels[..., j]), 1e-4)


@pytest.mark.quick(2)
def test_without_jit(operation, expected):
    with jax.disable_jit():
        assert_close(operation(X, KERNEL), expected[0])


@pytest.mark.quick(5)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rounds_only_the_result(operation, dtype):
    def run(x, kernel):
        y, pullback = jax.vjp(operation, x, kernel)
        return y, pullback(jnp.ones_like(y))[0]

    narrow = X.astype(dtype), KERNEL.astype(dtype)
    actual = jax.jit(run)(*narrow)
    with back_end("gpu"):
        chex.assert_type(list(jax.eval_shape(run, *narrow)), dtype)
    chex.assert_type(list(actual), dtype)
    wide = run(*(a.astype(np.float32) for a in narrow))
    assert_close([np.float32(a) for a in actual], list(wide), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.quick(3)
def test_export_with_a_symbolic_batch_for_every_platform(operation, expected):
    shape = export.symbolic_shape("batch, 6, 5, 4")
    exported = export.export(
        jax.jit(value_and_gradients(operation)), platforms=("cpu", "cuda", "tpu")
    )(jax.ShapeDtypeStruct(shape, X.dtype), KERNEL)
    assert_close(exported.call(X, KERNEL), expected, 1e-4)


def test_empty_batch(operation, expected, path):
    y, (dx, dk) = jax.jit(value_and_gradients(operation))(X[:0], KERNEL)
    chex.assert_shape([y, dx], [(0, *expected[0].shape[1:]), X[:0].shape])
    assert not dk.any()


def test_a_second_eager_call_compiles_nothing(operation, expected, caplog):
    operation(X, KERNEL)
    with jax.log_compiles():
        operation(X + 1, KERNEL)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_debug_nans_and_infs(operation, value):
    watch = jax.debug_nans if np.isnan(value) else jax.debug_infs
    x = jnp.full(X.shape, value)
    if np.isinf(value) and not np.isinf(operation(x, KERNEL)).any():  # Signs that differ give NaN.
        x = jnp.asarray(X).at[:, 2, 2, 0].set(value)
    with watch(True), pytest.raises(FloatingPointError):
        operation(x, KERNEL)


def test_jet(operation, path):
    direction = normal(X.shape) / 8, normal(KERNEL.shape) / 8

    def slope(*point):
        return jax.jvp(operation, point, direction)[1]

    @jax.jit
    def both(*point):
        series = [(d, jnp.zeros_like(d)) for d in direction]
        return jet(operation, point, series)[1], list(jax.jvp(slope, point, direction))

    assert_close(*both(X, KERNEL), 1e-3)


def test_checkify_raises_no_false_alarm(operation, expected):
    checks = checkify.index_checks | checkify.nan_checks
    error, gradients = jax.jit(checkify.checkify(gradient_of(operation), checks))(X, KERNEL)
    assert error.get() is None
    assert_close(gradients, expected[1], 1e-4)


def test_the_cost_is_known_without_the_kernels(operation):
    with jaxpad.limit_cpu_kernels("jax"):
        lowered = jax.jit(operation).lower(X, KERNEL)
    assert kernels_in(lowered) == []
    written = 4 * jax.eval_shape(operation, X, KERNEL).size
    assert lowered.compile().cost_analysis()["bytes accessed"] >= X.nbytes / 4 + written


def test_a_policy_that_saves_products(operation, expected):
    saving = jax.checkpoint(operation, policy=jax.checkpoint_policies.dots_saveable)
    assert_close(jax.jit(gradient_of(saving))(X, KERNEL), expected[1], 1e-4)
