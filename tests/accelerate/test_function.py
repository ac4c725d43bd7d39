"""An accelerated function is called as the plain one is, whatever its model is written in."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import accelerate, ragged, tiling
from tests.programs import KERNEL, conv
from tests.support import assert_close, compiles, normal

X = normal((4, 12, 2))
pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def model_with_state(nnx):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Conv(2, 4, 3, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return nn.relu(nn.BatchNorm(not train)(nn.Conv(4, 3)(x))), "a name"


def test_flags_and_batch_statistics_pass_through():
    variables = jax.jit(partial(Block().init, train=False))(jax.random.key(0), X)
    options = {"train": True, "mutable": ["batch_stats"]}
    ((y, name), changed) = accelerate(Block().apply)(variables, X, **options)
    expected = Block().apply(variables, X, **options)
    assert_close((y, changed), (expected[0][0], expected[1]))
    assert name == "a name"


@pytest.mark.parametrize("call", ["the model", "an argument", "a training step"])
def test_nnx_state_is_updated(call, nnx):
    import optax

    def run(speed_up):
        model = model_with_state(nnx)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        def train(model, optimizer, x):
            loss, gradients = nnx.value_and_grad(lambda model: jnp.sin(model(x)).mean())(model)
            optimizer.update(model, gradients)
            return loss

        step = {
            "the model": partial(speed_up(model), X),
            "an argument": partial(nnx.jit(speed_up(lambda model, x: model(x))), model, X),
            "a training step": partial(nnx.jit(speed_up(train)), model, optimizer, X),
        }[call]
        return step(), step(), nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))

    assert_close(run(accelerate), run(lambda f: f))


@pytest.mark.parametrize(
    "run",
    [
        lambda f: jax.jit(f)(X),
        lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum())(X),
        lambda f: jax.vmap(f)(X[:, None]),
        lambda f: tiling.apply(f, X, [4]),
        lambda f: np.concatenate(list(tiling.stream(f, np.split(X, 3, 1), axis=1)), 1),
        lambda f: ragged.apply(f, X, [[12], [5], [0], [7]]),
    ],
    ids=["jit", "grad", "vmap", "tiles", "a stream", "ragged"],
)
def test_a_transform_may_close_over_an_nnx_model(run, nnx):
    model = model_with_state(nnx)
    model.eval()
    assert_close(run(accelerate(model)), run(lambda x: model(x)))
    assert not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(model))


def test_a_closed_over_model_that_changes_is_refused_as_without_accelerate(nnx):
    from flax.errors import TraceContextError

    model = model_with_state(nnx)
    for f in model, accelerate(model):
        with pytest.raises(TraceContextError):
            jax.jit(f)(X)
    assert not any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(model))


def test_flags_and_attributes_that_f_sets_stay_set(nnx):
    def f(model, x):
        model.eval()
        model.last = nnx.Intermediate(y := model(x))
        return y

    model = model_with_state(nnx)
    y = accelerate(f)(model, X)
    assert model.layers[2].deterministic and model.layers[1].use_running_average
    assert_close([model.last[...], model(X)], [y, y])


def test_a_method_gets_its_object(nnx):
    class Plain:
        kernel = KERNEL
        not_a_method = accelerate(partial(conv, kernel=KERNEL))

        @accelerate
        def run(self, x):
            return conv(x, self.kernel)

    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros(()))

        @accelerate
        def __call__(self, x):
            self.calls[...] += 1
            return conv(x)

    model = Counting()
    results = [Plain().run(X), Plain.run(Plain(), X), Plain().not_a_method(X), model(X)]
    assert_close(results, [conv(X)] * 4)
    assert [f.explain(X)[0].replacement for f in (Plain().run, model.__call__)] == ["conv"] * 2
    assert model.calls[...] == 1


def block(x, kernel):
    return nn.relu(jax.jit(conv)(nn.relu(conv(x, kernel) * 2), kernel))


def test_eager_calls_compile_once_and_see_what_has_changed(caplog):
    given = {"kernel": KERNEL.copy(), "gain": 0.101}
    fast = accelerate(lambda x: block(x, given["kernel"]) * given["gain"])
    assert compiles(caplog, lambda: [fast(X + i) for i in range(5)]) == 1
    given["kernel"] *= -2
    assert compiles(caplog, lambda: fast(X)) == 0
    given["gain"] = 0.104
    with np.printoptions(precision=2):
        assert_close(fast(X), block(X, -2 * KERNEL) * 0.104)


def test_an_eager_gradient_compiles_nothing_the_second_time(caplog):
    def loss(gain, x):
        return (block(x, KERNEL) * block(x, KERNEL * gain)).sum()

    gradient = jax.grad(accelerate(loss))
    assert_close(gradient(1.0, X), jax.grad(loss)(1.0, X), 1e-4)
    assert compiles(caplog, lambda: gradient(2.0, X)) == 0


def test_a_number_is_not_a_function():
    with pytest.raises(TypeError, match=r"^accelerate: f must be a function, got int"):
        accelerate(3)
