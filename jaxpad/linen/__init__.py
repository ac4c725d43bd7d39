"""The operations as Flax linen modules.

Those without parameters need no `init` or `apply`, so they work inside NNX models too.
"""

from jaxpad.linen._conv_transpose import ConvTranspose, StreamingConvTranspose
from jaxpad.linen._pad import HaloPad, Pad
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

__all__ = [
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "ConvTranspose",
    "FractionalMaxPool",
    "HaloPad",
    "LPPool",
    "MaxPool",
    "MaxUnpool",
    "MinPool",
    "Pad",
    "StreamingConvTranspose",
]
