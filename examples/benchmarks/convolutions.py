"""Both convolutions in jaxpad, in plain JAX and in PyTorch. Each takes (x, kernel, bias)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch.nn.functional as F
from jax import lax

import jaxpad

Spec = dict[str, Any]
Function = Callable[..., Any]
Versions = tuple[Function, Function | None, Function]


def kernel_shape(spec: Spec, channels: int, rank: int) -> tuple[int, ...]:
    return (*[spec["window"]] * rank, channels // spec.get("groups", 1), spec["features"])


def to_torch(spec: Spec, kernel: jax.Array) -> jax.Array:
    if spec["op"] == "conv":
        return jnp.moveaxis(kernel, (-1, -2), (0, 1))
    return jaxpad.kernel_to_torch(kernel, groups=spec.get("groups", 1))


def conv(spec: Spec, rank: int) -> Versions:
    mode, amount = spec.get("mode", "constant"), spec["padding"]
    written = amount * (mode != "constant")  # The others pad first, in a pass of its own.

    def plain(x: jax.Array, *parameters: jax.Array, channels_first: bool = False) -> jax.Array:
        widths = [(0, 0), *[(written, written)] * rank]
        widths.insert(1 if channels_first else rank + 1, (0, 0))
        geometry = {
            "window_strides": [spec["stride"]] * rank,
            "padding": [(amount - written,) * 2] * rank,
        }
        return _in_lax(
            spec,
            geometry,
            jnp.pad(x, widths, mode) if written else x,
            *parameters,
            channels_first=channels_first,
        )

    def theirs(x: Any, weight: Any, bias: Any) -> Any:
        x = F.pad(x, [written] * 2 * rank, mode.replace("wrap", "circular")) if written else x
        geometry = spec["stride"], amount - written, spec.get("dilation", 1), spec.get("groups", 1)
        return getattr(F, f"conv{rank}d")(x, weight, bias, *geometry)

    return _ours(spec, mode=mode), plain, theirs


def conv_transpose(spec: Spec, rank: int) -> Versions:
    extra, margin = spec.get("output_padding", 0), spec["window"] - 1 - spec["padding"]
    # This is what lax.conv_transpose calls, and the only way to have groups.
    geometry = {
        "window_strides": [1] * rank,
        "padding": [(margin, margin + extra)] * rank,
        "lhs_dilation": [spec["stride"]] * rank,
    }
    options = {name: spec.get(name, 1) for name in ("stride", "padding", "groups", "dilation")}
    return (
        _ours(spec, output_padding=extra),
        partial(_in_lax, spec, geometry) if options["dilation"] == 1 else None,
        partial(getattr(F, f"conv_transpose{rank}d"), output_padding=extra, **options),
    )


def _ours(spec: Spec, **options: Any) -> Function:
    """The ragged rows take their options from its keywords."""

    def layer(x: jax.Array, kernel: jax.Array, bias: Any = None, **options: Any) -> jax.Array:
        return getattr(jaxpad, spec["op"])(x, kernel, bias=bias, **options)

    return partial(
        layer,
        strides=spec["stride"],
        padding=spec["padding"],
        kernel_dilation=spec.get("dilation", 1),
        feature_group_count=spec.get("groups", 1),
        **options,
    )


def _in_lax(
    spec: Spec,
    geometry: Spec,
    x: jax.Array,
    kernel: jax.Array,
    *bias: jax.Array,
    channels_first: bool = False,
) -> jax.Array:
    axes = "DHW"[2 - x.ndim :]
    layout = f"NC{axes}" if channels_first else f"N{axes}C"
    y = lax.conv_general_dilated(
        x,
        kernel,
        **geometry,
        rhs_dilation=[spec.get("dilation", 1)] * len(axes),
        dimension_numbers=(layout, f"{axes}IO", layout),
        feature_group_count=spec.get("groups", 1),
    )
    return y + bias[0].reshape(-1, *[1] * len(axes) * channels_first) if bias else y
