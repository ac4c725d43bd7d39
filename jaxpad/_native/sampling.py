"""Sampling, and its two gradients. Higher derivatives are left to the stock form."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpad._arrays.neighbours import in_pixels
from jaxpad._native import seam
from jaxpad._plan.limits import MAX_INDEX
from jaxpad._plan.sampling import FRAMES, METHODS, SampledAxis, Sampling

_LONGEST_AXIS = 2**22  # The kernel finds its indices in floats.


def sample(positions: Any, grid: Any, *directions: Any, plan: Sampling, result: Any) -> Any:
    return None if directions else _call("sample", "samples", plan, positions, grid, result)


def sample_spread(positions: Any, y: Any, *directions: Any, plan: Sampling, result: Any) -> Any:
    return None if directions else _call("sample_spread", "grid", plan, positions, result, y)


def sample_slopes(
    positions: Any, grid: Any, y: Any, *directions: Any, plan: Sampling, result: Any
) -> Any:
    return None if directions else _call("sample_slopes", "slopes", plan, positions, grid, y)


def _call(
    kernel: str, made: str, plan: Sampling, positions: Any, grid: Any, samples: Any
) -> jax.Array | None:
    """`made` names the buffer that is only a type."""
    layout = plan.layout(grid.shape)
    items, channels = math.prod(layout.batch), layout.channels
    is_served = layout.rank <= seam.RANK and positions.dtype == grid.dtype == np.float32
    is_small = seam.RANK * math.prod(layout.spatial) * channels < MAX_INDEX
    if not (is_served and is_small and max(layout.spatial) <= _LONGEST_AXIS):
        return None
    if plan.frame in ("corners", "edges") and (plan.method == "nearest" or 1 in layout.spatial):
        # A tie must round as it does in XLA, and an axis of length 1 has a rule of its own.
        if made == "slopes":
            return None
        positions = jnp.stack(in_pixels(positions, plan.lengths, plan.frame), -1)
        plan = replace(plan, frame="pixels")
    count = math.prod(positions.shape[plan.batch_ndim : -1])
    buffers = {
        "grid": seam.Buffer(grid, (items, *seam.per_axis(layout.spatial, 1).values(), channels)),
        "positions": seam.Buffer(positions, (items, 1, 1, count, layout.rank)),
        "samples": seam.Buffer(samples, (items, 1, 1, count, channels)),
    }
    result = buffers["positions"] if made == "slopes" else buffers.pop(made)
    axes = seam.per_axis(plan.axes, SampledAxis(1, "edge"))
    return seam.call(
        kernel,
        buffers,
        {made: result},
        method=METHODS.index(plan.method),
        axes={name: {"mode": a.mode, "is_picked": a.is_picked} for name, a in axes.items()},
        frame=FRAMES.index(plan.frame),
        cubic_bits=np.float32(plan.cubic_coefficient).view(np.int32),
        channels_first=plan.channels_first,
    )[0]
