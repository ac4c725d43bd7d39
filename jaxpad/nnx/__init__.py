"""The modules with parameters or state, for Flax NNX. For the others, use `jaxpad.linen`'s."""

from importlib.metadata import version as _version

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"jaxpad.nnx needs flax.nnx, which Flax {_version('flax')} cannot import beside JAX "
        f"{_version('jax')}. Install jaxpad with its extra 'nnx', as in pip install '.[nnx]', for "
        "versions that work together."
    ) from error

from jaxpad.nnx._conv import Conv
from jaxpad.nnx._conv_transpose import ConvTranspose
from jaxpad.nnx._stream import Stream, StreamState
from jaxpad.nnx._torchlike import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)

__all__ = [
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Stream",
    "StreamState",
]
