"""ONNX's operators that change a grid's size, without ONNX.

Each takes a node's inputs in order, and its attributes as keywords. An optional input may be None
or empty, and text may be bytes. Inputs that set a shape must be known when compiling.

>>> import jaxpad.onnxlike
>>> x = jnp.ones((1, 3, 7, 7))
>>> jaxpad.onnxlike.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad=b"SAME_UPPER").shape
(1, 3, 4, 4)
"""

from jaxpad.onnxlike._blocks import Col2Im, DepthToSpace, SpaceToDepth
from jaxpad.onnxlike._conv import Conv, ConvTranspose
from jaxpad.onnxlike._pad import Pad
from jaxpad.onnxlike._pool import (
    AveragePool,
    GlobalAveragePool,
    GlobalLpPool,
    GlobalMaxPool,
    LpPool,
    MaxPool,
    MaxUnpool,
)
from jaxpad.onnxlike._resize import Resize
from jaxpad.onnxlike._sample import AffineGrid, GridSample, RoiAlign

__all__ = [
    "AffineGrid",
    "AveragePool",
    "Col2Im",
    "Conv",
    "ConvTranspose",
    "DepthToSpace",
    "GlobalAveragePool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GridSample",
    "LpPool",
    "MaxPool",
    "MaxUnpool",
    "Pad",
    "Resize",
    "RoiAlign",
    "SpaceToDepth",
]
