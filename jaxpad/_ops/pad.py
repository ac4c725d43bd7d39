"""Padding and cropping."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxpad._engine.dispatch import by_platform, compiled, varying_like
from jaxpad._engine.dtypes import accumulator, as_array, as_integers, fill_value
from jaxpad._engine.indexing import along, arange, pad_axes
from jaxpad._engine.positions import border_sources
from jaxpad._geometry.arguments import Amounts, rank_of
from jaxpad._geometry.border import Border, read_borders
from jaxpad._geometry.errors import named
from jaxpad._geometry.layout import Layout, read_layout
from jaxpad._portable import pad as portable
from jaxpad._tuned import pad as tuned


@named
def pad(
    x: ArrayLike,
    padding: Amounts,
    *,
    mode: str | Sequence[str] = "constant",
    value: ArrayLike = 0,
    sizes: ArrayLike | None = None,
    channels_first: bool = False,
) -> jax.Array:
    """Pads or crops the spatial axes of `x`, keeping its dtype.

    >>> x = jnp.array([[1], [2], [3], [4]])
    >>> jaxpad.pad(x, [(2, 1)], mode="reflect")[:, 0]
    Array([3, 2, 1, 2, 3, 4, 3], dtype=int32)

    Args:
        x: An array of shape (*batch, *spatial, channels).
        padding: Per spatial axis, an int or a (before, after) pair. Negative amounts crop, and
            amounts wider than the input keep reflecting or wrapping.
        mode: "constant", "reflect", "symmetric", "edge" (or "replicate") or "wrap" (or
            "circular"); one, or one per axis. Wrap crops first; the others read the whole input.
        value: What constant mode fills with, and what follows an item that `sizes` ends.
        sizes: Integers of shape (*batch, rank), the true size of each item. Each is padded at
            its own end. Traced sizes are clamped to the array.
        channels_first: Whether the spatial axes are the last ones. Then any axis may be padded.
    """
    x = as_array("x", x)
    rank = rank_of("padding", padding)
    layout = read_layout(x.shape, rank, channels_first, f"padding {padding!r}", channels=False)
    borders = read_borders(layout, padding, mode)
    fill = fill_value(value, x.dtype)
    if sizes is None:
        traced = isinstance(fill, jax.core.Tracer)
        return _pad(x, fill, layout=layout, borders=borders, traced_fill=traced)
    return _pad_ragged(x, fill, _read_sizes(sizes, layout), layout=layout, borders=borders)


@compiled
def _pad(
    x: jax.Array, fill: ArrayLike, *, layout: Layout, borders: tuple[Border, ...], traced_fill: bool
) -> jax.Array:
    if 0 in layout.resized(b.padded_length for b in borders):
        return jnp.zeros_like(x, shape=layout.resized(b.padded_length for b in borders))
    constant = [b for b in borders if b.mode == "constant"]
    if len(constant) < len(borders):
        copying = [
            replace(b, before=0, after=0, mode="edge") if b in constant else b for b in borders
        ]
        x = copy_borders(x, copying)
    return _fill_borders(x, fill, constant, traced_fill) if constant else x


def copy_borders(x: jax.Array, borders: Sequence[Border]) -> jax.Array:
    if not portable.suits(borders):
        return tuned.copy_borders(x, borders)
    return by_platform(tuned.copy_borders, portable.copy_borders, x, borders=borders)


def _fill_borders(
    x: jax.Array, fill: ArrayLike, borders: Sequence[Border], traced_fill: bool
) -> jax.Array:
    for b in borders:
        x = lax.slice_in_dim(x, b.kept.start, b.kept.stop, axis=b.axis)
    amounts = {b.axis: b.added for b in borders}
    if not traced_fill:
        return pad_axes(x, fill, amounts)
    # lax.pad would find the gradient of `fill` as the difference of two large sums.
    padded = pad_axes(x, 0, amounts)
    inside = pad_axes(jnp.ones_like(x, bool), False, amounts)
    fill = jnp.broadcast_to(varying_like(fill, x), padded.shape)
    return jnp.where(inside, padded, fill.astype(x.dtype))


def _read_sizes(sizes: ArrayLike, layout: Layout) -> jax.Array:
    array = as_integers("sizes", sizes)
    expected = (*layout.batch, layout.rank)
    if array.shape != expected:
        raise layout.error(
            f"sizes has shape {array.shape} but needs {expected}: a size per item and spatial axis"
        )
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sizes)):
        known = np.asarray(sizes)
        if (wrong := (known < 0) | (known > layout.spatial)).any():
            raise layout.error(
                f"sizes holds {known[wrong][0]}, but sizes run from 0 to {layout.spatial}"
            )
    return array


@compiled
def _pad_ragged(
    x: jax.Array, fill: ArrayLike, sizes: jax.Array, *, layout: Layout, borders: tuple[Border, ...]
) -> jax.Array:
    y, fill = x.astype(accumulator(x.dtype)), varying_like(fill, x)
    item_axes = range(len(layout.batch), x.ndim)
    for i, b in enumerate(borders):
        length = jnp.clip(jnp.expand_dims(sizes[..., i], item_axes).astype(jnp.int32), 0, b.length)
        output = along(arange(b.padded_length), b.axis, x.ndim)
        source = output - b.before if b.mode == "constant" else border_sources(b, output, length)
        readable = length + min(b.after, 0) if b.mode == "wrap" else length
        exists = (output < b.before + length + b.after) & (source >= 0) & (source < readable)
        y = jnp.where(exists, jnp.take_along_axis(y, source, b.axis, mode="clip"), fill)
    return y.astype(x.dtype)
