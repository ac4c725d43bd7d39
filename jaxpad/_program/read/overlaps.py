"""Recognises how `jax.scipy.signal.istft` adds overlapping frames, by a skew of a flat array.

It pads S rows of N frames to 2·N, and reads them back as rows of 2·N - 1. Row s is then s frames
later, as a pad would make it. Unlike the flat array, that pad is the same for every length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read.graph import Node, crops_the_end, scalar_behind


def with_pads(node: Node) -> tuple[Callable[[jax.Array], jax.Array], Node] | None:
    """For the crop of the rows' sum: a function that gives the same, and its operand."""
    chain = [node]
    for name in "slice", "reduce_sum", "reshape", "slice", "reshape", "pad":
        if chain[-1].name != name:
            return None
        chain.append(chain[-1].inputs[0])
    _, total, skewed, cropped, flat, padded, x = chain
    if len(x.shape) < 3 or is_symbolic(*x.shape) or scalar_behind(padded.inputs[1]) != 0:
        return None
    *batch, rows, frames, step = x.shape
    config, width = [(0, 0, 0)] * len(x.shape), (2 * frames - 1) * step
    config[-2] = 0, frames, 0
    is_a_skew = (
        list(padded.params["padding_config"]) == config
        and flat.shape == (*batch, rows * 2 * frames * step)
        and skewed.shape == (*batch, rows, width)
        and tuple(total.params["axes"]) == (len(batch),)
        and not any(each.params["dimensions"] for each in (flat, skewed))
        and all(map(crops_the_end, (cropped, node)))
    )
    if not is_a_skew or frames < rows or node.shape[-1] > (frames + rows - 1) * step:
        return None

    def overlapped(x: jax.Array) -> jax.Array:
        widths = ([*[(0, 0)] * len(batch), (s, rows - 1 - s), (0, 0)] for s in range(rows))
        terms = (jnp.pad(x[..., s, :, :], own) for s, own in enumerate(widths))
        y = functools.reduce(jnp.add, terms).reshape(*batch, -1)
        return lax.slice(y, (0,) * y.ndim, node.shape)

    return overlapped, x
