import jax
import pytest

from jaxpad import linen, paddlelike, tiling, torchlike
from tests import manual
from tests.peers.libraries import load
from tests.streaming.feeding import assert_streams
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers


@pytest.fixture
def eqx():
    return load("equinox", "0.13.8")


@pytest.mark.parametrize("key", [None, 0])
def test_layers_without_parameters_in_sequential(eqx, key):
    layers = [
        torchlike.ReflectionPad2d(1),
        torchlike.MaxPool2d(2),
        torchlike.PixelUnshuffle(2),
        paddlelike.ZeroPad2D(1),
        linen.AvgPool((2, 2), channels_first=True),
        linen.Resize(scale=(2, 2), channels_first=True),
    ]
    x = expected = normal((3, 6, 10))
    for layer in layers:
        expected = layer(expected)
    key = key if key is None else jax.random.key(key)
    run = eqx.filter_jit(lambda model, x: jax.vmap(lambda item: model(item, key=key))(x))
    assert_close(run(eqx.nn.Sequential(layers), x[None])[0], expected)


@pytest.mark.parametrize(("theirs", "ours"), manual.rows("flax.md", "Equinox"))
def test_recipe(eqx, theirs, ours):
    x = normal((4, 5, 6))
    options = {"k": [2, 3], "s": [1, 2], "p": [0, 1], "op": [0, 1], "d": [1, 2]}
    for case in manual.grid(theirs, **options, g=[1, 2], m=[4], n=[6], key=[jax.random.key(0)]):
        if case["op"] < case["s"]:
            layer = eval(theirs, {"eqx": eqx} | case)
            assert_close(eval(ours, manual.names("flax.md", x=x, layer=layer, **case)), layer(x))


def test_a_model_runs_in_tiles(eqx):
    key, x = jax.random.key(0), normal((3, 40, 37))
    layers = (
        eqx.nn.Conv2d(3, 4, 3, padding=1, padding_mode="REFLECT", key=key),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.ConvTranspose2d(4, 2, 4, 2, 1, key=key),
    )
    model = eqx.nn.Sequential(layers)
    with jax.numpy_rank_promotion("allow"):
        assert_close(tiling.apply(model, x, (8, 8), channels_first=True), model(x))


def test_an_equinox_model_streams_with_its_weights_as_an_argument(eqx):
    keys = jax.random.split(jax.random.key(0))
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv1d(2, 4, 5, padding=2, key=keys[0]),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.MaxPool1d(2, 2),
            eqx.nn.ConvTranspose1d(4, 2, 4, 2, padding=1, key=keys[1]),
        ]
    )

    def f(x, model):
        return jax.vmap(model)(x)

    assert_streams(f, normal((2, 2, 24)), 4, [24, 11], model, axis=2, names_axis=False)
