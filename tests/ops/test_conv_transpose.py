from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import conv_transpose, kernel_from_torch
from tests import reference
from tests.support import (
    assert_close,
    assert_signal,
    in_layout,
    ints,
    normal,
    pick,
    seeds,
    signal,
    value_and_pullback,
    with_ties,
)

pytestmark = pytest.mark.usefixtures("path")
W = [1, 10, 100]


@pytest.mark.parametrize(
    ("weight", "options", "expected"),
    [
        (W, {"padding": 0}, [1, 10, 102, 20, 203, 30, 300]),
        (W, {"padding": 1, "output_padding": 1}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": 1, "output_size": (6,)}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": 3}, [20]),
        (W, {"padding": "SAME"}, [1, 10, 102, 20, 203, 30]),
        (W, {"padding": "same_lower"}, [10, 102, 20, 203, 30, 300]),
        (W, {"padding": "SAME", "output_size": (5,)}, [10, 102, 20, 203, 30]),
        ([*W, 1000], {"padding": "CAUSAL"}, [1, 10, 102, 1020, 203, 2030]),
        ([1, 10], {"padding": 0, "strides": 3, "bias": [5.0]}, [6, 15, 5, 7, 25, 5, 8, 35]),
        ([1, 10], {"padding": "VALID", "strides": 3}, [1, 10, 0, 2, 20, 0, 3, 30, 0]),
        (
            [1, 10],
            {"padding": 2, "strides": 1, "kernel_dilation": 3, "output_padding": 2},
            [3, 10, 20, 30],
        ),
    ],
)
def test_known_values(variant, weight, options, expected):
    kernel = kernel_from_torch(jnp.array([[weight]], jnp.float32))
    upsample = variant(partial(conv_transpose, **{"strides": 2, **options}))
    assert_signal(upsample(signal([1, 2, 3]), kernel), expected)


def test_groups():
    kernel = kernel_from_torch(jnp.arange(1, 9).reshape(4, 2, 1), groups=2)
    y = conv_transpose(jnp.array([[1, 10, 100, 1000]]), kernel, feature_group_count=2)
    chex.assert_trees_all_equal(y, jnp.array([[31, 42, 7500, 8600]]), strict=True)


def check_against_reference(x, weight, groups, options, geometry, channels_first=False, jit=True):
    expected, pullback = reference.conv_transpose(x, weight, *geometry)
    bias = np.arange(expected.shape[-1], dtype=np.float32)
    cotangent = with_ties(np.random.default_rng(0), expected.shape)

    def upsample(x, weight, bias, **layout):
        if options.get("transpose_kernel"):
            kernel = jnp.moveaxis(weight, (0, 1), (-1, -2))
        else:
            kernel = kernel_from_torch(weight, groups=groups)
        return conv_transpose(x, kernel, bias=bias, feature_group_count=groups, **options, **layout)

    function = in_layout(upsample, weight.ndim - 2, channels_first)
    actual = value_and_pullback(function, cotangent, x, weight, bias, jit=jit)
    gradients = (*pullback(cotangent), cotangent.reshape(-1, len(bias)).sum(0))
    assert_close(actual, (expected + bias, gradients))


@pytest.mark.quick(14)
@seeds(24)
def test_matches_reference(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 1, 2, 2, 2, 3, 4)
    longest = {1: 12, 2: 6, 3: 3, 4: 2}[rank]
    counts, sizes, strides = (np.array(ints(rng, 1, n, rank)) for n in (longest, longest, 3))
    dilations = np.array(ints(rng, 1, pick(rng, 1, 1, 3), rank))
    groups, inputs, outputs = ints(rng, 1, 3, 3)
    x = with_ties(rng, (*ints(rng, 1, 2, rng.integers(3)), *counts, groups * inputs))
    weight = with_ties(rng, (groups * inputs, outputs, *sizes))

    extents = (sizes - 1) * dilations + 1
    padding = pick(rng, "numeric", "numeric", "numeric", "CAUSAL", "CIRCULAR", "SAME_LOWER")
    options = {"padding": padding, "strides": strides, "kernel_dilation": dilations}
    options["transpose_kernel"] = pick(rng, False, True)
    lengths = counts * strides
    if padding == "numeric":
        extra = rng.integers(np.maximum(strides, dilations))
        full = (counts - 1) * strides + extents + extra
        crops = rng.integers(np.minimum(full, extents + 2))
        ends = rng.integers(np.minimum(full - crops, extents + 2))
        lengths = full - crops - ends
        options["padding"] = np.stack([crops, ends], 1)
        options |= pick(rng, {"output_padding": extra}, {"output_size": lengths})
    else:
        excess = np.maximum(extents - strides, 0)
        by_name = {"CAUSAL": 0, "CIRCULAR": (extents - 1) // 2, "SAME_LOWER": (excess + 1) // 2}
        crops = by_name[padding]
    geometry = strides, crops, lengths, dilations, groups, padding == "CIRCULAR"
    check_against_reference(x, weight, groups, options, geometry, pick(rng, False, True), seed % 2)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("shape", "weight", "stride", "groups"),
    [
        ((1, 64, 65, 8), (8, 4, 3, 3), 2, 1),
        ((2, 2500, 4), (4, 1, 4), 2, 4),
        ((1, 30, 30, 2), (2, 3, 7, 7), 2, 1),
        ((1, 20, 20, 32), (32, 32, 3, 3), 1, 1),
        ((1, 200, 16), (16, 16, 67), 3, 1),
    ],
)
@pytest.mark.optimized
def test_large_arrays_and_long_kernels(shape, weight, stride, groups):
    rng, rank = np.random.default_rng(0), len(shape) - 2
    lengths = [(n - 1) * stride + k - 2 for n, k in zip(shape[1:-1], weight[2:])]
    geometry = [stride] * rank, 1, lengths, 1, groups
    options = {"strides": stride, "padding": 1}
    check_against_reference(
        with_ties(rng, shape), with_ties(rng, weight), groups, options, geometry
    )


