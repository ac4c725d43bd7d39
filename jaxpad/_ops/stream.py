"""Layers that continue from the frames before a chunk. How many they need is their plans' reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxpad._arrays.axes import along, arange, keep
from jaxpad._arrays.dtypes import as_array, fill_value
from jaxpad._ops.avg_pool import avg_pool
from jaxpad._ops.convolution import Call
from jaxpad._ops.max_pool import max_pool_with_indices
from jaxpad._ops.pool_arguments import read_mask
from jaxpad._plan.arguments import flag
from jaxpad._plan.errors import ArgumentValueError, arg
from jaxpad._plan.layout import Layout, layout_for
from jaxpad._plan.limits import MAX_INDEX
from jaxpad._plan.stream import PAST_SCOPE, looks_back, phase, refusal
from jaxpad._plan.window import place_window, read_padding, unplaced_windows

Past = dict[str, jax.Array]


class Memory(Protocol):
    """A queue, with an entry for each call of a layer in one chunk."""

    def take(self) -> Past | None:
        """The oldest entry, or None while the state is being made."""

    def put(self, past: Past) -> None: ...


def continue_pad(
    memory: Memory, x: jax.Array, layout: Layout, amount: int, mode: str, value: ArrayLike = 0
) -> jax.Array:
    first = lax.slice_in_dim(x, 0, 1, axis=layout.axes[0])
    fill = fill_value(value, x.dtype) if mode == "constant" else first
    return _recall(memory, layout, amount, x, fill)[0]


def continue_pool(
    memory: Memory, pool: Callable[..., Any], x: ArrayLike, mask: ArrayLike | None, **options: Any
) -> Any:
    x, window_shape = as_array("x", x), options["window_shape"]
    layout = layout_for(x.shape, "window_shape", window_shape, options["channels_first"])
    paddings = read_padding(options["padding"], layout.rank)
    time = unplaced_windows(layout, window_shape, options["strides"], options["window_dilation"])[0]
    time = place_window(time, paddings[0], flag("ceil_mode", options["ceil_mode"]))
    history = looks_back(time)
    if history and time.mode == "wrap":
        raise refusal("wraps around in time")

    if history == 0 and pool is not max_pool_with_indices:
        return pool(x, mask=mask, **options)

    counts_padding = pool is avg_pool and options["count_include_pad"] and mask is None
    x, valid, seen = _recall(memory, layout, history, x, 0, read_mask(mask, layout))
    with phase(None):
        options["padding"] = ((0, 0), *paddings[1:])
        y = pool(x, mask=None if counts_padding else valid.squeeze(layout.channel_axis), **options)
    if not isinstance(y, tuple):
        return y
    row = layout.spatial[1:]
    offset = (seen - history) * jnp.prod(jnp.array(row, jnp.int32))
    return y[0], keep(y[1] >= 0, y[1] + offset, -1)


def continue_convolution(memory: Memory, call: Call) -> jax.Array:
    history, mode = looks_back(call.reads[0]), call.plan.windows[0].mode
    if history and mode not in ("constant", "edge"):
        raise refusal("wraps around in time" if mode == "wrap" else f"pads time in mode {mode!r}")
    if history or call.upsamples:
        call = call.after(continue_pad(memory, call.x, call.layout, history, mode))
    with phase(None):
        return call.run()


def _recall(
    memory: Memory,
    layout: Layout,
    history: int,
    x: jax.Array,
    fill: ArrayLike,
    mask: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` with `history` frames before it, which of all are valid, and how many came before."""
    past = memory.take()
    shape = layout.resized([history, *layout.spatial[1:]])
    if past is not None:
        kept = past["frames"]
        if (kept.shape, kept.dtype, "valid" in past) != (shape, x.dtype, mask is not None):
            raise ArgumentValueError(
                f"the state holds {kept.dtype} frames of shape {kept.shape}, but {arg('x')} needs "
                f"{x.dtype} of shape {shape}; start the stream with a chunk of this batch and "
                "dtype, and give a mask always or never"
            )
    with jax.named_scope(PAST_SCOPE):
        results, past = _join(x, mask, fill, past, layout=layout, history=history)
    memory.put(past)
    return results


def _join(
    x: jax.Array, mask: Any, fill: ArrayLike, past: Any, *, layout: Layout, history: int
) -> tuple[tuple[jax.Array, jax.Array, jax.Array], Past]:
    axis, frames = layout.axes[0], layout.spatial[0]
    item_axes = range(len(layout.batch), x.ndim)

    def extended(name: str, chunk: jax.Array) -> jax.Array:
        blank = lax.slice_in_dim(jnp.zeros_like(chunk), 0, 1, axis=axis)
        earlier = jnp.repeat(blank, history, axis) if past is None else past[name]
        return jnp.concatenate([earlier, chunk], axis)

    seen = jnp.zeros_like(x, jnp.int32).sum(tuple(item_axes)) if past is None else past["seen"]
    before = jnp.expand_dims(seen, item_axes)
    position = along(arange(history + frames), axis, x.ndim) - history
    # After the first chunk, the frames that are kept hold the fill themselves.
    signal = keep((before > 0) | (position >= 0), extended("frames", x), fill)
    valid = position >= -before
    past_now = {"frames": signal}
    if mask is not None:
        valid = past_now["valid"] = valid & extended("valid", mask)
    past_now = {k: lax.slice_in_dim(v, frames, None, axis=axis) for k, v in past_now.items()}
    past_now["seen"] = jnp.minimum(seen, MAX_INDEX - frames) + frames
    pixels = lax.slice_in_dim(jnp.ones_like(signal, bool), 0, 1, axis=layout.channel_axis)
    return (signal, pixels & valid, before), past_now
