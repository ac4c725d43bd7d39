"""Sampling through `torchlike`, beside `map_coordinates` and PyTorch's `grid_sample`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch.nn.functional as F
from jax.scipy.ndimage import map_coordinates

from benchmarks.layers import Row, random
from jaxpad.torchlike import functional

# `spread` is how far the positions stray from an even lattice over the grid, which is 2 wide.
SPECS = [
    {"name": "photographs", "shape": [8, 256, 256, 3], "lattice": [256, 256], "spread": 0.02},
    {"name": "feature warp", "shape": [4, 64, 96, 64], "lattice": [64, 96], "spread": 0.05},
    {
        "name": "RAFT's lookup",
        "shape": [2852, 46, 62, 1],
        "lattice": [9, 9],
        "spread": 0.4,
        "is_a_window": True,
    },
    {"name": "volume", "shape": [1, 64, 64, 64, 2], "lattice": [64, 64, 64], "spread": 0.02},
    {
        "name": "deformable attention",
        "shape": [16, 50, 76, 32],
        "lattice": [3800, 4],
        "spread": 0.3,
    },
]


def build(
    name: str, shape: list[int], lattice: list[int], spread: float, is_a_window: bool = False
) -> Row:
    """A window's positions are a pixel apart, and stray together."""
    spans = [(n - 1) / (m - 1) if is_a_window else 1 for n, m in zip(lattice, shape[1:])]
    axes = (np.linspace(-span, span, n, dtype="f") for span, n in zip(spans, lattice))
    strays = [1] * len(lattice) if is_a_window else lattice
    grid = np.stack(np.meshgrid(*axes, indexing="ij")[::-1], -1)
    grid = grid + spread * random((shape[0], *strays, len(lattice)))

    def plain(x: jax.Array, grid: jax.Array) -> jax.Array:
        positions = (grid[..., ::-1] + 1) * (jnp.array(x.shape[1:-1]) - 1) / 2
        one = partial(map_coordinates, order=1)
        return jax.vmap(jax.vmap(one, (-1, None), -1))(x, list(jnp.unstack(positions, axis=-1)))

    ours = partial(functional.grid_sample, align_corners=True, channels_first=False)
    theirs = partial(F.grid_sample, align_corners=True)
    return Row(name, random(tuple(shape)), ours, plain, theirs, [grid], [grid], has_kernels=False)
