from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import streaming
from jaxpad.linen import ConvTranspose, StreamingConvTranspose
from tests import reference
from tests.support import assert_close, ints, normal, pick, seeds, value_and_pullback, with_ties


@pytest.mark.quick(3)
@seeds(6)
def test_chunks_of_any_length_give_the_one_shot_result(seed, path):
    rng = np.random.default_rng(seed)
    (size, stride), (dilation, groups) = ints(rng, 1, 7, 2), ints(rng, 1, 3, 2)
    batch = ints(rng, 1, 2, rng.integers(3))
    x, weight = with_ties(rng, (*batch, 9, 2 * groups)), with_ties(rng, (2 * groups, 3, size))
    kernel, bias = jaxpad.kernel_from_torch(weight, groups=groups), with_ties(rng, 3 * groups)
    options = {"stride": stride, "kernel_dilation": dilation, "feature_group_count": groups}

    first = carry = streaming.initial_carry(kernel, batch, **options)
    outputs = []
    for chunk in np.split(x, [1, 1, 2, 8], axis=-2):
        carry, y = streaming.conv_transpose(carry, chunk, kernel, bias=bias, **options)
        chex.assert_trees_all_equal_shapes_and_dtypes(carry, first)
        outputs.append(y)
    expected, _ = reference.conv_transpose(x, weight, [stride], 0, [9 * stride], dilation, groups)
    np.testing.assert_array_equal(np.concatenate(outputs, -2), expected + bias)


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_scan_gives_the_one_shot_values_and_gradients(frames, dtype):
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (with_ties(rng, s).astype(dtype) for s in [(8, 3), (5, 3, 2), (16, 2)])

    def scanned(x, kernel):
        step = partial(streaming.conv_transpose, kernel=kernel, stride=2)
        carry = streaming.initial_carry(kernel, (), stride=2)
        return lax.scan(step, carry, x.reshape(-1, frames, 3))[1].reshape(-1, 2)

    one_shot = partial(jaxpad.conv_transpose, strides=2, padding="CAUSAL")
    actual, expected = (value_and_pullback(f, cotangent, x, kernel) for f in (scanned, one_shot))
    chex.assert_trees_all_equal(actual, expected, strict=True)


@seeds(4)
def test_the_module_runs_a_conv_transpose_checkpoint(seed):
    channels_first, transposed = divmod(seed % 4, 2)
    fields = {
        "features": 6,
        "kernel_size": pick(np.random.default_rng(seed), 5, [5]),
        "strides": 2,
        "kernel_dilation": 2,
        "feature_group_count": 2,
        "bias_init": jax.nn.initializers.normal(1),
        "transpose_kernel": bool(transposed),
        "channels_first": bool(channels_first),
    }
    axis = -1 if channels_first else -2
    x = np.moveaxis(normal((2, 6, 4)), 1, axis)
    whole = ConvTranspose(padding="CAUSAL", **fields)
    expected, variables = whole.init_with_output(jax.random.key(0), x)

    layer = StreamingConvTranspose(**fields)
    carry, chunks = layer.initialize_carry(x.shape), jnp.stack(np.split(x, 3, axis))
    chex.assert_trees_all_equal(layer.init(jax.random.key(0), carry, x), variables)
    _, outputs = lax.scan(partial(layer.apply, variables), carry, chunks)
    assert_close(jnp.concatenate(outputs, axis), expected)
