"""The programs that operations become: their equations, names, exports and memory."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxpad
from jaxpad import linen
from tests.operations import KERNEL, OPERATIONS, X
from tests.support import assert_close, normal, value_and_pullback


@pytest.mark.parametrize(
    ("name", "equations"),
    [
        ("max pool", ["window_max", "place"]),
        ("lp pool", ["window_norm", "norm_slopes"]),
        ("bordered conv", ["conv", "conv_transpose"]),
        ("edge pad", ["stencil", "stencil"]),
        ("cubic resize", ["stencil", "stencil"]),
        ("depthwise conv transpose", ["conv_transpose", "conv"]),
    ],
)
def test_a_jaxpr_has_one_named_equation_for_each_step(name, equations):
    text = str(jax.make_jaxpr(jax.grad(lambda x: OPERATIONS[name](x, KERNEL).sum()))(X))
    assert re.findall(r"= jaxpad_(\w+)", text) == equations
    assert len(re.findall(r" = \w+", text)) < (30 if name == "lp pool" else 12)


def test_a_profile_names_the_layer(path):
    program = jax.jit(lambda x: linen.MaxPool((3, 3))(x)).lower(X).compile()
    assert re.search('op_name="[^"]*MaxPool/max_pool/', program.as_text())


ANY_SIZE = {
    **{
        mode: partial(jaxpad.pad, padding=(1, (2, 0)), mode=mode)
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    },
    "max": partial(jaxpad.max_pool, window_shape=(3, 3), strides=2, padding="SAME"),
    "uneven max": partial(jaxpad.max_pool, window_shape=(2, 3), strides=3, ceil_mode=True),
    "avg": partial(
        jaxpad.avg_pool,
        window_shape=(3, 3),
        strides=(2, 3),
        padding="SAME",
        count_include_pad=False,
    ),
    "lp": partial(jaxpad.lp_pool, window_shape=(2, 2), strides=2),
    "circular avg": partial(jaxpad.avg_pool, window_shape=(3, 3), padding="CIRCULAR"),
    "global avg": partial(jaxpad.adaptive_avg_pool, output_size=(1, 1)),
    "global max": partial(jaxpad.adaptive_max_pool, output_size=(1, 1)),
    "unpool": lambda x: jaxpad.max_unpool(
        *jaxpad.max_pool_with_indices(x, (2, 2), 2), x.shape[1:3]
    ),
    "conv": partial(jaxpad.conv, kernel=KERNEL[:, :, :2], strides=(2, 3), bias=KERNEL[0, 0, 0]),
    "reflect conv": partial(jaxpad.conv, kernel=KERNEL[:, :, :2], mode="reflect"),
    "circular up": partial(
        jaxpad.conv_transpose, kernel=KERNEL[:, :, :2], strides=2, padding="CIRCULAR"
    ),
    "up": partial(jaxpad.conv_transpose, kernel=KERNEL[:, :, :2], strides=2),
    "cropped up": partial(jaxpad.conv_transpose, kernel=KERNEL[:, :, :2], strides=3, padding=1),
    "shuffle": partial(jaxpad.space_to_depth, block=(2, 2)),
}


@pytest.mark.quick(5)
@pytest.mark.parametrize("name", ANY_SIZE)
def test_export_for_any_size(name):
    def run(x):
        return ANY_SIZE[name](x), jax.grad(lambda x: jnp.sin(ANY_SIZE[name](x)).sum())(x)

    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 4*h, 4*w, 2"), "float32")
    exported = export.export(jax.jit(run), platforms=("cpu", "cuda", "tpu"))(x)
    for shape in (1, 4, 8, 2), (2, 20, 12, 2):
        assert_close(exported.call(normal(shape)), jax.jit(run)(normal(shape)))


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (partial(jaxpad.adaptive_avg_pool, output_size=[7]), 10**7),
        (partial(jaxpad.adaptive_max_pool, output_size=[7]), 10**7),
        (partial(jaxpad.max_pool, window_shape=[1001], strides=2002, window_dilation=2), 10**6),
        (partial(jaxpad.max_pool, window_shape=[11], strides=22, window_dilation=2), 10**6),
        (partial(jaxpad.avg_pool, window_shape=[11], strides=22, window_dilation=2), 10**6),
        (
            partial(
                jaxpad.conv_transpose,
                kernel=np.ones((1001, 1, 1), "f"),
                strides=1001,
                kernel_dilation=2,
            ),
            1000,
        ),
        (
            partial(
                jaxpad.conv_transpose,
                kernel=np.ones((11, 1, 1), "f"),
                strides=22,
                kernel_dilation=2,
            ),
            10**5,
        ),
    ],
)
@pytest.mark.optimized
def test_memory_and_the_program_follow_the_job(function, length, path):
    x = jax.ShapeDtypeStruct((length, 1), "float32")
    y = jax.eval_shape(function, x)
    lowered = jax.jit(partial(value_and_pullback, function, jit=False)).lower(y, x)
    assert len(lowered.as_text().splitlines()) < 2000
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= 4 * 4 * (x.size + y.size)


@pytest.mark.skipif(jaxpad.cpu_kernels() == "jax", reason="needs the kernels")
@pytest.mark.optimized
def test_a_streamed_chunk_needs_few_temporaries():
    kernel, chunk = (jax.ShapeDtypeStruct(s, "float32") for s in [(16, 1024, 512), (1, 2, 1024)])
    carry = jax.eval_shape(partial(jaxpad.streaming.initial_carry, batch_shape=1, stride=8), kernel)
    step = jax.jit(partial(jaxpad.streaming.conv_transpose, stride=8))
    assert step.lower(carry, chunk, kernel).compile().memory_analysis().temp_size_in_bytes < 2**20
