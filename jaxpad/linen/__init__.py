"""The operations as Flax linen modules.

Those without parameters need no `init` or `apply`, so they work inside NNX and Equinox models
too. They take the `key` that `eqx.nn.Sequential` passes.
"""

from jaxpad.linen._conv import Conv
from jaxpad.linen._conv_transpose import ConvTranspose, StreamingConvTranspose
from jaxpad.linen._pad import CausalPad, HaloPad, Pad
from jaxpad.linen._pool import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    FractionalMaxPool,
    LPPool,
    MaxPool,
    MaxUnpool,
    MinPool,
)
from jaxpad.linen._resample import (
    BlurPool,
    DepthToSpace,
    Fold,
    PadTo,
    Resize,
    SpaceToDepth,
    Unfold,
    UpFirDn,
)
from jaxpad.linen._sample import RoiAlign, Sample, Warp, WarpAffine

__all__ = [
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BlurPool",
    "CausalPad",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "Fold",
    "FractionalMaxPool",
    "HaloPad",
    "LPPool",
    "MaxPool",
    "MaxUnpool",
    "MinPool",
    "Pad",
    "PadTo",
    "Resize",
    "RoiAlign",
    "Sample",
    "SpaceToDepth",
    "StreamingConvTranspose",
    "Unfold",
    "UpFirDn",
    "Warp",
    "WarpAffine",
]
