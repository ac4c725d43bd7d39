"""The manual's table of which layers can be accelerated, streamed, tiled and ragged."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import tiling
from tests import models
from tests.ragged.test_apply import assert_each_alone
from tests.support import ROOT, assert_close, normal

pytestmark = pytest.mark.usefixtures("default_promotion")
PAGE = (ROOT / "docs/layers.md").read_text("utf-8")
ROWS = re.findall(r"^\| ([^|]+) \| `(.*)` \| (\w+) \| (\w+) \| (\w+) \| (\w+) \|$", PAGE, re.M)
X = normal((2, 48, 16))


def function_of(code):
    names = {"jax": jax, "jnp": jnp, "jaxpad": jaxpad, "nn": nn}
    if re.search(r"\bx\b", code):
        return lambda x: eval(code, names | {"x": x, "t": jnp.arange(x.shape[1])[:, None]})
    module = eval(code, names)
    variables = jax.tree.map(jnp.asarray, models.variables_for(module, X))
    return lambda x: module.apply(variables, x)


def streamed(f):
    pieces = tiling.stream(f, jnp.split(X, 3, 1), axis=1)
    assert_close(jnp.concatenate(list(pieces), 1), jax.jit(f)(X), 1e-4)


def tiled(f):
    assert_close(tiling.apply(f, X, [16]), jax.jit(f)(X), 1e-4)


def on_a_ragged_batch(f):
    assert_each_alone(f, X, np.array([[48], [21]]))


def test_every_row_is_read():
    assert len(ROWS) == PAGE.count("\n| ") - 2


@pytest.mark.quick(3)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_row(row):
    _, code, under_accelerate, *answers = row
    f = function_of(code)
    fast = jaxpad.accelerate(f)
    is_replaced = any(finding.replacement for finding in fast.explain(X))
    assert under_accelerate == ("replaced" if is_replaced else "kept")
    assert_close(jax.jit(fast)(X), jax.jit(f)(X), 1e-4)
    for check, answer in zip((streamed, tiled, on_a_ragged_batch), answers):
        if answer == "yes":
            check(f)
        else:
            with pytest.raises(ValueError, match="cannot"):
                check(f)
