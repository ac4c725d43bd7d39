"""PyTorch's transposed convolution for NNX."""

from typing import Any, ClassVar

import jax
from flax import nnx
from jax.typing import ArrayLike

from jaxpad import torchlike
from jaxpad._plan.arguments import Shape
from jaxpad.torchlike._conventions import in_torch_words


class _ConvTranspose(nnx.Module):
    _linen: ClassVar[Any]

    @in_torch_words
    def __init__(self, *args: Any, rngs: nnx.Rngs, **kwargs: Any) -> None:
        self.layer = self._linen(*args, **kwargs, parent=None)
        arrays = self.layer._parameters(lambda _, init, shape: init(rngs.params(), shape))
        self.weight = nnx.Param(arrays[0])
        self.bias = nnx.data(None if arrays[1] is None else nnx.Param(arrays[1]))

    @in_torch_words
    def __call__(self, input: ArrayLike, output_size: Shape | None = None) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        return self.layer._convolve(input, self.weight[...], bias, output_size)


class ConvTranspose1d(_ConvTranspose):
    """`torchlike.ConvTranspose1d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose1d


class ConvTranspose2d(_ConvTranspose):
    """`torchlike.ConvTranspose2d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose2d


class ConvTranspose3d(_ConvTranspose):
    """`torchlike.ConvTranspose3d`, with `rngs`. `nnx.update` loads PyTorch's `state_dict`."""

    _linen = torchlike.ConvTranspose3d
