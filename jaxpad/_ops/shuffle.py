"""Trading channels for pixels. These only move entries, so they are plain JAX."""

from __future__ import annotations

import math

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._ops.compiled import compiled
from jaxpad._plan.arguments import Shape, choice, integers
from jaxpad._plan.errors import arg, named
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import check_lengths
from jaxpad._plan.types import Order


@named
def depth_to_space(
    x: ArrayLike, block: Shape, *, order: Order | str = "dcr", channels_first: bool = False
) -> jax.Array:
    """Spreads each pixel's channels over a block of pixels.

    >>> jaxpad.depth_to_space(jnp.array([[1, 2, 3, 4]]), (2,)).tolist()
    [[1, 2], [3, 4]]

    Args:
        x: An array of shape (*batch, *spatial, channels).
        block: The factor for each spatial axis.
        order: How the channels are laid out. "dcr" is (*block, channels), as in TensorFlow, and
            "crd" is (channels, *block), as in PyTorch.
        channels_first: Whether `x` is (*batch, channels, *spatial).
    """
    x, layout, sizes, order = _read(x, block, order, channels_first)
    if layout.channels % math.prod(sizes) != 0:
        raise layout.error(
            f"{arg('block')} {block!r} needs a multiple of {math.prod(sizes)} channels, but there "
            f"are {layout.channels}"
        )
    check_lengths(f"{arg('block')} {block!r}", *(n * k for n, k in zip(layout.spatial, sizes)))
    return _shuffle(x, layout=layout, sizes=sizes, order=order, to_space=True)


@named
def space_to_depth(
    x: ArrayLike, block: Shape, *, order: Order | str = "dcr", channels_first: bool = False
) -> jax.Array:
    """The inverse of `depth_to_space`, with the same arguments.

    >>> jaxpad.space_to_depth(jnp.array([[1, 2], [3, 4]]), (2,), order="crd").tolist()
    [[1, 3, 2, 4]]
    """
    x, layout, sizes, order = _read(x, block, order, channels_first)
    if any(length % size != 0 for length, size in zip(layout.spatial, sizes)):
        raise layout.error(
            f"{arg('block')} {block!r} does not divide the spatial shape {layout.spatial}; pad "
            f"first, with jaxpad.pad_to(x, multiple={sizes})"
        )
    return _shuffle(x, layout=layout, sizes=sizes, order=order, to_space=False)


def _read(
    x: ArrayLike, block: Shape, order: str, channels_first: bool
) -> tuple[jax.Array, Layout, tuple[int, ...], str]:
    x = as_array("x", x)
    layout = layout_for(x.shape, "block", block, channels_first)
    return x, layout, integers("block", block, layout.rank), choice("order", order, ("dcr", "crd"))


@compiled(mixes_channels=True)
def _shuffle(
    x: jax.Array,
    *,
    layout: Layout,
    sizes: tuple[int, ...],
    order: str,
    to_space: bool,
) -> jax.Array:
    # Either array is a grouping of the same factors: the channels, the blocks and their pixels.
    lengths = {"channel": layout.channels // math.prod(sizes) if to_space else layout.channels}
    blocks, pixels = ([f"{kind} {i}" for i in range(layout.rank)] for kind in ("block", "pixel"))
    for block, pixel, length, size in zip(blocks, pixels, layout.spatial, sizes):
        lengths |= {block: length if to_space else length // size, pixel: size}

    def axes(channels: list[str], spatial: list[list[str]]) -> list[list[str]]:
        return [channels, *spatial] if layout.channels_first else [*spatial, channels]

    depth = [*pixels, "channel"] if order == "dcr" else ["channel", *pixels]
    deep = axes(depth, [[block] for block in blocks])
    wide = axes(["channel"], [list(pair) for pair in zip(blocks, pixels)])
    source, target = (deep, wide) if to_space else (wide, deep)
    before, after = ([name for axis in side for name in axis] for side in (source, target))
    batch = len(layout.batch)
    x = x.reshape(*layout.batch, *(lengths[name] for name in before))
    x = x.transpose(*range(batch), *(batch + before.index(name) for name in after))
    return x.reshape(*layout.batch, *(math.prod(lengths[n] for n in axis) for axis in target))
