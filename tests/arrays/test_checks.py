"""A traced value cannot raise. It gives NaN where the result is a float, and `checkify` says so."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxpad
from jaxpad import linen, ragged
from tests.support import assert_close, normal, signal

X, KERNEL = normal((3, 6, 2)), normal((3, 2, 2))
DILATED = linen.Conv(2, 3, padding=1, input_dilation=2, use_bias=False)
RAGGED = {
    "pad": lambda x, sizes: jaxpad.pad(x, [1], sizes=sizes),
    "ragged.pad": lambda x, sizes: ragged.pad(x, sizes, [1], mode="edge")[0],
    "max_pool": lambda x, sizes: ragged.max_pool(x, sizes, [2])[0],
    "avg_pool": lambda x, sizes: ragged.avg_pool(x, sizes, [2])[0],
    "adaptive_avg_pool": lambda x, sizes: ragged.adaptive_avg_pool(x, sizes, [2])[0],
    "resize": lambda x, sizes: ragged.resize(x, sizes, [4])[0],
    "origins": lambda x, sizes: ragged.resize(x, [[1]] * 3, [4], origins=sizes - 1)[0],
    "conv_transpose": lambda x, sizes: ragged.conv_transpose(x, sizes, KERNEL, 2)[0],
    "input_dilation": lambda x, sizes: DILATED.apply({"params": {"kernel": KERNEL}}, x, sizes)[0],
    "two layers": lambda x, sizes: ragged.max_pool(*ragged.conv(x, sizes, KERNEL), [2])[0],
}


def report(function, *arguments):
    return jax.jit(checkify.checkify(function, checkify.index_checks))(*arguments)[0].get()


@pytest.mark.quick(6)
@pytest.mark.parametrize("layer", RAGGED)
@pytest.mark.parametrize("size", [-1, 7, 2**31 - 1])
def test_an_item_with_a_size_outside_the_array_is_nan(layer, size):
    run, good, bad = jax.jit(RAGGED[layer]), np.int32([[6], [4], [3]]), np.int32([[6], [size], [3]])
    assert np.isnan(run(X, bad)[1]).all()
    assert_close(run(X, bad)[::2], run(X, good)[::2], 0)
    assert report(run, X, good) is None
    assert "out-of-bounds" in report(run, X, bad)


def test_checkify_reports_a_size_where_there_is_no_nan():
    for run in partial(RAGGED["max_pool"], np.int32(X)), partial(ragged.mask, shape=[6]):
        assert "index 7 is out of bounds" in report(run, np.int32([[6], [7], [3]]))


@pytest.mark.parametrize(("index", "is_wrong"), [(-1, False), (4, False), (5, True), (-2, True)])
def test_checkify_reports_an_unpooling_index(index, is_wrong):
    unpool = partial(jaxpad.max_unpool, signal([5, 4]), output_size=[5])
    assert (report(unpool, np.int32([[1], [index]])) is not None) == is_wrong


@pytest.mark.parametrize(
    ("dtype", "fitting", "wrong"),
    [
        ("int8", -128, 300),
        ("uint8", 255, -1),
        ("uint32", 2**31 - 1, -1),
        ("uint8", 255.9, 256.0),
        ("int32", -(2.0**31), 2.0**31),
        ("int32", 0.5, np.nan),
        ("float16", np.inf, 1e6),
    ],
)
def test_checkify_reports_a_fill_that_does_not_fit(dtype, fitting, wrong):
    def pad(value):
        return jaxpad.pad(jnp.ones((2, 1), dtype), [1], value=value)

    assert report(pad, fitting) is None and report(pad, wrong) is not None
    assert_close(jax.jit(pad)(fitting), pad(fitting))
    assert dtype != "float16" or np.isnan(jax.jit(pad)(wrong)[0, 0])
