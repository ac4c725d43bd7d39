"""`torch.nn`'s layers that change a grid's size, as linen modules, without PyTorch.

Names, argument order and defaults are those of PyTorch 2.13. Every layer also takes the keyword
`channels_first=True`, and those without parameters need no `init` or `apply`.

>>> jaxpad.torchlike.MaxPool2d(3, stride=2, padding=1)(jnp.ones((1, 64, 112, 112))).shape
(1, 64, 56, 56)
"""

from jaxpad.torchlike import functional
from jaxpad.torchlike._adaptive_pool import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
)
from jaxpad.torchlike._conv import Conv1d, Conv2d, Conv3d
from jaxpad.torchlike._conv_transpose import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from jaxpad.torchlike._fractional_pool import FractionalMaxPool2d, FractionalMaxPool3d
from jaxpad.torchlike._interpolate import Upsample, UpsamplingBilinear2d, UpsamplingNearest2d
from jaxpad.torchlike._pad import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from jaxpad.torchlike._patches import Fold, Unfold
from jaxpad.torchlike._pool import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    LPPool1d,
    LPPool2d,
    LPPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from jaxpad.torchlike._shuffle import PixelShuffle, PixelUnshuffle
from jaxpad.torchlike._unpool import MaxUnpool1d, MaxUnpool2d, MaxUnpool3d

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Fold",
    "FractionalMaxPool2d",
    "FractionalMaxPool3d",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "Unfold",
    "Upsample",
    "UpsamplingBilinear2d",
    "UpsamplingNearest2d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "functional",
]
