"""Every row of the manual's tables for Flax and lax, against those libraries."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxpad.linen
from tests import manual
from tests.support import assert_close, normal, signal

OPTIONS = {"k": [2, 3, 4], "s": [1, 2, 3], "d": [1, 2], "q": [0, 1], "padding": ["SAME", "VALID"]}


pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.mark.quick(6)
@pytest.mark.parametrize(
    "share", [slice(1, None, 7), pytest.param(slice(None), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [row[:2] for header in ("instead of", "spelling") for row in manual.rows("flax.md", header)],
)
def test_swap(theirs, ours, share):
    cases = manual.grid(theirs, **OPTIONS, t=[False, True], mode=["edge", "reflect", "wrap"])
    for case in cases[share]:
        k, x = case["k"], normal((2, 7, 8, 3))
        kernel, K = normal((k, k, 3, 3)), (k - 1) * case["d"] + 1
        variables = {"params": {"kernel": kernel, "bias": normal(3)}}
        names = manual.names("flax.md", nn=nn, lax=lax, x=x, kernel=kernel, K=K, **case)
        names |= {"variables": variables, "linen": jaxpad.linen}
        assert_close(eval(ours, names), eval(theirs, names), 1e-4)


def test_the_listed_differences(on_the_cpu):
    ones, bytes_ = jnp.ones((32, 32, 1), jnp.bfloat16), signal([200, 200], jnp.uint8)
    assert (nn.avg_pool(ones, (32, 32)).item(), jaxpad.avg_pool(ones, (32, 32)).item()) == (0.25, 1)
    assert (nn.avg_pool(bytes_, (2,)).item(), jaxpad.avg_pool(bytes_, (2,)).item()) == (72, 200)
    for counts, flax_type in (True, jnp.bfloat16), (False, jnp.float32):
        arguments = ones, (2, 2), (2, 2), "SAME", counts
        assert nn.avg_pool(*arguments).dtype == flax_type
        assert jaxpad.avg_pool(*arguments).dtype == jnp.bfloat16

    x = signal([1, 2])
    assert nn.max_pool(x, (3,)).size == 0
    assert nn.max_pool(x, (1,), padding=[(1, -1)]).tolist() == [[-np.inf], [1]]
    assert jnp.pad(x.astype(jnp.int8), 1, constant_values=300)[0, 0] == 44
    for call in (
        lambda: jaxpad.max_pool(x, (3,)),
        lambda: jaxpad.max_pool(x, (1,), padding=[(1, 0)]),
        lambda: jaxpad.max_pool(x, (1,), padding=[(0, -1)]),
        lambda: jaxpad.pad(x.astype(jnp.int8), [1], value=300),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dimension_numbers": ("NHC", "HIO", "NHC")}, "dimension_numbers=.* use channels_first"),
        ({"use_consistent_padding": False}, "use_consistent_padding=False .* as with True"),
        ({"rhs_dilation": 2, "kernel_dilation": 2}, "rhs_dilation is another name"),
        ({"lhs": 1}, "lhs is another name for x"),
    ],
)
def test_keywords_of_lax_that_are_not_taken(keywords, message):
    with pytest.raises(TypeError, match=f"conv_transpose: {message}"):
        jaxpad.conv_transpose(np.ones((3, 1)), np.ones((2, 1, 1)), **keywords)
