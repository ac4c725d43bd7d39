import dataclasses
import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import linen
from tests.support import assert_close, normal, value_and_pullback, with_ties

KEY = jax.random.key(0)
X = normal((2, 7, 6, 4))
MASK = X[..., 0] > 0
WINDOW = {"window_shape": [3, 2], "strides": 2, "padding": [[1, 1], 0], "ceil_mode": True}
MODULES = [
    (
        linen.Pad,
        jaxpad.pad,
        {"padding": [1, 2], "mode": ["edge", "constant"], "value": 3},
        {"sizes": np.array([[7, 6], [3, 2]])},
    ),
    (linen.MaxPool, jaxpad.max_pool, WINDOW, {"mask": MASK}),
    (linen.MaxPool, jaxpad.max_pool_with_indices, WINDOW, {}),
    (
        linen.MinPool,
        jaxpad.min_pool,
        WINDOW | {"window_dilation": np.array([1, 2])},
        {"mask": MASK},
    ),
    (linen.AvgPool, jaxpad.avg_pool, WINDOW | {"divisor": 2}, {"mask": MASK}),
    (linen.LPPool, jaxpad.lp_pool, WINDOW | {"p": 3, "channels_first": True}, {}),
    (linen.AdaptiveAvgPool, jaxpad.adaptive_avg_pool, {"output_size": [3, None]}, {"mask": MASK}),
    (linen.AdaptiveMaxPool, jaxpad.adaptive_max_pool, {"output_size": [3, 1]}, {"mask": MASK}),
    (linen.AdaptiveMaxPool, jaxpad.adaptive_max_pool_with_indices, {"output_size": [3, 1]}, {}),
    (
        linen.FractionalMaxPool,
        jaxpad.fractional_max_pool,
        {"window_shape": [2, 2], "output_size": 4},
        {"key": KEY},
    ),
    (linen.MaxUnpool, jaxpad.max_unpool, {}, {"indices": np.int32(X * 30), "output_size": (9, 9)}),
    (linen.Resize, jaxpad.resize, {"scale": np.array([1.5, 2]), "method": "cubic"}, {}),
    (linen.DepthToSpace, jaxpad.depth_to_space, {"block": [2, 2], "order": "crd"}, {}),
    (linen.SpaceToDepth, jaxpad.space_to_depth, {"block": [3, 2], "channels_first": True}, {}),
    (linen.Unfold, jaxpad.unfold, {"window_shape": [3, 2], "padding": "SAME"}, {}),
    (linen.Fold, jaxpad.fold, {"output_size": [12]}, {}),
    (linen.UpFirDn, jaxpad.upfirdn, {"taps": [np.array([1, 2]), [3]], "up": 2}, {}),
    (linen.BlurPool, jaxpad.blur_pool, {"window_shape": [3, 4], "mode": "edge"}, {}),
    (linen.PadTo, jaxpad.pad_to, {"multiple": [4, 4], "center": True}, {}),
]


@pytest.mark.parametrize(("module", "function", "fields", "arguments"), MODULES)
def test_a_module_is_its_function(module, function, fields, arguments):
    extra = {"return_indices": True} if function.__name__.endswith("indices") else {}
    names = list(inspect.signature(function).parameters)
    given = {"patches" if module is linen.Fold else "x": X}
    layer, expected = module(**fields, **extra), function(**given, **fields, **arguments)
    assert_close(layer(X, **arguments), expected)
    assert_close(layer.apply({}, X, **arguments), expected)
    static = jax.jit(lambda layer, x: layer(x, **arguments), static_argnums=0)
    assert_close(static(layer, X), expected)

    shared = [name for name in inspect.signature(module).parameters if name in names]
    assert sorted(shared) == sorted(set(names) - {*given, "mask", *arguments})


