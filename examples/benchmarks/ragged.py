"""Ragged operations beside the dense ones, on items that nearly fill the array."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpad
from benchmarks import layers, timing

HEADER = "| row | forward: time over dense | both: time over dense |\n| --- | ---: | ---: |"


def line(spec: layers.Spec) -> str:
    row = layers.build(spec)
    dense: Any = row.jaxpad
    options = dense.keywords | ({"padding": "SAME"} if spec.get("same") else {})
    x = jnp.moveaxis(row.x, -1, 1) if row.channels_first else row.x
    spatial = np.array(row.x.shape[1:-1])
    sizes = jnp.asarray(spatial - np.random.default_rng(0).integers(4, size=(len(x), len(spatial))))

    def whole(sizes: jax.Array, *arrays: jax.Array) -> jax.Array:
        return getattr(jaxpad, spec["op"])(*arrays, **options)

    def ragged(sizes: jax.Array, x: jax.Array, *kernel: jax.Array) -> jax.Array:
        return getattr(jaxpad.ragged, spec["op"])(x, sizes, *kernel, **options)[0]

    def both(function: layers.Function, cotangent: Any, sizes: Any, *arrays: Any) -> Any:
        y, pullback = jax.vjp(partial(function, sizes), *arrays)
        return y, pullback(cotangent)

    arguments = sizes, x, *row.parameters
    cotangent = whole(*arguments)
    calls: list[Any] = [(jax.jit(f), *arguments) for f in (ragged, whole)]
    calls += [(jax.jit(partial(both, f)), cotangent, *arguments) for f in (ragged, whole)]
    a, b, c, d = timing.median_seconds([partial(timing.wait_for, *call) for call in calls])
    return f"| {spec['name']} | {a / b:.2f} | {c / d:.2f} |"
