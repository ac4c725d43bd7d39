"""On a mesh, each client gives the plain model's values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxpad
from jaxpad import ragged, streaming, tiling
from tests.programs import KERNEL, conv
from tests.support import assert_close, collectives, cpu_mesh, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
X, SIZES = normal((4, 24, 2)), np.int32([24, 10, 16, 20])
halved_gradient = jax.custom_vjp(jnp.tanh)
halved_gradient.defvjp(lambda x: (jnp.tanh(x), None), lambda _, g: (g / 2,))


def causal(x, kernel):
    x = jax.nn.softplus(conv(x, kernel, padding=[(2, 0)])) + jnp.arange(x.shape[1])[:, None] / 9
    return jaxpad.conv(halved_gradient(x / 4), kernel, padding=[(2, 0)])


def recurrent(x, kernel):
    def step(state, row):
        return (jax.nn.relu(state @ kernel[0] / 4) + jnp.log(1 + row**2),) * 2

    rows = causal(x, kernel).swapaxes(0, 1)
    return lax.scan(step, jnp.zeros_like(rows, shape=rows.shape[1:]), rows)[1].swapaxes(0, 1)


def layered(x, kernel):
    """Its loop over layers carries the input itself."""
    return lax.scan(lambda x, weights: (jnp.tanh(x @ weights), None), x, kernel)[0]


def normed(x, kernel):
    return jax.nn.standardize(causal(x, kernel), 1)


def on_a_ragged_batch(f, kernel, x, sizes):
    return ragged.apply(lambda x: f(x, kernel), x, sizes[:, None])[0]


def streamed(f, kernel, x, sizes):
    stream = streaming.Stream(f, x[:, :12], kernel, axis=1)
    state, first, _ = stream.step(
        stream.initial_state(), x[:, :12], kernel, sizes=sizes.clip(0, 12)
    )
    second = stream.step(state, x[:, 12:], kernel, sizes=(sizes - 12).clip(0))[1]
    return jnp.concatenate([first, second], 1)


def tiled(f, kernel, x, _):
    return tiling.apply(lambda x: f(x, kernel), x, 7)


def blended(f, kernel, x, _):
    return tiling.blend(lambda x: f(x, kernel), x, 24)


def each_alone(f, kernel, x, sizes):
    items = [f(x[i : i + 1, :size], kernel) for i, size in enumerate(sizes)]
    return jnp.concatenate([jnp.pad(y, [(0, 0), (0, 24 - y.shape[1]), (0, 0)]) for y in items])


def with_gradients(run):
    return jax.value_and_grad(lambda *arrays: jnp.sin(run(*arrays)).sum(), (0, 1))


def expected(client, f):
    sizes = SIZES if client in (on_a_ragged_batch, streamed) else [24] * 4
    return jax.jit(with_gradients(partial(each_alone, f, sizes=sizes)))(KERNEL, X)


def split(client, f, kernels=None):
    """Each shard has a half of the batch, unless it has one of the `kernels`."""
    specs = (P("a"), P(), P()) if kernels else (P(), P("a"), P("a"))
    mesh = cpu_mesh({"a": 2}, jax.sharding.AxisType.Auto)
    return jax.shard_map(partial(client, f), mesh=mesh, in_specs=specs, out_specs=P("a"))


CASES = [(on_a_ragged_batch, recurrent), (streamed, recurrent), (tiled, normed), (blended, normed)]


@pytest.mark.parametrize(("client", "f"), CASES)
def test_a_split_batch_stays_split_on_an_explicit_mesh(client, f):
    with jax.set_mesh(cpu_mesh({"a": 2})):
        arrays = jax.device_put((KERNEL, X, SIZES), (P(), P("a"), P("a")))
        assert jax.eval_shape(partial(client, f), *arrays).sharding.spec[0] == "a"
        step = jax.jit(with_gradients(partial(client, f))).lower(*arrays).compile()
        actual = jax.device_get(step(*arrays))
    assert_close(actual, expected(client, f), 1e-4)
    assert max(count for _, count in collectives(step)) < X.size / 2


@pytest.mark.parametrize(("client", "f"), [*CASES, (on_a_ragged_batch, normed)])
def test_a_split_batch(client, f):
    step = jax.jit(with_gradients(split(client, f))).lower(KERNEL, X, SIZES).compile()
    assert_close(step(KERNEL, X, SIZES), expected(client, f), 1e-4)
    assert {kind for kind, _ in collectives(step)} == {"all-reduce"}


def test_a_custom_derivative_that_gives_integers_too():
    with_signs = jax.custom_jvp(lambda x: (jnp.tanh(x), (x > 0).astype(int)))
    with_signs.defjvp(lambda xs, changes: jax.jvp(with_signs.fun, xs, changes))

    def f(x, kernel):
        return jnp.multiply(*with_signs(conv(x, kernel)))

    actual = jax.jit(with_gradients(split(on_a_ragged_batch, f)))(KERNEL, X, SIZES)
    assert_close(actual, expected(on_a_ragged_batch, f), 1e-4)


@pytest.mark.parametrize("f", [causal, layered])
@pytest.mark.parametrize("client", [on_a_ragged_batch, streamed, tiled, blended])
def test_each_shard_has_its_own_weights(client, f):
    def with_its_own(f, kernels, x, sizes):
        return client(f, kernels[0], x if f is causal else lax.pcast(x, "a", to="varying"), sizes)

    kernels = np.stack([KERNEL, -KERNEL])
    y = jax.jit(split(with_its_own, f, kernels=True))(kernels, X, SIZES)
    sizes = SIZES if client in (on_a_ragged_batch, streamed) else [24] * 4
    assert_close(y, jnp.concatenate([each_alone(f, own, X, sizes) for own in kernels]), 1e-4)


@pytest.mark.parametrize(("client", "method"), [(streamed, "linear"), (tiled, "nearest")])
def test_a_resize_is_recognised_on_a_mesh(client, method):
    def f(x, _):
        return jax.image.resize(x, (len(x), 2 * x.shape[1], 2), method)

    step = jax.jit(with_gradients(partial(client, f)))
    alone = step(KERNEL, X, SIZES)
    with jax.set_mesh(cpu_mesh({"a": 2})):
        arrays = jax.device_put((KERNEL, X, SIZES), (P(), P("a"), P("a")))
        actual = jax.device_get(step(*arrays))
    assert_close(actual, alone)


@pytest.mark.parametrize("spec", [P(), P("a")])
def test_a_layer_whose_constants_are_made_on_automatic_axes(spec):
    def f(x, _):
        return jaxpad.avg_pool(x, (3,), 2, ceil_mode=True)

    with jax.set_mesh(cpu_mesh({"a": 2})):
        y = on_a_ragged_batch(f, None, *jax.device_put((X, SIZES), spec))
    assert_close(np.asarray(y)[1:2, :5], f(X[1:2, :10], None))


@pytest.mark.parametrize("client", [on_a_ragged_batch, tiled])
def test_an_eager_call_with_weights_that_are_on_the_mesh(client):
    with jax.set_mesh(cpu_mesh({"a": 2})):
        y = client(normed, *jax.device_put((KERNEL, X, SIZES), (P(), P("a"), P("a"))))
    assert_close(np.asarray(y)[:1], normed(X[:1], KERNEL), 1e-4)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_patches_that_overlap(is_explicit):
    def overlapping(f, kernel, x, _):
        return tiling.blend(lambda x: f(x, kernel), x, 10)

    step = jax.jit(with_gradients(partial(overlapping, normed)))
    alone = step(KERNEL, X, SIZES)
    if is_explicit:
        with jax.set_mesh(cpu_mesh({"a": 2})):
            arrays = jax.device_put((KERNEL, X, SIZES), (P(), P("a"), P("a")))
            actual = jax.device_get(step(*arrays))
    else:
        actual = jax.jit(with_gradients(split(overlapping, normed)))(KERNEL, X, SIZES)
    assert_close(actual, alone, 1e-4)


def test_a_stream_that_was_made_outside():
    stream = streaming.Stream(recurrent, X[:2, :4], KERNEL)

    def in_a_scan(_, kernel, x, sizes):
        def step(state, chunk):
            return stream.step(state, chunk, kernel)[:2]

        state = lax.pcast(stream.initial_state(), "a", to="varying")
        return jnp.concatenate(lax.scan(step, state, jnp.stack(jnp.split(x, 6, 1)))[1], 1)

    actual = jax.jit(with_gradients(split(in_a_scan, None)))(KERNEL, X, SIZES)
    assert_close(actual, expected(tiled, recurrent), 1e-4)


@pytest.mark.parametrize("client", [on_a_ragged_batch, streamed, tiled])
def test_a_sum_over_the_shards_is_refused(client):
    def f(x, kernel):
        return conv(x, kernel) - lax.pmean(x, "a")

    with pytest.raises(ValueError, match=r"psum.*test_meshes.py.*outside f"):
        jax.jit(split(client, f))(KERNEL, X, SIZES)
