"""Each client takes the neighbours that a compiled `jax.image.resize` takes, at its ties too."""

import operator

import jax
import numpy as np
import pytest

import jaxpad
from jaxpad import ragged, tiling
from jaxpad._program.read import calls, nearest
from jaxpad.streaming import Stream
from tests.streaming.feeding import assert_streams
from tests.support import normal

pytestmark = pytest.mark.usefixtures("default_promotion")
TIES = [(82, 41), (40, 100), (122, 183), (4100, 2050)]


def resized(x, *size):
    return jax.image.resize(x, (len(x), *size, x.shape[-1]), "nearest")


def counting(*size, dtype="float32"):
    return np.arange(np.prod(size), dtype=dtype).reshape(1, *size, 1)


@pytest.mark.parametrize("count", [8, pytest.param(400, marks=pytest.mark.slow)])
def test_the_picks_are_those_of_the_compiled_call(count):
    rng = np.random.default_rng(0)
    units = np.exp(rng.uniform(1, 11, (count, 1))).astype(int)
    for length, outputs in TIES + (units * rng.integers(1, 7, (count, 2))).tolist():
        if length != outputs:
            expected = resized(counting(length), outputs).ravel()
            np.testing.assert_array_equal(nearest.picks(length, outputs), expected)


@pytest.mark.parametrize(("length", "outputs"), TIES)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_accelerated_and_in_tiles(length, outputs, dtype):
    def f(x):
        return resized(x, outputs, 41)

    x = counting(length, 82, dtype=dtype)
    np.testing.assert_array_equal(jaxpad.accelerate(f)(x), f(x))
    np.testing.assert_array_equal(tiling.apply(f, x, (length // 2, 82)), f(x))


def test_an_accelerated_resize_of_one_axis():
    for length, outputs in TIES:
        fast, x = jaxpad.accelerate(lambda x, n=outputs: resized(x, n)), counting(length)
        np.testing.assert_array_equal(fast(x), resized(x, outputs))


def mapped(x):
    """Over the width, so that the resize has a batch axis in the middle."""
    return jax.vmap(lambda x: resized(x, x.shape[1] // 2), 2, 2)(x)


def test_a_mapped_resize():
    x = counting(82, 41)
    np.testing.assert_array_equal(jaxpad.accelerate(mapped)(x), mapped(x))
    np.testing.assert_array_equal(tiling.apply(mapped, x, (20, 20)), mapped(x))


RAGGED = {
    "mapped": lambda x, height, width: mapped(x) + 0 * height,
    "halved": lambda x, height, width: resized(x, height // 2, width // 2),
    "to a size": lambda x, height, width: resized(x, 32, 41) + 0 * height,
    "to a skip's size": lambda x, height, width: x + resized(x[:, ::2, ::2], height, width),
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.parametrize("read", [lambda n: n, operator.index], ids=["symbols", "real ints"])
def test_ragged(name, read):
    def f(x):
        return RAGGED[name](x, *map(read, x.shape[1:3]))

    sizes = np.array([(100, 100), (82, 94), (32, 41), (47, 83), (3, 99)])
    x = normal((len(sizes), 100, 100, 2))
    ys, counts = jax.jit(lambda x, sizes: ragged.apply(f, x, sizes))(x, sizes)
    for item, (height, width), y, (rows, columns) in zip(x, sizes, np.asarray(ys), counts):
        np.testing.assert_array_equal(y[:rows, :columns], f(item[None, :height, :width])[0])


@pytest.mark.parametrize("error", [-1e-7, 1e-7])
@pytest.mark.quick(1)
def test_no_tie_depends_on_how_a_device_divides(error, monkeypatch):
    """A GPU's reciprocal may be off in its last place. XLA's own, of a constant, is not."""

    def estimating(equation, *arguments):
        results = bind(equation, *arguments)
        is_a_ratio = equation.primitive.name == "div" and results[0].dtype == np.float32
        return [results[0] * (1 + error)] if is_a_ratio and not results[0].shape else results

    bind = calls.bind
    monkeypatch.setattr(calls, "bind", estimating)
    for name in "halved", "to a size":
        test_ragged(name, lambda n: n)
    test_ragged("halved", operator.index)
    for length, outputs in TIES[:3]:
        test_accelerated_and_in_tiles(length, outputs, "float32")


@pytest.mark.parametrize(("up", "down"), [(1, 2), (5, 2), (17, 10)])
def test_a_stream_refuses_ties_along_time(up, down):
    with pytest.raises(ValueError, match=r"test_nearest.py.* between two frames.* jaxpad.resize"):
        Stream(lambda x: resized(x, x.shape[1] * up // down), counting(down), axis=1)


def test_the_way_out_streams():
    x = normal((2, 164, 2))
    assert_streams(lambda x: jaxpad.resize(x, scale=[1.5], method="nearest"), x, 28, [164, 60])


@pytest.mark.parametrize("up", [2, pytest.param(256, marks=pytest.mark.slow)])
def test_a_stream_takes_ties_along_another_axis(up):
    assert_streams(lambda x: resized(x, x.shape[1] * up, 41), normal((2, 41, 82, 1)), 8, [41, 20])
