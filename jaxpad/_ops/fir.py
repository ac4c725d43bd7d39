"""Filtering with fixed taps while the rate changes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.dtypes import inexact
from jaxpad._ops.borders import extend
from jaxpad._ops.compiled import compiled
from jaxpad._plan.arguments import Ints, Shape, integers, is_sequence, on_host, pairs, real, steps
from jaxpad._plan.border import Border, Modes, check_poles, plan_borders
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.fir import Fir
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.lengths import certainly
from jaxpad._plan.limits import MAX_BLUR, check_elements, check_lengths
from jaxpad._primitives.stencil import stencil


@named
def upfirdn(
    x: ArrayLike,
    taps: Sequence[Any],
    *,
    up: Ints = 1,
    down: Ints = 1,
    padding: Ints | Sequence[Ints] = 0,
    channels_first: bool = False,
) -> jax.Array:
    """Stuffs zeros, pads, convolves each channel with `taps`, and keeps every `down`-th result.

    >>> print(jaxpad.upfirdn(jnp.array([[2], [4]]), [[0.5, 1, 0.5]], up=2, padding=1)[:, 0])
    [2. 3. 4. 2.]

    Args:
        x: An array of shape (*batch, *spatial, channels). Integers give floats.
        taps: One 1-D filter per spatial axis, known when compiling. It is flipped, as in a true
            convolution, and applied only where it fits.
        up: Each input is followed by `up` - 1 zeros. An int, or one per axis.
        down: The step between the results that are kept. An int, or one per axis.
        padding: Zeros around the stuffed input: an int, or per axis an int or a (before, after)
            pair. Negative amounts crop.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, taps = as_array("x", x), on_host(taps)
    if not is_sequence(taps) or not all(is_sequence(row) and len(row) for row in taps):
        raise ArgumentTypeError(
            f"taps must hold one filter per spatial axis, as in [[1, 2, 1]] for 1-D; got {taps!r}"
        )
    layout = layout_for(x.shape, "taps", taps, channels_first)
    weights = [tuple(real("taps", tap) for tap in on_host(row)) for row in taps]
    if not all(math.isfinite(tap) for row in weights for tap in row):
        raise ArgumentValueError(f"taps must be finite, got {taps!r}")
    rates = integers("up", up, layout.rank), integers("down", down, layout.rank)
    margins = zip(*pairs("padding", padding, layout.rank))
    filters = tuple(map(Fir, layout.axes, layout.spatial, weights, *rates, *margins))
    _check(layout, filters, f"up {up} with padding {padding!r}")
    return _filter(x, layout=layout, borders=(), filters=filters)


@named
def blur_pool(
    x: ArrayLike,
    window_shape: Shape,
    strides: Ints | None = 2,
    *,
    mode: Modes = "reflect",
    channels_first: bool = False,
) -> jax.Array:
    """Blurs with binomial taps before it subsamples, against aliasing (Zhang, 2019).

    >>> print(jaxpad.blur_pool(jnp.array([[4], [0], [8], [4]]), (3,))[:, 0])
    [2. 5.]

    Args:
        x: An array of shape (*batch, *spatial, channels). Integers give floats.
        window_shape: The number of taps k on each spatial axis.
        strides: An int or one per axis. An axis of n gives ⌈n / stride⌉.
        mode: How to pad, by (k - 1) // 2 before and k // 2 after; as in `pad`.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x = as_array("x", x)
    layout = layout_for(x.shape, "window_shape", window_shape, channels_first)
    sizes = integers("window_shape", window_shape, layout.rank)
    if max(sizes) > MAX_BLUR:
        raise ArgumentValueError(f"window_shape {sizes} is past the limit of {MAX_BLUR} taps")
    borders = plan_borders(layout, [((k - 1) // 2, k // 2) for k in sizes], mode)
    filters = tuple(
        Fir(b.axis, b.count, tuple(math.comb(k - 1, i) / 2 ** (k - 1) for i in range(k)), 1, step)
        for b, k, step in zip(borders, sizes, steps("strides", strides, layout.rank))
    )
    _check(layout, filters, f"window_shape {sizes}")
    check_poles(layout, borders)
    return _filter(x, layout=layout, borders=borders, filters=filters)


def _check(layout: Layout, filters: Sequence[Fir], cause: str) -> None:
    layout.require_known("filtering", serves_items=True)
    check_lengths(cause, *(n for f in filters for n in (f.padded_length, f.length * f.up)))
    if 0 in layout.spatial or any(certainly(lambda f=f: f.count < 1) for f in filters):  # type: ignore[misc]
        raise layout.error(
            f"{cause} leaves {tuple(f.padded_length for f in filters)} positions, too few for "
            f"filters of {tuple(len(f.weights) for f in filters)} taps; pad more"
        )
    check_elements(cause, layout.resized(f.count for f in filters))


@compiled()
def _filter(
    x: jax.Array, *, layout: Layout, borders: tuple[Border, ...], filters: tuple[Fir, ...]
) -> jax.Array:
    x = x.astype(inexact(x.dtype))
    return stencil(extend(x, borders, None) if borders else x, filters)