@seeds(8)
def test_same_and_valid_match_lax(seed):
    rng = np.random.default_rng(seed)
    x, kernel = normal((2, *ints(rng, 1, 5, 2), 3)), normal((*ints(rng, 1, 5, 2), 3, 3))
    arguments = x, kernel, ints(rng, 1, 4, 2), ["SAME", "VALID"][seed % 2]
    dilation, transposed = ints(rng, 1, 2, 2), pick(rng, False, True)
    assert_close(
        conv_transpose(*arguments, kernel_dilation=dilation, transpose_kernel=transposed),
        lax.conv_transpose(*arguments, rhs_dilation=dilation, transpose_kernel=transposed),
    )


@seeds(3)
def test_circular_is_the_adjoint_of_flax_circular_convolution(seed):
    rng = np.random.default_rng(seed)
    sizes, strides, dilations = ints(rng, 1, 5, 2), ints(rng, 1, 3, 2), ints(rng, 1, 2, 2)
    options = {"kernel_dilation": dilations, "feature_group_count": 2}
    conv = nn.Conv(4, sizes, strides, "CIRCULAR", use_bias=False, **options)
    fine, kernel = normal((1, 3 * strides[0], 4 * strides[1], 6)), normal((*sizes, 3, 4))
    coarse, pullback = jax.vjp(partial(conv.apply, {"params": {"kernel": kernel}}), fine)
    actual = conv_transpose(coarse, kernel, strides, "CIRCULAR", transpose_kernel=True, **options)
    assert_close(actual, pullback(coarse)[0], 1e-4)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_kernel_to_torch_inverts_kernel_from_torch(groups):
    weight = normal((4, 3, 2, 5))
    kernel = kernel_from_torch(weight, groups=groups)
    chex.assert_shape(kernel, (2, 5, 4 // groups, 3 * groups))
    assert_close(jaxpad.kernel_to_torch(kernel, groups=groups), weight)


def test_half_precision_is_summed_in_float32():
    x, kernel = jnp.ones((512, 1), jnp.bfloat16), jnp.ones((512, 1, 1), jnp.bfloat16)
    y, pullback = jax.vjp(partial(conv_transpose, padding=0), x, kernel)
    chex.assert_type(y, jnp.bfloat16)
    assert y[511, 0] == 512
    chex.assert_trees_all_equal(pullback(jnp.ones_like(y)), (512 * x, 512 * kernel), strict=True)


@pytest.mark.parametrize(
    ("x_type", "kernel_type", "preferred", "expected"),
    [
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("float32", "float32", "bfloat16", "bfloat16"),
        ("uint8", "float32", None, "float32"),
        ("int8", "int8", "int32", "int32"),
        ("complex64", "float32", None, "complex64"),
    ],
)
def test_result_types(x_type, kernel_type, preferred, expected):
    x, kernel = signal([64, 64], x_type), jnp.full((2, 1, 1), 4, kernel_type)
    y = conv_transpose(x, kernel, 1, 0, preferred_element_type=preferred)
    chex.assert_trees_all_equal(y, signal([256, 512, 256], expected), strict=True)


@pytest.mark.parametrize(
    "precision", ["HIGHEST", "High", ["highest", "DEFAULT"], lax.Precision.HIGH]
)
def test_precision_in_any_spelling(precision):
    y = conv_transpose(signal([1, 2]), jnp.ones((2, 1, 1)), 1, 0, precision=precision)
    assert_signal(y, [1, 3, 2])
