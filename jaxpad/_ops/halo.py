"""Padding of a spatially sharded array, from inside `jax.shard_map`."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.dtypes import as_array
from jaxpad._ops.pad import pad
from jaxpad._plan.arguments import Amounts, per_axis, rank_of
from jaxpad._plan.border import Border, read_borders
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import read_layout


@named
def halo_pad(
    x: ArrayLike,
    padding: Amounts,
    *,
    axis_names: Sequence[Hashable | None],
    mode: str | Sequence[str] = "constant",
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
        mode: As in `pad`. "wrap" joins the last shard to the first.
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
    # Each axis sends the halos of the axes before it along, which fills the corners.
    for border, name in zip(read_borders(layout, padding, mode), names):
        if name is None:
            x = _pad_axis(x, border, (border.before, border.after), value)
            continue
        if not all(0 <= amount <= border.length for amount in (border.before, border.after)):
            raise layout.error(
                f"padding {(border.before, border.after)} on mesh axis {name!r} must be from 0 to "
                f"the shard's length, {border.length}; use a narrower halo or fewer shards"
            )
        x = _exchange(x, border, name, value)
    return x


def _pad_axis(
    x: jax.Array, border: Border, amounts: tuple[int, int], value: ArrayLike
) -> jax.Array:
    padding = [amounts] + [(0, 0)] * (-border.axis - 1)
    modes = [border.mode] + ["constant"] * (-border.axis - 1)
    return pad(x, padding, mode=modes, value=value, channels_first=True)


def _exchange(x: jax.Array, border: Border, name: Hashable, value: ArrayLike) -> jax.Array:
    try:
        shards = lax.axis_size(name)
    except NameError:
        raise ArgumentValueError(
            f"axis_names holds {name!r}, which is not a mapped axis here; call halo_pad inside "
            "jax.shard_map, with the names of its mesh"
        ) from None
    axis, length, before, after = border.axis, border.length, border.before, border.after
    if shards == 1:
        return _pad_axis(x, border, (before, after), value)

    def receive(width: int, side: int) -> jax.Array:
        """The nearest `width` positions of the previous (-1) or the next (1) shard on the ring."""
        start = length - width if side < 0 else 0
        strip = lax.slice_in_dim(x, start, start + width, axis=axis)
        ring = [((shard + side) % shards, shard) for shard in range(shards)]
        return lax.ppermute(strip, name, ring) if width else strip

    def halo(width: int, side: int) -> jax.Array:
        received = receive(width, side)
        if border.mode == "wrap" or width == 0:
            return received
        # Only the strip next to the end is padded, so that the gradient stays small too.
        reach = min(width + 1, length)
        start = 0 if side < 0 else length - reach
        strips = [lax.slice_in_dim(x, start, start + reach, axis=axis)]
        if border.mode == "reflect" and width == length:  # The mirror skips the end itself.
            strips.append(receive(1, -side))
        strip = jnp.concatenate(strips[::-side], axis)
        amounts = (width, -strip.shape[axis]) if side < 0 else (-strip.shape[axis], width)
        own = _pad_axis(strip, border, amounts, value)
        return jnp.where(lax.axis_index(name) == (0 if side < 0 else shards - 1), own, received)

    return jnp.concatenate([halo(before, -1), x, halo(after, 1)], axis)
