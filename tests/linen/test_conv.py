"""`Conv` in linen and NNX stands in for Flax's, and streams."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import linen, streaming, torchlike
from tests.support import assert_close, normal

KEY, NOISE = jax.random.key(0), nn.initializers.normal(1)
FIELDS = [
    {"kernel_size": 3},
    {"kernel_size": (4,), "strides": 2, "padding": "CAUSAL", "kernel_dilation": 2},
    {"kernel_size": (4, 3), "strides": 2, "padding": "REFLECT"},
    {"kernel_size": (2, 3), "strides": (2, 1), "padding": "CIRCULAR", "kernel_dilation": (3, 1)},
    {"kernel_size": (2, 2), "padding": "SAME_LOWER", "strides": None, "use_bias": False},
    {"kernel_size": (3, 2), "padding": [(2, -1), 1], "input_dilation": (2, 3), "strides": (1, 2)},
    {"kernel_size": (3, 3), "feature_group_count": 2, "mask": normal((3, 3, 2, 6)) > 0},
    {"kernel_size": (1, 1), "dtype": jnp.bfloat16, "precision": "highest"},
    {
        "kernel_size": (3, 3),
        "conv_general_dilated": lambda *a, **k: 2 * lax.conv_general_dilated(*a, **k),
    },
]


def assert_alike(actual, expected):
    assert actual.dtype == expected.dtype
    assert_close(
        np.float32(actual),
        np.float32(expected),
        100 * jnp.finfo(actual.dtype).eps if actual.dtype == np.float32 else 0.02,
    )


@pytest.fixture(autouse=True)
def promotion_that_flax_needs():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("fields", FIELDS)
def test_linen(fields):
    x = normal((2, 9, 8, 4))
    ours, theirs = (library.Conv(6, **fields, bias_init=NOISE) for library in (linen, nn))
    expected, variables = jax.jit(theirs.init_with_output)(KEY, x)
    actual, fresh = jax.jit(ours.init_with_output)(KEY, x)
    assert_close(fresh, variables, 0)
    assert_alike(actual, expected)


@pytest.mark.parametrize("fields", FIELDS)
def test_nnx(fields):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    x = normal((2, 9, 8, 4))
    ours, theirs = (
        library.Conv(4, 6, **fields, bias_init=NOISE, rngs=nnx.Rngs(0))
        for library in (jaxpad.nnx, nnx)
    )
    assert_close(*(nnx.to_pure_dict(nnx.state(layer, nnx.Param)) for layer in (ours, theirs)), 0)
    assert_alike(nnx.jit(lambda layer: layer(x))(ours), theirs(x))


@pytest.mark.parametrize("fields", [FIELDS[2], FIELDS[5]])
def test_sizes(fields):
    x, layer = normal((2, 9, 8, 4)), linen.Conv(6, **fields, bias_init=NOISE)
    (y, sizes), variables = jax.jit(layer.init_with_output)(KEY, x, np.array([[9, 8], [5, 6]]))
    expected = layer.apply(variables, x[1, :5, :6])
    assert tuple(sizes[1]) == expected.shape[:2]
    assert_close(y[1], jaxpad.pad_to(expected, y.shape[1:3]))


def causal_layers(conv, up):
    return [
        conv(3, 4, 5, padding="CAUSAL", kernel_dilation=2),
        nn.elu,
        conv(4, 5, 4, 2, padding=[(2, 0)], mode="edge"),
        conv(5, 5, 3, 3, padding="CAUSAL", feature_group_count=5),
        conv(5, 4, 1),
        up(4, 2, 8, 6, padding="CAUSAL"),
    ]


def in_linen(module):
    return lambda _, *arguments, **fields: module(*arguments, **fields, bias_init=NOISE)


def streamed(model, variables, chunks):
    state = streaming.initial_state(model, variables, chunks[0])
    pieces = lax.scan(partial(streaming.apply, model, variables), state, jnp.stack(chunks))[1]
    return jnp.concatenate(pieces, 1)


@pytest.mark.quick(1)
def test_a_causal_model_streams_with_conv_alone(path):
    model = nn.Sequential(causal_layers(in_linen(linen.Conv), in_linen(linen.ConvTranspose)))
    expected, variables = jax.jit(model.init_with_output)(KEY, x := normal((2, 24, 3)))
    assert_close(streamed(model, variables, np.split(x, 4, 1)), expected)


def test_a_causal_nnx_model_streams_with_conv_alone():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    makers = (partial(m, rngs=nnx.Rngs(0)) for m in (jaxpad.nnx.Conv, jaxpad.nnx.ConvTranspose))
    model, x = nnx.Sequential(*causal_layers(*makers)), normal((2, 24, 3))
    stream, step = jaxpad.nnx.Stream(model, x[:, :6]), nnx.jit(lambda stream, chunk: stream(chunk))
    assert_close(jnp.concatenate([step(stream, c) for c in np.split(x, 4, 1)], 1), model(x))


def test_a_valid_conv_streams_after_a_causal_pad_that_fits():
    def model(amount):
        return nn.Sequential([linen.CausalPad(amount, stride=2), linen.Conv(2, 4, 2, "VALID")])

    expected, variables = model(2).init_with_output(KEY, x := normal((1, 12, 3)))
    assert_close(streamed(model(2), variables, np.split(x, 3, 1)), expected)
    with pytest.raises(ValueError, match=r"layers_1/Conv .* looks ahead"):
        streaming.initial_state(model(1), variables, x)


@pytest.mark.parametrize("fields", [{}, {"padding": "CAUSAL", "mode": "reflect"}])
def test_a_conv_that_is_not_causal_is_refused(fields):
    layer, x = linen.Conv(2, 3, **fields), normal((1, 8, 2))
    with pytest.raises(ValueError, match=r"Conv .*looks ahead.*streaming.Stream"):
        streaming.initial_state(layer, layer.init(KEY, x), x)


def test_none_turns_a_bias_off():
    x = normal((1, 4, 4))
    for layer in (
        linen.Conv(2, 3, use_bias=None),
        linen.ConvTranspose(2, 3, use_bias=None),
        torchlike.Conv1d(4, 2, 3, bias=None),
        torchlike.ConvTranspose1d(4, 2, 3, bias=None),
    ):
        assert "bias" not in layer.init(jax.random.key(0), x)["params"]


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d"])
def test_weight_norm_that_would_miss_the_weight_is_an_error(name):
    class Model(nn.Module):
        options: tuple = ()

        @nn.compact
        def __call__(self, x):
            return nn.WeightNorm(getattr(torchlike, name)(4, 2, 3), **dict(self.options))(x)

    key, x = jax.random.key(0), normal((1, 4, 5))
    for model in Model(), nn.WeightNorm(nn.Sequential([getattr(torchlike, name)(4, 2, 3)])):
        with pytest.raises(ValueError, match=rf"{name}: WeightNorm .*variable_filter={{'weight'}}"):
            model.init(key, x)
    fixed = Model((("feature_axes", 0), ("variable_filter", ("weight",))))
    assert "WeightNorm_0" in fixed.init(key, x)["params"]


@pytest.mark.parametrize("function", [jaxpad.conv, jaxpad.conv_transpose])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_float8_gives_a_wider_result_as_in_lax(function, dtype, path):
    x, kernel = (jnp.asarray(normal(s)).astype(dtype) for s in [(1, 9, 4), (3, 4, 4)])
    expected = jax.lax.conv_transpose(x.astype("f"), kernel.astype("f"), [1], "SAME")
    y = function(x, kernel, bias=np.ones(4, "f"), preferred_element_type="float32")
    assert y.dtype == "float32"
    assert_close(y, expected + 1)
