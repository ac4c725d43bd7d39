"""Padding of a spatially sharded array, from inside `jax.shard_map`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._arrays.fills import fill_value
from jaxpad._ops.borders import cross_poles, extend
from jaxpad._plan.arguments import Amounts, per_axis, rank_of
from jaxpad._plan.border import Border, Modes, check_poles, read_borders
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import read_layout


@named
def halo_pad(
    x: ArrayLike,
    padding: Amounts,
    *,
    axis_names: Sequence[Hashable | None],
    mode: Modes = "constant",
    value: ArrayLike = 0,
    channels_first: bool = False,
) -> jax.Array:
    """Pads a shard with its neighbours' borders, and by `mode` at the ends of the domain.

    A VALID pool or convolution of the result is this shard's part of the unsharded one. Only
    the borders are sent.

    Args:
        x: This device's shard, of shape (*batch, *spatial, channels).
        padding: As in `pad`. On a sharded axis, amounts run from 0 to the shard's length.
        axis_names: Per spatial axis, the mesh axis (or tuple of them) that splits it, or None.
        mode: As in `pad`. "wrap" joins the last shard to the first. The pole modes fetch the
            rows from half way round the globe.
        value: As in `pad`.
        channels_first: Whether the spatial axes are the last ones.
    """
    x = as_array("x", x)
    rank = rank_of("padding", padding)
    layout = read_layout(x.shape, rank, channels_first, f"padding {padding!r}", channels=False)
    names = per_axis("axis_names", axis_names, rank)
    names = tuple(tuple(name) if isinstance(name, list) else name for name in names)
    used = jax.tree.leaves(names)
    if len(set(used)) < len(used):
        raise ArgumentValueError(
            f"axis_names {axis_names!r} gives one mesh axis to several spatial axes; "
            "put None for those that are not sharded"
        )
    borders, shards = read_borders(layout, padding, mode), list(map(_count_shards, names))
    check_poles(layout, [replace(b, length=b.length * n) for b, n in zip(borders, shards)])
    fill = fill_value(value, x.dtype)
    # Each axis sends the halos of the axes before it along, which fills the corners.
    for border, name, following in zip(borders, names, (*names[1:], None)):
        if name is not None and not all(
            0 <= n <= border.length for n in (border.before, border.after)
        ):
            raise layout.error(
                f"padding {(border.before, border.after)} on mesh axis {name!r} must be from 0 to "
                f"the shard's length, {border.length}; use a narrower halo or fewer shards"
            )
        x = _exchange(x, border, name, partial(_pad_end, fill=fill, longitude=following))
    return x


def is_mapped(axis_names: Any) -> bool:
    try:
        _count_shards(tuple(jax.tree.leaves(axis_names)))
    except ArgumentValueError:
        return False
    return True


def _count_shards(name: Hashable | None) -> int:
    try:
        return 1 if name is None else lax.axis_size(name)
    except NameError:
        raise ArgumentValueError(
            f"axis_names holds {name!r}, which is not a mapped axis here; call halo_pad inside "
            "jax.shard_map, with the names of its mesh"
        ) from None


def _from_shard(x: jax.Array, name: Hashable, distance: int) -> jax.Array:
    """What the shard that is `distance` further round the ring holds."""
    shards = _count_shards(name)
    ring = [((shard + distance) % shards, shard) for shard in range(shards)]
    return lax.ppermute(x, name, ring) if x.size and distance % shards else x


def _pad_end(x: jax.Array, border: Border, fill: Any, longitude: Hashable | None) -> jax.Array:
    def half_turn(rows: jax.Array) -> jax.Array:
        axis, shards = border.axis + 1, _count_shards(longitude)
        if shards % 2 == 0:
            return _from_shard(rows, longitude, shards // 2)
        left, right = jnp.split(rows, 2, axis)
        halves = (
            _from_shard(right, longitude, shards // 2),
            _from_shard(left, longitude, shards // 2 + 1),
        )
        return jnp.concatenate(halves, axis)

    if border.is_polar:
        return cross_poles(x, border, half_turn)
    return extend(x, [border], fill, isinstance(fill, jax.core.Tracer))


def _exchange(
    x: jax.Array, border: Border, name: Hashable, pad: Callable[[jax.Array, Border], jax.Array]
) -> jax.Array:
    shards = _count_shards(name)
    axis, length, before, after = border.axis, border.length, border.before, border.after
    if shards == 1:
        return pad(x, border)

    def receive(width: int, side: int) -> jax.Array:
        """The nearest `width` positions of the previous (-1) or the next (1) shard on the ring."""
        start = length - width if side < 0 else 0
        return _from_shard(lax.slice_in_dim(x, start, start + width, axis=axis), name, side)

    def halo(width: int, side: int) -> jax.Array:
        received = receive(width, side)
        if border.mode == "wrap" or width == 0:
            return received
        # Only the strip next to the end is padded, so that the gradient stays small too.
        reach = min(width + 1, length)
        start = 0 if side < 0 else length - reach
        strips = [lax.slice_in_dim(x, start, start + reach, axis=axis)]
        if border.mode.endswith("reflect") and width == length:  # The mirror skips the end itself.
            strips.append(receive(1, -side))
        strip = jnp.concatenate(strips[::-side], axis)
        amounts = (width, -strip.shape[axis]) if side < 0 else (-strip.shape[axis], width)
        own = pad(strip, Border(axis, strip.shape[axis], *amounts, border.mode))
        return jnp.where(lax.axis_index(name) == (0 if side < 0 else shards - 1), own, received)

    return jnp.concatenate([halo(before, -1), x, halo(after, 1)], axis)
