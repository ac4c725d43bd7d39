"""Copying windows out, and adding them back."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp

from jaxpad._arrays.axes import along, keep, take
from jaxpad._arrays.dtypes import accumulator
from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._plan.window import Window
from jaxpad._stock import taps
from jaxpad._stock.readers import Readers, interleave, join_phases
from jaxpad._stock.target import Target


def unfold(
    x: jax.Array, *, windows: Sequence[Window], taps_first: bool, target: Target
) -> jax.Array:
    # Each axis of taps goes in front as it is made, so the axes behind it keep their places.
    for window in reversed(windows):
        if window.size <= target.unrolled:
            x = jnp.stack([taps.read_tap(x, [window], [tap], 0) for tap in range(window.size)])
        else:
            x = jnp.moveaxis(taps.read_all_taps(x, window, 0), window.axis, 0)
    return jnp.moveaxis(x, range(len(windows)), _tap_axes(windows, taps_first))


def fold(
    patches: jax.Array, *, windows: Sequence[Window], taps_first: bool, target: Target
) -> jax.Array:
    x = jnp.moveaxis(patches, _tap_axes(windows, taps_first), range(len(windows)))
    x = x.astype(accumulator(x.dtype))
    for window in windows:
        readers = Readers(window)
        layers = partial(_layer, x, readers)
        total = taps.combine_all(jnp.add, layers, [len(readers.shifts)], target.unrolled)
        total = jnp.moveaxis(total, 0, window.axis)
        if target.is_partitioned:
            x = interleave(total, window.axis, window.length)
        else:
            shape = with_lengths(x.shape[1:], [(window.axis, window.length)])
            x = join_phases(total, [readers], shape)
    return x.astype(patches.dtype)


def _layer(x: jax.Array, readers: Readers, index: taps.Index) -> jax.Array:
    """The first axis of `x` holds taps, and that of the result phases."""
    layer, window = readers.layer(index), readers.regions
    assert isinstance(window, Window)
    if window.dilation > 1 or not isinstance(index, int) or is_symbolic(window.before):
        return keep(along(layer.exists[0], 0, x.ndim), layer.fetch(take(x, layer.tap[0], 0)))
    first = readers.shifts[index] * window.stride + window.before
    phases = Window(-x.ndim, window.size, 1, before=-first).with_count(readers.phases)
    return layer.fetch(taps.read_tap(x, [phases], [0], 0))


def _tap_axes(windows: Sequence[Window], taps_first: bool) -> list[int]:
    return [w.axis - len(windows) * taps_first for w in windows]
