"""Single layers, written in jaxpad, in plain JAX or Flax, and in PyTorch."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch.nn.functional as F

import jaxpad
from benchmarks import convolutions
from benchmarks.convolutions import Function, Spec, Versions
from jaxpad.torchlike import functional


@dataclass
class Row:
    """Each function takes the input and then its parameters. The input is channels last."""

    name: str
    x: jax.Array
    jaxpad: Function
    plain: Function | None  # None where JAX and Flax have no such layer.
    torch: Function
    parameters: list[Any] = field(default_factory=list)
    torch_parameters: list[jax.Array] = field(default_factory=list)
    channels_first: bool = False  # Whether jaxpad and plain JAX get the input channels first.
    plain_differs: bool = False  # Whether plain JAX does like work for other numbers.
    has_kernels: bool = True  # Whether PyTorch's parameters take the layout of its input.
    trains: bool = False  # Whether the backward pass comes with a loss and an Adam update.


def read_specs(name: str) -> Any:
    return json.loads((Path(__file__).parent / name).read_text())


def random(shape: tuple[int, ...], dtype: Any = "float32") -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), dtype)


def build(spec: Spec) -> Row:
    x, rank = random(spec["shape"], spec.get("dtype", "float32")), len(spec["shape"]) - 2
    ours, plain, theirs = _OPERATIONS[spec["op"]](spec, rank)
    row = Row(spec["name"], x, ours, plain, theirs)
    row.plain_differs = spec.get("align_corners") or spec.get("method") == "cubic"
    if spec["op"].startswith("conv"):
        kernel = random(convolutions.kernel_shape(spec, x.shape[-1], rank), x.dtype)
        bias = [random(kernel.shape[-1:], x.dtype)] * (spec["op"] == "conv")
        row.parameters, row.torch_parameters = (
            [kernel, *bias],
            [convolutions.to_torch(spec, kernel), *bias],
        )
    row.channels_first = spec.get("channels_first", False)
    row.jaxpad = partial(ours, channels_first=row.channels_first)
    if plain and row.channels_first:
        row.plain = partial(plain, channels_first=True)
    return row


def _pad(spec: Spec, rank: int) -> Versions:
    amount, mode = spec["padding"], spec["mode"]
    torch_mode = {"edge": "replicate", "wrap": "circular"}.get(mode) or mode

    def plain(x: jax.Array, channels_first: bool = False) -> jax.Array:
        widths = [(0, 0), *[(amount, amount)] * rank]
        widths.insert(1 if channels_first else rank + 1, (0, 0))
        return jnp.pad(x, widths, mode)

    return (
        partial(jaxpad.pad, padding=[amount] * rank, mode=mode),
        plain,
        partial(F.pad, pad=[amount] * 2 * rank, mode=torch_mode),
    )


def _window(spec: Spec, rank: int) -> dict[str, Any]:
    return {
        "window_shape": (spec["window"],) * rank,
        "strides": (spec["stride"],) * rank,
        "padding": ((spec["padding"],) * 2,) * rank,
    }


def _pool(spec: Spec, rank: int) -> Versions:
    name, window = spec["op"], _window(spec, rank)

    def plain(x: jax.Array, channels_first: bool = False) -> jax.Array:
        if channels_first:  # The channels become a batch axis.
            return plain(x.reshape(-1, *x.shape[2:], 1)).reshape(_pooled_shape(x, spec))
        return getattr(nn, name)(x, **window).astype(x.dtype)

    theirs = getattr(F, f"{name}{rank}d")
    if "dilation" in spec:  # JAX has no gradient for a dilated window.
        dilation, geometry = spec["dilation"], (spec["window"], spec["stride"], spec["padding"])
        ours = partial(jaxpad.max_pool, **window, window_dilation=dilation)
        return ours, None, lambda x: theirs(x, *geometry, dilation)
    return (
        partial(getattr(jaxpad, name), **window),
        plain,
        lambda x: theirs(x, spec["window"], spec["stride"], spec["padding"]),
    )


def _pooled_shape(x: jax.Array, spec: Spec) -> tuple[int, ...]:
    margin = 2 * spec["padding"] - spec["window"]
    return (*x.shape[:2], *((n + margin) // spec["stride"] + 1 for n in x.shape[2:]))


def _lp_pool(spec: Spec, rank: int) -> Versions:
    window = _window(spec, rank)
    return (
        partial(jaxpad.lp_pool, **window),
        lambda x: jnp.sqrt(nn.avg_pool(x * x, **window) * spec["window"] ** rank),
        lambda x: getattr(F, f"lp_pool{rank}d")(x, 2, spec["window"], spec["stride"]),
    )


def _unpool(spec: Spec, rank: int) -> Versions:
    size, geometry = spec["shape"][1:-1], (spec["window"], spec["stride"], spec["padding"])
    pool, unpool = getattr(F, f"max_pool{rank}d"), getattr(F, f"max_unpool{rank}d")

    def ours(x: jax.Array, **layout: Any) -> jax.Array:
        pooled = jaxpad.max_pool_with_indices(x, **_window(spec, rank), **layout)
        return jaxpad.max_unpool(*pooled, size, **layout)

    return (
        ours,
        None,
        lambda x: unpool(*pool(x, *geometry, return_indices=True), *geometry, size),
    )


def _adaptive_pool(spec: Spec, rank: int) -> Versions:
    name, size = spec["op"], (spec["output_size"],) * rank
    mean = partial(jnp.mean, axis=range(1, rank + 1), keepdims=True)
    return (
        partial(getattr(jaxpad, name), output_size=size),
        mean if name == "adaptive_avg_pool" and max(size) == 1 else None,
        partial(getattr(F, f"{name}{rank}d"), output_size=size),
    )


def _resize(spec: Spec, rank: int) -> Versions:
    method, antialias = spec["method"], spec.get("antialias", False)
    prefix = "" if method == "nearest" else ("", "bi", "tri")[rank - 1]
    options = {"size": spec["output_size"], "mode": prefix + method, "antialias": antialias}
    options |= {"align_corners": spec.get("align_corners")}

    def plain(x: jax.Array, channels_first: bool = False) -> jax.Array:
        spatial = [spec["output_size"]] * rank
        shape = (*x.shape[:2], *spatial) if channels_first else (len(x), *spatial, x.shape[-1])
        return jax.image.resize(x, shape, method, antialias)

    # jax.image.resize builds a matrix of input by output, gigabytes for a long axis.
    is_short = spec["shape"][1] <= 4096
    return (
        partial(functional.interpolate, **options),
        plain if is_short else None,
        partial(F.interpolate, **options),
    )


def _pixel_shuffle(spec: Spec, rank: int) -> Versions:
    factor = {"upscale_factor": spec["window"]}
    return partial(functional.pixel_shuffle, **factor), None, partial(F.pixel_shuffle, **factor)


def _unfold(spec: Spec, rank: int) -> Versions:
    options = {"kernel_size": spec["window"], "stride": spec["stride"], "padding": spec["padding"]}
    return partial(functional.unfold, **options), None, partial(F.unfold, **options)


_OPERATIONS = {
    "pad": _pad,
    "max_pool": _pool,
    "avg_pool": _pool,
    "lp_pool": _lp_pool,
    "unpool": _unpool,
    "adaptive_avg_pool": _adaptive_pool,
    "adaptive_max_pool": _adaptive_pool,
    "conv": convolutions.conv,
    "conv_transpose": convolutions.conv_transpose,
    "resize": _resize,
    "pixel_shuffle": _pixel_shuffle,
    "unfold": _unfold,
}
