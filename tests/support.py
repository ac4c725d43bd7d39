"""Small helpers that many tests share."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad._primitives.lowering import forms_of

# The kernels, and the stock forms for a CPU and for an accelerator, all run on the CPU.
BACK_ENDS = ["native", "cpu", "gpu"]
ROOT = Path(__file__).parent.parent
REFERENCE_CASES = json.loads((ROOT / "tests/data/reference-cases.json").read_text())


def back_end(name):
    return forms_of(None if name == "native" else name)


def seeds(count):
    """Parametrizes `seed`. JAXPAD_FIRST_SEED and JAXPAD_SEEDS select other cases, or more."""
    first, count = int(os.getenv("JAXPAD_FIRST_SEED", "0")), int(os.getenv("JAXPAD_SEEDS", count))
    return pytest.mark.parametrize("seed", range(first, first + count))


def signal(values, dtype=jnp.float32):
    """A 1-D input with one channel."""
    return jnp.array(values, dtype)[:, None]


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_ties(rng, shape):
    """Few distinct values, as after a ReLU, so that most windows hold a tie."""
    return rng.integers(-2, 3, shape).astype(np.float32)


def ints(rng, low, high, count):
    """`count` Python ints from `low` to `high`, both included."""
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def pick(rng, *options):
    return options[rng.integers(len(options))]


def assert_close(actual, expected, tolerance=1e-5):
    """Compares arrays or trees of them, shapes included. NaN equals NaN."""
    actual, expected = jax.tree.map(np.asarray, (actual, expected))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_signal(actual, values):
    assert_close(np.asarray(actual, np.float64), np.array(values, np.float64)[:, None], 1e-6)


def gradient_of_sum(function):
    return jax.grad(lambda x: function(x).sum())


def value_and_pullback(function, cotangent, *arrays, jit=True):
    """The result of `function`, and the gradients that `cotangent` gives its arguments."""

    def run(cotangent, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(cotangent)

    return (jax.jit(run) if jit else run)(cotangent, *arrays)


def in_layout(function, rank, channels_first):
    """Runs `function` in the given layout, on an input and results that are channels last."""
    axis = -rank - 1 if channels_first else -1

    def run(x, *arrays):
        results = function(jnp.moveaxis(x, -1, axis), *arrays, channels_first=channels_first)
        return jax.tree.map(lambda y: jnp.moveaxis(y, axis, -1), results)

    return run


def cpu_mesh(axes, axis_type=jax.sharding.AxisType.Explicit):
    shape = tuple(axes.values())
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, tuple(axes), (axis_type,) * len(axes), devices=devices)


def collectives(program):
    """The kind of each communication in a compiled program, and how many elements it yields."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, sum(math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", result)))
        for result, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", program.as_text())
    ]


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def compiles(caplog, run):
    """How many programs `run` compiles."""
    caplog.clear()
    with jax.log_compiles():
        run()
    return sum("Compiling" in record.getMessage() for record in caplog.records)


def kernels_in(lowered):
    return re.findall(r"custom_call @jaxpad_(\w+)_[a-z0-9]+\(", lowered.as_text())


def into_poison(function, *arrays):
    """The results, written over buffers that held rubbish, and the kernels that ran."""
    poison = jax.tree.map(
        lambda t: jnp.array(np.full(t.shape, 77, t.dtype)), jax.eval_shape(function, *arrays)
    )
    lowered = jax.jit(lambda _, *a: function(*a), donate_argnums=0, keep_unused=True).lower(
        poison, *arrays
    )
    return lowered.compile()(poison, *arrays), kernels_in(lowered)
