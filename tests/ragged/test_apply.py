"""Under `ragged.apply`, each item gets the values and the gradients that it gets alone."""

import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxpad
from jaxpad import ragged
from tests import models
from tests.layers import LAYERS, draw_any_layer, summed_directions
from tests.programs import (
    KERNEL,
    assert_most_are_taken,
    batches_of_programs,
    conv,
    draw_layer,
    draw_program,
)
from tests.support import assert_close, compiles, cpu_mesh, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X, SIZES = normal((3, 24, 2)), np.array([[24], [13], [18]])


def cut(x, size):
    return x[(slice(None), *map(slice, size))]


def with_filler(x, sizes):
    is_real = np.asarray(ragged.mask(sizes, x.shape[1:-1]))[..., None]
    return np.where(is_real, x, np.nan).astype(x.dtype)


def each_alone(f, x, sizes, storage):
    """The results, padded with zeros to the shapes of `storage`."""

    def padded(y, like):
        return jnp.pad(y, [(0, 0), *((0, n - m) for m, n in zip(y.shape[1:], like.shape[1:]))])

    ys = [jax.tree.map(padded, f(cut(x[i : i + 1], size)), storage) for i, size in enumerate(sizes)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *ys)


def assert_each_alone(f, x=X, sizes=SIZES, tolerance=1e-4):
    y, lengths = jax.jit(partial(ragged.apply, f))(with_filler(x, sizes), sizes)
    assert_close(y, jax.jit(lambda x: each_alone(f, x, sizes, y))(x), tolerance)
    for size, length in zip(sizes, lengths.tolist()):
        assert list(jax.eval_shape(f, cut(x[:1], size)).shape[1 : 1 + len(length)]) == length


def assert_gradients(f, variables, x, sizes, tolerance=2e-4):
    def ours(variables, x, sizes):
        return jnp.sin(ragged.apply(partial(f, variables), x, sizes)[0]).sum()

    def alone(variables, x):
        items = (cut(x[i : i + 1], size) for i, size in enumerate(sizes) if all(size))
        return sum(jnp.sin(f(variables, item)).sum() for item in items)

    actual = jax.jit(jax.value_and_grad(ours, (0, 1)))(variables, with_filler(x, sizes), sizes)
    assert_close(actual, jax.jit(jax.value_and_grad(alone, (0, 1)))(variables, x), tolerance)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("skipped", [0, 1])
def test_a_loop_whose_next_step_would_divide_by_zero(reverse, skipped):
    def f(weight, x):
        def step(carry, row):
            left, total = carry
            share = weight * jnp.log(row**2) / left
            return (left - 1, total / 2 + share), total + share

        rows = x[0, skipped:]
        (_, total), ys = jax.lax.scan(
            step, (jnp.float32(rows.shape[0]), x[0, 0]), rows, None, reverse
        )
        return jnp.concatenate([total[None], ys])[None]

    assert_gradients(f, 0.7, X, np.array([[24], [1], [13]]))


def test_a_loop_with_no_steps_runs_no_inner_loop():
    def doubled_until_large(row):
        return jax.lax.while_loop(lambda row: abs(row).max() < 8, lambda row: 2 * row, row)

    def f(x):
        return x[:, 0] + jax.lax.map(doubled_until_large, x[0, 1:]).sum(0)

    y, _ = ragged.apply(f, X, [[24], [1], [13]])
    assert_close(y, jnp.concatenate([f(X[:1]), f(X[1:2, :1]), f(X[2:, :13])]))


def test_an_empty_item_adds_nothing_to_the_gradients():
    def f(kernel, x):
        y = LAYERS["roots"].f(conv(x, kernel) + kernel[0, 0])
        return y + kernel[0, 1] / jnp.square(x).sum(1, keepdims=True)  # Infinite with no pixels.

    assert_gradients(f, KERNEL / 2, X, np.array([[0], [13], [24]]), 2e-3)


