"""What the stock path compiles to for an H100, and lowers to for a TPU. Nothing here is run."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxpad
import jaxpad.linen
from tests.operations import KERNEL, OPERATIONS, X
from tests.stock import h100

pytestmark = pytest.mark.optimized
GRID = (8, 112, 112, 64)


def with_gradients(function):
    def run(cotangent, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(cotangent.astype(y.dtype))

    return run


def both_passes(function, dtype, *shapes):
    result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return h100.compiled(with_gradients(function), dtype, result.shape, *shapes)


@pytest.mark.h100
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_every_operation_compiles(name, dtype):
    build = h100.compiled if dtype == "int32" else both_passes
    assert h100.kernels(build(OPERATIONS[name], dtype, X.shape, KERNEL.shape)) > 0


@pytest.mark.h100
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("size", "padding", "extra"), [(4, 1, 0), (3, 1, 1), (2, 0, 0), (3, "SAME", 0)]
)
def test_strides_reach_the_backward_input_kernel(dtype, transposed, first, size, padding, extra):
    options = {"output_padding": extra, "transpose_kernel": transposed, "channels_first": first}
    upsample = partial(jaxpad.conv_transpose, strides=2, padding=padding, **options)
    shapes = (
        (16, 256, 16, 16) if first else (16, 16, 16, 256),
        (size, size, *(256, 128)[:: 1 - 2 * transposed]),
    )
    assert "convBackwardInput" in h100.compiled(upsample, dtype, *shapes).as_text()


def window_pair(name, size, stride, padding, **options):
    geometry = {"window_shape": (size,) * 2, "strides": (stride,) * 2, "padding": padding}
    return [partial(getattr(library, name), **geometry, **options) for library in (jaxpad, nn)]


SPELLINGS = {
    f"{name} {size}/{stride}": window_pair(name, size, stride, padding)
    for name in ("max_pool", "avg_pool")
    for size, stride, padding in [
        (2, 2, "VALID"),
        (3, 2, "SAME"),
        (3, 1, "SAME"),
        (13, 1, "SAME"),
        (8, 8, "VALID"),
    ]
} | {
    f"{mode} pad": [
        partial(jaxpad.pad, padding=(3, 3), mode=mode),
        partial(jnp.pad, pad_width=[(0, 0), (3, 3), (3, 3), (0, 0)], mode=mode),
    ]
    for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
}
SPELLINGS["mean of the input"] = window_pair("avg_pool", 3, 1, "SAME", count_include_pad=False)
for kind, reduction in ("avg", jnp.mean), ("max", jnp.max):
    SPELLINGS[f"global {kind}"] = [
        partial(getattr(jaxpad, f"adaptive_{kind}_pool"), output_size=(1, 1)),
        partial(reduction, axis=(1, 2), keepdims=True),
    ]


@pytest.mark.h100
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", [h100.compiled, both_passes])
def test_no_dearer_than_the_flax_spelling(name, dtype, build):
    with jax.numpy_dtype_promotion("standard"):
        ours, theirs = (build(function, dtype, GRID) for function in SPELLINGS[name])
    assert h100.kernels(ours) <= h100.kernels(theirs)
    if (name, dtype, build) == ("global max", "bfloat16", both_passes):
        # A known excess: XLA finds no result to hold the partial maxima and their positions in.
        assert h100.temporaries(ours) <= 2**18
    else:
        assert h100.temporaries(ours) <= 1.1 * h100.temporaries(theirs)


@pytest.mark.h100
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("build", [h100.compiled, both_passes])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 8), (2, 8), (1, 64), (2, 64)])
def test_a_convolution_is_no_dearer_than_that_of_flax(stride, groups, dtype, build):
    def program(library):
        layer = library.Conv(64, (3, 3), stride, feature_group_count=groups)

        def apply(x, kernel, bias):
            return layer.apply({"params": {"kernel": kernel, "bias": bias}}, x)

        return build(apply, dtype, GRID, (3, 3, 64 // groups, 64), (64,))

    ours, theirs = program(jaxpad.linen), program(nn)
    assert h100.kernels(ours) <= h100.kernels(theirs)
    assert h100.temporaries(ours) <= h100.temporaries(theirs)


class Stage(nn.Module):
    """It has one of each kind of layer that `accelerate` knows."""

    train: bool
    dtype: str

    @nn.compact
    def __call__(self, x):
        y = nn.Conv(64, (3, 3), use_bias=False, dtype=self.dtype)(x)
        x = nn.relu(x + nn.BatchNorm(not self.train, dtype=self.dtype)(y))
        x = nn.silu(nn.GroupNorm(8, dtype=self.dtype)(nn.max_pool(x, (2, 2), (2, 2))))
        y = nn.LayerNorm(dtype=self.dtype)(x)
        x = x + nn.gelu(nn.Dense(64, dtype=self.dtype)(y))
        return nn.Conv(64, (3, 3), dtype=self.dtype)(jax.image.resize(x, GRID, "nearest"))


@pytest.mark.h100
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("train", [False, True])
def test_an_accelerated_model_is_no_dearer(train, dtype, default_promotion):
    model, build = Stage(train, dtype), both_passes if train else h100.compiled
    types = jax.eval_shape(model.init, jax.random.key(0), jax.ShapeDtypeStruct(GRID, dtype))
    leaves, structure = jax.tree.flatten(types)

    def apply(x, *weights):
        return model.apply(jax.tree.unflatten(structure, weights), x, mutable=True)[0]

    shapes = GRID, *(leaf.shape for leaf in leaves)
    ours, theirs = (build(f, dtype, *shapes) for f in (jaxpad.accelerate(apply), apply))
    assert h100.kernels(ours) <= h100.kernels(theirs)
    assert h100.temporaries(ours) <= h100.temporaries(theirs)


def lowered_for(platform, function):
    x = jax.ShapeDtypeStruct(GRID, "float32")
    traced = jax.jit(with_gradients(function)).trace(jax.eval_shape(function, x), x)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("pool", [jaxpad.max_pool, jaxpad.avg_pool, jaxpad.lp_pool])
def test_a_global_pool_is_a_reduction(platform, pool):
    text = lowered_for(platform, partial(pool, window_shape=GRID[1:3]))
    assert "stablehlo.reduce(" in text and "reduce_window" not in text


@pytest.mark.parametrize(
    "pool",
    [
        *(SPELLINGS[f"max_pool {window}"][0] for window in ("2/2", "3/2", "13/1")),
        partial(jaxpad.max_pool, window_shape=(3, 3), window_dilation=2),
        partial(jaxpad.adaptive_max_pool, output_size=(5, 1)),
    ],
)
def test_the_gradient_of_a_maximum_has_no_scatter_on_a_tpu(pool):
    assert "scatter" not in lowered_for("tpu", pool)


@pytest.mark.parametrize(
    "name", ["nearest resize", "cubic resize", "upfirdn", "blur pool", "unfold and fold"]
)
def test_resampling_needs_no_scatter_and_no_matrix(name):
    text = lowered_for("cuda", lambda x: OPERATIONS[name](x, None))
    assert "scatter" not in text and "dot_general" not in text