def test_fractional_pool_draws_from_an_rng_stream():
    pool = linen.FractionalMaxPool((2, 2), 4)
    first, same, other = (pool.apply({}, X, rngs={"dropout": jax.random.key(n)}) for n in (0, 0, 1))
    assert (first == same).all() and (first != other).any()


class FlaxPoolsTest(chex.TestCase):
    def check(self, name, *geometry, **options):
        x = with_ties(np.random.default_rng(0), X.shape)
        ours = self.variant(lambda x: getattr(jaxpad, name)(x, *geometry, **options))
        with jax.numpy_dtype_promotion("standard"):  # Flax's average needs it.
            y, pullback = jax.vjp(lambda x: getattr(nn, name)(x, *geometry, **options), x)
        assert_close(value_and_pullback(ours, y, x, jit=False), (y, pullback(y)))

    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_swapping_keeps_values_and_gradients(self):
        for geometry in [(3, 3), (2, 2), "SAME"], [(2, 3)], [(3, 2), (1, 2), ((1, 2), (0, 1))]:
            self.check("max_pool", *geometry)
            self.check("avg_pool", *geometry)
            self.check("avg_pool", *geometry, count_include_pad=False)


def test_conv_transpose_has_flax_fields_in_order():
    def fields(module):
        return [
            (f.name, f.default)
            for f in dataclasses.fields(module)
            if f.name not in ("parent", "name")
        ]

    theirs = fields(nn.ConvTranspose)
    assert fields(linen.ConvTranspose)[: len(theirs)] == theirs


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "fields",
    [
        {"kernel_size": (3, 3)},
        {"kernel_size": (4, 3), "strides": (2, 2), "bias_init": nn.initializers.normal(1)},
        {"kernel_size": (2, 2), "strides": 3, "padding": "VALID", "use_bias": False},
        {"kernel_size": 3, "strides": 2, "kernel_dilation": 2, "transpose_kernel": True},
        {"kernel_size": (2, 2, 2), "strides": 2, "mask": np.float32(normal((2, 2, 2, 4, 5)) > 0)},
    ],
)
def test_swapping_conv_transpose_keeps_checkpoints_values_and_gradients(fields, path):
    ours, theirs = (
        nn.compact(lambda self, x, library=library: library.ConvTranspose(5, **fields)(x))
        for library in (linen, nn)
    )
    ours, theirs = (type("Model", (nn.Module,), {"__call__": call})() for call in (ours, theirs))
    y, variables = theirs.init_with_output(KEY, X)
    chex.assert_trees_all_equal(ours.init(KEY, X), variables, strict=True)
    assert_close(
        *(value_and_pullback(model.apply, y, variables, X) for model in (ours, theirs)), 1e-4
    )


def test_conv_transpose_added_fields():
    layer = linen.ConvTranspose(6, [3, 3], 2, 1, feature_group_count=2, channels_first=True)
    x = np.moveaxis(X, -1, 1)
    y, variables = layer.init_with_output(KEY, x, output_size=(14, 11))
    shapes = jax.tree.map(jnp.shape, variables)
    assert shapes == {"params": {"kernel": (3, 3, 2, 6), "bias": (6,)}}
    expected = jaxpad.conv_transpose(
        X, variables["params"]["kernel"], 2, 1, output_padding=(1, 0), feature_group_count=2
    )
    assert_close(y, np.moveaxis(expected, -1, 1))
    assert_close(layer.copy(output_padding=(1, 0)).apply(variables, x), y)


def test_conv_transpose_dtypes():
    y, variables = linen.ConvTranspose(2, (2, 2), dtype=jnp.bfloat16).init_with_output(KEY, X)
    chex.assert_type([y, variables["params"]["kernel"]], [jnp.bfloat16, jnp.float32])
    y, variables = linen.ConvTranspose(2, (2, 2), param_dtype=jnp.bfloat16).init_with_output(KEY, X)
    chex.assert_type([y, variables["params"]["kernel"]], [jnp.float32, jnp.bfloat16])
