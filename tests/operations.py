"""One call of every operation, for the tests that all of them must pass.

Each is a function of an input (*batch, 6, 5, 4) and a kernel (3, 3, 4, 4), which most ignore.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxpad
from jaxpad import ragged, streaming
from jaxpad.torchlike import functional
from tests.support import normal

# Distinct and well apart, so that finite differences and rounding never change a maximum.
X = (np.random.default_rng(0).permutation(480).reshape(4, 6, 5, 4) / 64 - 3.75).astype(np.float32)
X[X == 0] = 3.75
KERNEL = normal((3, 3, 4, 4)) / 4


def _valid(x):
    return jax.lax.stop_gradient(x)[..., 0] > -2


def _sizes(x):
    return jnp.where(x[..., :2].max((-3, -2)) > 3, 4, 3)


def _ragged_pad(x, _):
    sizes = _sizes(x)
    return jaxpad.pad(x, (2, 1), mode="reflect", sizes=sizes)


def _ragged_pools(x, _):
    sizes = _sizes(x)
    x, sizes = ragged.max_pool(x, sizes, (3, 2), (2, 1), "SAME")
    return ragged.adaptive_avg_pool(*ragged.avg_pool(x, sizes, (2, 2), 1, 1), (2, 1))[0]


def _ragged_convolutions(x, kernel):
    x, sizes = ragged.conv(x, _sizes(x), kernel, (1, 2), bias=kernel[0, 0, 0])
    return ragged.conv_transpose(x / 4, sizes, np.full((2, 2, 4, 4), 0.5, x.dtype), 2)[0]


def _unpool(x, _):
    return jaxpad.max_unpool(*jaxpad.max_pool_with_indices(x, (3, 2), 2, 1), x.shape[-3:-1])


def _stream(x, kernel):
    carry = streaming.initial_carry(kernel[0], x.shape[:-2], stride=2)
    carry, _ = streaming.conv_transpose(carry, x, kernel[0], stride=2)
    return streaming.conv_transpose(carry, x, kernel[0], stride=2)[1]


def _unfold_and_fold(x, _):
    return jaxpad.fold(jaxpad.unfold(x, (3, 2), 2, "SAME") / 2, x.shape[-3:-1], 2, "SAME")


def _channels_first_pool(x, _):
    return jaxpad.max_pool(x, (3, 3), 2, 1, channels_first=True)


def _nudged(coordinates, x):
    """They depend on `x`, but stay clear of the whole positions, where a slope jumps."""
    wide = x if x.dtype == np.float64 else x.astype(np.float32)
    return jnp.broadcast_to(jnp.asarray(coordinates, wide.dtype), x.shape) + jnp.sin(wide) / 128


def _flow(x):
    return _nudged([-1.25, 0.5], x[..., :2])


def _roi_align(x, _):
    boxes = _nudged([[0.25, -0.75], [5.25, 2.75]], x.mean((-3, -2)).reshape(*x.shape[:-3], 1, 2, 2))
    return jaxpad.roi_align(x, boxes, (1, 2))[..., 0, :, :]


OPERATIONS = {
    "constant pad": lambda x, k: jaxpad.pad(x, [(1, 2), (-1, 1)], value=k[0, 0, 0, 0]),
    "edge pad": lambda x, _: jaxpad.pad(x, (2, 1), mode="edge"),
    "mixed pad": lambda x, _: jaxpad.pad(x, [(7, -1), 2], mode=("reflect", "wrap")),
    "ragged pad": _ragged_pad,
    "ragged pools": _ragged_pools,
    "pole pad": lambda x, _: jaxpad.pad(
        jaxpad.pad_to(x, multiple=(1, 2)), (2, 1), mode="pole_reflect"
    ),
    "max pool": _channels_first_pool,
    "min pool": lambda x, _: jaxpad.min_pool(x, (2, 2), 2, window_dilation=2, ceil_mode=True),
    "masked max pool": lambda x, _: jaxpad.max_pool(x, (2, 2), 2, mask=_valid(x)),
    "avg pool": lambda x, _: jaxpad.avg_pool(x, (4, 3), 2, "SAME", count_include_pad=False),
    "masked avg pool": lambda x, _: jaxpad.avg_pool(x, (2, 2), 1, "CAUSAL", mask=_valid(x)),
    "lp pool": lambda x, _: jaxpad.lp_pool(x, (2, 2), 2, p=3),
    "torchlike lp pool": lambda x, _: functional.lp_pool2d(x, 2, 2),
    "unpool": _unpool,
    "adaptive avg pool": lambda x, _: jaxpad.adaptive_avg_pool(x, (4, 1)),
    "adaptive max pool": lambda x, _: jaxpad.adaptive_max_pool(x, (4, None)),
    "fractional pool": lambda x, _: jaxpad.fractional_max_pool(jax.random.key(0), x, (2, 2), 3),
    "conv": lambda x, k: jaxpad.conv(x, k, (2, 1), bias=k[0, 0, 0]),
    "bordered conv": lambda x, k: jaxpad.conv(
        x, k[:, :, :2], mode=("reflect", "wrap"), feature_group_count=2, kernel_dilation=(1, 2)
    ),
    "ragged conv": _ragged_convolutions,
    "conv transpose": lambda x, k: jaxpad.conv_transpose(x, k, 2, bias=k[0, 0, 0]),
    "grouped conv transpose": lambda x, k: jaxpad.conv_transpose(
        x, k[:, :, :2], 1, "CIRCULAR", feature_group_count=2
    ),
    "depthwise conv transpose": lambda x, k: jaxpad.conv_transpose(
        x, k[:, :, :1], 2, 1, feature_group_count=4
    ),
    "stream": _stream,
    "circular pool": lambda x, _: jaxpad.max_pool(x, (3, 3), 1, ("SAME", "CIRCULAR")),
    "global max pool": lambda x, _: jaxpad.adaptive_max_pool(x, (1, 1)),
    "nearest resize": lambda x, _: jaxpad.resize(x, scale=(2, 2), method="nearest"),
    "cubic resize": lambda x, _: jaxpad.resize(x, (4, 8), method="cubic", antialias=True),
    "ragged resize": lambda x, _: ragged.resize(
        x, _sizes(x), (2, 5), origins=4 - _sizes(x), antialias=True
    )[0],
    "wrapped resize": lambda x, _: jaxpad.resize(x, (9, 4), mode=("edge", "wrap")),
    "warp": lambda x, k: jaxpad.warp(x, _flow(x), mode=("constant", "wrap"), value=k[0, 0, 0, 0]),
    "affine warp": lambda x, k: jaxpad.warp_affine(
        x, _nudged([[0.75, 0.5, -1.125], [-0.25, 1, 0.375]], k[0, 0, :2, :3]), method="cubic"
    ),
    "roi align": _roi_align,
    "depth to space": lambda x, _: jaxpad.depth_to_space(x, (2, 2), order="crd"),
    "space to depth": lambda x, _: jaxpad.space_to_depth(jaxpad.pad_to(x, multiple=(2, 2)), (2, 2)),
    "unfold and fold": _unfold_and_fold,
    "upfirdn": lambda x, _: jaxpad.upfirdn(x, [[0.25, 0.75, 0.5]] * 2, up=2, padding=1),
    "blur pool": lambda x, _: jaxpad.blur_pool(x, (3, 3)),
}