@batches_of_programs(quick=4, slow=40, floor=0.8)
def test_random_programs(seeds, floor):
    def check(seed):
        rng, rank = np.random.default_rng([seed, 11]), [1, 1, 2, 3][seed % 4]
        draw = partial(draw_any_layer, rng) if rank == 1 else partial(draw_layer, rng, rank, True)
        f, x = draw_program(rng, rank, [60, 20, 8][rank - 1], draw)
        x = np.concatenate([x[:1], x[:1] / 2])
        sizes = np.array(x.shape[1:-1]) - rng.integers(0, [[1], [4]], (2, rank))
        y, _ = jax.jit(lambda x: ragged.apply(f, x, sizes))(with_filler(x, sizes))
        assert_close(y, each_alone(f, x, sizes, y), 1e-4)

    assert_most_are_taken(check, seeds, floor, "^apply: (f cannot|.* which f does not take)")


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (models.Recogniser, [[30], [9], [0], [17]]),
        (models.Decoder, [[6, 9], [7, 4]]),
        (models.Classifier, [[20, 17], [5, 22], [11, 11]]),
        (models.UNet, [[8, 4, 6], [2, 6, 8]]),
        pytest.param(models.Swin, [[8, 12], [12, 4]], marks=pytest.mark.slow),
    ],
)
@pytest.mark.optimized
def test_real_kinds_of_model(model, sizes, path):
    sizes = np.array(sizes)
    x = normal((len(sizes), *sizes.max(0), 3))

    def f(variables, x):
        return model().apply(variables, x, mutable=True)[0]

    assert_gradients(jaxpad.accelerate(f), models.variables_for(model(), x), x, sizes, 5e-3)


def test_a_loop_sees_no_filler():
    assert_gradients(lambda kernel, x: summed_directions(x @ kernel[0]), KERNEL, X, SIZES)


def test_a_length_whose_formula_overflows_int32():
    def f(x):
        return jaxpad.resize(x, [x.shape[1] * 16000 // 44100])

    x, sizes = normal((2, 220_500, 1)), np.array([[220_500], [140_001]])
    assert_each_alone(f, x, sizes)


def test_one_program_serves_every_size(caplog):
    run = jax.jit(partial(ragged.apply, lambda x: conv(x, stride=2).mean(1)))
    run(X, SIZES)
    assert compiles(caplog, lambda: run(X, SIZES - 3)) == 0


def test_a_tree_of_results_and_their_sizes():
    def f(x):
        return {
            "grid": jaxpad.max_pool(x, (2, 2), 2, channels_first=True),
            "loss": x.sum(),
            "logits": x.mean((2, 3)),
        }

    x, sizes = np.ones((2, 3, 6, 7), "f"), [[4, 7], [0, 2]]
    y, lengths = ragged.apply(f, x, sizes, channels_first=True)
    assert y["loss"].tolist() == [84, 0] and y["logits"].tolist() == [[1, 1, 1], [0, 0, 0]]
    assert y["grid"].shape == (2, 3, 3, 3) and y["grid"].sum((1, 2, 3)).tolist() == [18, 0]
    assert lengths["grid"].tolist() == [[2, 3], [0, 0]] and lengths["logits"].shape == (2, 0)


def test_tokens_need_no_channels_and_any_batch_axes_do():
    tokens, table = np.arange(12).reshape(2, 2, 3), jnp.arange(12.0)[:, None]
    y, sizes = ragged.apply(lambda t: table[t].mean((2, 3)), tokens, [[[1], [2]], [[3], [0]]])
    assert y.tolist() == [[0, 3.5], [7, 0]] and sizes.shape == (2, 2, 0)


@pytest.mark.parametrize(
    ("f", "size", "message"),
    [
        (lambda x: x + jnp.repeat(conv(x, stride=4), 4, 1), 13, "multiples of 4"),
        (partial(jaxpad.conv, kernel=KERNEL, padding="VALID"), 2, "exceeds the .*at least 3"),
        (lambda x: 2 * x if x.shape[1] == 13 else x, 13, r"mul at .*test_apply.py:\d+ does"),
        (lambda x: 2 * x if x.shape[1] == 13.0 else x, 13, "does something else"),
        (lambda x: x * (2 if x.shape[1] in {16, 32} else 1), 16, "does something else"),
        (lambda x: jnp.sin(x) if x.shape[1] % 2 else x, 13, "does something else"),
        (lambda x: jnp.sin(x) if x.shape[1] > 15 else x, 13, r"test_apply.py.* at least 16"),
        (lambda x: jnp.sin(x) if int(x.shape[1]) > 15 else x, 13, "at least 16"),
        (lambda x: jnp.sin(x) if x.shape[1] == 1 else x, 1, "at least 2"),
    ],
)
def test_a_size_that_f_does_not_take_is_an_error_or_nan(f, size, message):
    other = 24
    with pytest.raises(ValueError, match=rf"^apply: sizes holds \({size},\).*{message}"):
        ragged.apply(f, X[:2], [[size], [other]])
    run = checkify.checkify(jax.jit(partial(ragged.apply, f)), checkify.index_checks)
    error, (y, _) = run(X[:2], np.array([[size], [other]]))
    assert error.get() and np.isnan(y[0]).all()
    assert_close(y[1:], each_alone(f, X[1:2], [[other]], y))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda x: jnp.fft.fft(x, axis=1).real,
            r"fft.*test_apply.py:\d+ works on the whole",
        ),
        (lambda x: x.sort(1), "sort.* works on the whole axis"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "draws numbers"),
        (lambda x: x * np.hanning(x.shape[1])[:, None], r"test_apply.py:\d+ .* outside JAX"),
        (lambda x: x * math.lgamma(x.shape[1]), r"test_apply.py:\d+ uses a number"),
        (lambda x: x @ KERNEL[:, :, 0], r"test_apply.py:\d+ raises TypeError"),
    ],
)
def test_what_has_no_rule_is_an_error(f, message):
    with pytest.raises(ValueError, match=f"^apply: f cannot .*{message}"):
        ragged.apply(f, X, SIZES)


