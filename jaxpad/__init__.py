"""The layers that change a grid's size: padding, pooling, convolution, resizing and sampling.

These are the pure functions, which do not import Flax. The modules are in `jaxpad.linen` and
`jaxpad.nnx`; `jaxpad.torchlike`, `jaxpad.paddlelike` and `jaxpad.onnxlike` follow other libraries'
conventions.
"""

from jaxpad import initializers, ragged, streaming, tiling
from jaxpad._accelerate.function import accelerate
from jaxpad._native.library import cpu_kernels, explain_cpu_kernels, limit_cpu_kernels
from jaxpad._native.library import register_early as _register_early
from jaxpad._ops.adaptive_pool import (
    adaptive_avg_pool,
    adaptive_max_pool,
    adaptive_max_pool_with_indices,
)
from jaxpad._ops.avg_pool import avg_pool
from jaxpad._ops.conv import conv
from jaxpad._ops.conv_transpose import conv_transpose
from jaxpad._ops.fir import blur_pool, upfirdn
from jaxpad._ops.fractional_pool import fractional_max_pool, fractional_max_pool_with_indices
from jaxpad._ops.halo import halo_pad
from jaxpad._ops.kernels import kernel_from_torch, kernel_to_torch
from jaxpad._ops.lp_pool import lp_pool
from jaxpad._ops.max_pool import max_pool, max_pool_with_indices, min_pool
from jaxpad._ops.pad import pad, pad_to
from jaxpad._ops.patches import fold, unfold
from jaxpad._ops.resize import resize
from jaxpad._ops.roi_align import roi_align
from jaxpad._ops.sample import sample, warp, warp_affine
from jaxpad._ops.shuffle import depth_to_space, space_to_depth
from jaxpad._ops.unpool import max_unpool

__version__ = "0.5.0"

__all__ = [
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "adaptive_max_pool_with_indices",
    "avg_pool",
    "blur_pool",
    "conv",
    "conv_transpose",
    "cpu_kernels",
    "depth_to_space",
    "explain_cpu_kernels",
    "fold",
    "fractional_max_pool",
    "fractional_max_pool_with_indices",
    "halo_pad",
    "initializers",
    "kernel_from_torch",
    "kernel_to_torch",
    "limit_cpu_kernels",
    "lp_pool",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "min_pool",
    "pad",
    "pad_to",
    "ragged",
    "resize",
    "roi_align",
    "sample",
    "space_to_depth",
    "streaming",
    "tiling",
    "unfold",
    "upfirdn",
    "warp",
    "warp_affine",
]

_register_early()
