"""`torch.nn.functional`'s padding, pooling, convolution and resampling.

Names, argument order and defaults are those of PyTorch 2.13. Every function also takes the
keyword `channels_first=True`.
"""

from jaxpad._plan.types import maybe_indexed as _maybe_indexed
from jaxpad.torchlike import (
    _adaptive_pool,
    _conv,
    _conv_transpose,
    _fractional_pool,
    _pool,
    _unpool,
)
from jaxpad.torchlike._conventions import at_rank as _at_rank
from jaxpad.torchlike._interpolate import interpolate
from jaxpad.torchlike._pad import pad
from jaxpad.torchlike._patches import fold, unfold
from jaxpad.torchlike._sample import affine_grid, grid_sample
from jaxpad.torchlike._shuffle import pixel_shuffle, pixel_unshuffle

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_with_indices",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "fold",
    "fractional_max_pool2d",
    "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
    "grid_sample",
    "interpolate",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool1d_with_indices",
    "max_pool2d",
    "max_pool2d_with_indices",
    "max_pool3d",
    "max_pool3d_with_indices",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "unfold",
]

max_pool1d = _maybe_indexed(_at_rank(_pool.max_pool, 1, "max_pool1d"))
max_pool2d = _maybe_indexed(_at_rank(_pool.max_pool, 2, "max_pool2d"))
max_pool3d = _maybe_indexed(_at_rank(_pool.max_pool, 3, "max_pool3d"))

max_pool1d_with_indices = _at_rank(_pool.max_pool_with_indices, 1, "max_pool1d_with_indices")
max_pool2d_with_indices = _at_rank(_pool.max_pool_with_indices, 2, "max_pool2d_with_indices")
max_pool3d_with_indices = _at_rank(_pool.max_pool_with_indices, 3, "max_pool3d_with_indices")

avg_pool1d = _at_rank(_pool.avg_pool_without_divisor, 1, "avg_pool1d")
avg_pool2d = _at_rank(_pool.avg_pool, 2, "avg_pool2d")
avg_pool3d = _at_rank(_pool.avg_pool, 3, "avg_pool3d")

lp_pool1d = _at_rank(_pool.lp_pool, 1, "lp_pool1d")
lp_pool2d = _at_rank(_pool.lp_pool, 2, "lp_pool2d")
lp_pool3d = _at_rank(_pool.lp_pool, 3, "lp_pool3d")

max_unpool1d = _at_rank(_unpool.max_unpool, 1, "max_unpool1d")
max_unpool2d = _at_rank(_unpool.max_unpool, 2, "max_unpool2d")
max_unpool3d = _at_rank(_unpool.max_unpool, 3, "max_unpool3d")

adaptive_avg_pool1d = _at_rank(_adaptive_pool.adaptive_avg_pool, 1, "adaptive_avg_pool1d")
adaptive_avg_pool2d = _at_rank(_adaptive_pool.adaptive_avg_pool, 2, "adaptive_avg_pool2d")
adaptive_avg_pool3d = _at_rank(_adaptive_pool.adaptive_avg_pool, 3, "adaptive_avg_pool3d")

adaptive_max_pool1d = _maybe_indexed(
    _at_rank(_adaptive_pool.adaptive_max_pool, 1, "adaptive_max_pool1d")
)
adaptive_max_pool2d = _maybe_indexed(
    _at_rank(_adaptive_pool.adaptive_max_pool, 2, "adaptive_max_pool2d")
)
adaptive_max_pool3d = _maybe_indexed(
    _at_rank(_adaptive_pool.adaptive_max_pool, 3, "adaptive_max_pool3d")
)

adaptive_max_pool1d_with_indices = _at_rank(
    _adaptive_pool.adaptive_max_pool_with_indices, 1, "adaptive_max_pool1d_with_indices"
)
adaptive_max_pool2d_with_indices = _at_rank(
    _adaptive_pool.adaptive_max_pool_with_indices, 2, "adaptive_max_pool2d_with_indices"
)
adaptive_max_pool3d_with_indices = _at_rank(
    _adaptive_pool.adaptive_max_pool_with_indices, 3, "adaptive_max_pool3d_with_indices"
)

fractional_max_pool2d = _maybe_indexed(
    _at_rank(_fractional_pool.fractional_max_pool, 2, "fractional_max_pool2d")
)
fractional_max_pool3d = _maybe_indexed(
    _at_rank(_fractional_pool.fractional_max_pool, 3, "fractional_max_pool3d")
)

fractional_max_pool2d_with_indices = _at_rank(
    _fractional_pool.fractional_max_pool_with_indices, 2, "fractional_max_pool2d_with_indices"
)
fractional_max_pool3d_with_indices = _at_rank(
    _fractional_pool.fractional_max_pool_with_indices, 3, "fractional_max_pool3d_with_indices"
)

conv1d = _at_rank(_conv.conv, 1, "conv1d")
conv2d = _at_rank(_conv.conv, 2, "conv2d")
conv3d = _at_rank(_conv.conv, 3, "conv3d")

conv_transpose1d = _at_rank(_conv_transpose.conv_transpose, 1, "conv_transpose1d")
conv_transpose2d = _at_rank(_conv_transpose.conv_transpose, 2, "conv_transpose2d")
conv_transpose3d = _at_rank(_conv_transpose.conv_transpose, 3, "conv_transpose3d")