def test_sizes_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"sizes of shape \(3,\) does not fit x of shape"):
        ragged.apply(conv, np.ones((3, 8, 8, 8, 2), "f"), [3, 4, 5])


def test_custom_derivatives_are_kept():
    guided = jax.custom_vjp(lambda x: x - x.mean())
    guided.defvjp(lambda x: (guided(x), x), lambda x, g: (jnp.maximum(g, 0) + x.mean() + 1,))

    def f(kernel, x):
        return nn.relu(jnp.round(x) + 0 * x) + guided(conv(x, kernel))

    assert_gradients(f, KERNEL, X, SIZES)


def test_on_a_mesh_that_splits_the_batch():
    f, x, sizes = LAYERS["skip"].f, normal((4, 24, 2)), np.array([[24], [3], [0], [8]])
    run = jax.jit(partial(ragged.apply, f))
    expected = run(x, sizes)
    with jax.set_mesh(cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto)):
        assert_close(run(*jax.device_put((x, sizes), jax.P("a"))), expected)


@pytest.mark.quick(1)
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_a_deep_stack_of_strides(padding):
    """JAX's own reasoning about such lengths does not end."""

    def f(x):
        for size, stride in [(10, 5), *[(3, 2)] * 4, *[(2, 2)] * 3]:
            x = nn.max_pool(x, (size,), (stride,), padding)
        return x - x.mean()

    assert_each_alone(f, normal((2, 3000, 1)), np.array([[2999], [1501]]))


def test_a_loop_drops_the_nan_of_its_steps_on_filler():
    def f(x):
        def step(carry, row):
            left, total = carry
            return (left - 1, total + row / left), total / left

        (_, total), ys = jax.lax.scan(step, (jnp.float32(x.shape[1]), x[0, 0]), x[0])
        return conv(ys[None] + total) @ ys.T @ ys

    assert_each_alone(f, X, np.array([[24], [1], [13]]))


def normed_in_groups(x):
    groups = x.reshape(1, 2, -1)
    return jax.nn.standardize(groups, 2).reshape(x.shape)


@pytest.mark.parametrize("minds_the_order", [False, True])
def test_a_group_norm_of_a_flattened_picture(minds_the_order):
    """As the attention of a VAE has. The filler between the rows is moved only if it must be."""

    def f(weight, x):
        y = normed_in_groups(jnp.moveaxis(jnp.concatenate([x, weight * x**2], -1), -1, 1))
        tokens = normed_in_groups(y.reshape(1, 4, -1))
        tokens = tokens.cumsum(2) / 9 if minds_the_order else tokens
        tokens = tokens @ jax.nn.softmax(tokens.mT @ tokens, 1)
        return jnp.moveaxis(normed_in_groups(tokens.reshape(y.shape)), 1, -1)

    x, sizes = normal((3, 6, 5, 2)), np.array([[6, 5], [4, 3], [2, 5]])
    assert_gradients(f, 0.7, x, sizes)
    program = jax.jit(partial(ragged.apply, partial(f, 0.7))).lower(x, sizes).as_text()
    assert ("stablehlo.gather" in program) == minds_the_order


def test_a_loop_after_a_mutable_array_is_read():
    gain = jax.new_ref(np.float32(0.5))

    def f(x):
        return jax.lax.scan(lambda c, row: (c / 2 + row,) * 2, x[0, 0], x[0] * gain[...])[1][None]

    assert_each_alone(f)


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_stays_a_tree(reverse):
    def f(growth, x):
        pairs = jax.lax.associative_scan(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (growth * x, x), reverse, axis=1
        )
        return jnp.arcsinh(pairs[1])

    x, sizes = X.copy(), np.array([[24], [2], [13]])
    x[1] = 1e6  # Repeated over the storage, its totals would overflow.
    assert_each_alone(partial(f, 0.9), x, sizes)
    assert_gradients(f, 0.9, x, sizes)
    run = jax.jit(partial(ragged.apply, partial(f, 0.9)))
    assert "stablehlo.while" not in run.lower(x, sizes).as_text()
