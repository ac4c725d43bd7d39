"""PyTorch's fractional max pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Generic, overload

import jax
from jax.typing import ArrayLike

import jaxpad
from jaxpad._arrays.arguments import as_array
from jaxpad._flax.module import next_key
from jaxpad._ops.fractional_pool import pool_at_samples
from jaxpad._plan.arguments import Ints, flag, per_axis, real
from jaxpad._plan.errors import ArgumentValueError
from jaxpad._plan.layout import Layout
from jaxpad._plan.types import Flag, Indexed, No, Yes
from jaxpad.torchlike._conventions import Layer, in_torch_words, read_input, sizes, unwrap


def fractional_max_pool(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: jax.Array | None = None,
    channels_first: bool = True,
) -> Any:
    """The windows are placed by `_random_samples`, or else at random by `key`."""
    x, layout = read_input(input, rank, channels_first)
    size = sizes("kernel_size", kernel_size, rank)
    if output_size is None:
        output_size = _scaled_size(output_ratio, layout)
    counts = sizes("output_size", output_size, rank)
    if _random_samples is not None:
        pooled = pool_at_samples(x, _read_samples(_random_samples, layout), layout, size, counts)
    elif key is not None:
        pooled = jaxpad.fractional_max_pool_with_indices(
            key, x, size, counts, channels_first=channels_first
        )
    else:
        raise ArgumentValueError(
            "JAX has no global random state; pass key=jax.random.key(...) or _random_samples"
        )
    return pooled if flag("return_indices", return_indices) else pooled[0]


def fractional_max_pool_with_indices(
    rank: int,
    input: ArrayLike,
    kernel_size: Ints,
    output_size: Ints | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: ArrayLike | None = None,
    *,
    key: jax.Array | None = None,
    channels_first: bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The maxima and their int32 indices, whatever `return_indices` says."""
    options = kernel_size, output_size, output_ratio, True, _random_samples
    return fractional_max_pool(rank, input, *options, key=key, channels_first=channels_first)


def _scaled_size(output_ratio: Any, layout: Layout) -> list[int]:
    if output_ratio is None:
        raise ArgumentValueError("output_size and output_ratio are both None; give one of them")
    entries = per_axis("output_ratio", unwrap(output_ratio), layout.rank)
    ratios = [real("output_ratio", entry) for entry in entries]
    if not all(ratio <= 1 <= ratio * length for ratio, length in zip(ratios, layout.spatial)):
        raise layout.error(
            f"output_ratio {output_ratio!r} must be at most 1, and leave at least one output"
        )
    return [int(length * ratio) for ratio, length in zip(ratios, layout.spatial)]


def _read_samples(value: ArrayLike, layout: Layout) -> jax.Array:
    samples = as_array("_random_samples", value)
    (items,) = layout.batch or (1,)
    expected = (items, layout.channels, layout.rank)
    if samples.shape[1:] != expected[1:] or samples.shape[0] < items:
        raise layout.error(f"_random_samples has shape {samples.shape} but needs {expected}")
    samples = samples[:items] if layout.batch else samples[0]
    # PyTorch orders them (W, H) in 2-D but (D, H, W) in 3-D.
    return samples[..., ::-1] if layout.rank == 2 else samples


class _FractionalMaxPool(Layer, Generic[Flag]):
    kernel_size: Ints
    output_size: Ints | None = None
    output_ratio: float | Sequence[float] | None = None
    return_indices: Flag = False  # type: ignore[assignment]
    _random_samples: ArrayLike | None = None
    _: KW_ONLY
    rng_collection: str = "dropout"

    @overload
    def __call__(
        self: _FractionalMaxPool[No],
        input: ArrayLike,
        *,
        key: jax.Array | None = None,
        rngs: Any = None,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self: _FractionalMaxPool[Yes],
        input: ArrayLike,
        *,
        key: jax.Array | None = None,
        rngs: Any = None,
    ) -> Indexed: ...
    @overload
    def __call__(
        self: _FractionalMaxPool[bool],
        input: ArrayLike,
        *,
        key: jax.Array | None = None,
        rngs: Any = None,
    ) -> jax.Array | Indexed: ...
    @in_torch_words
    def __call__(self, input: ArrayLike, *, key: jax.Array | None = None, rngs: Any = None) -> Any:
        if (self.output_size is None) == (self.output_ratio is None):
            raise ArgumentValueError(
                f"give exactly one of output_size and output_ratio; got {self.output_size!r} "
                f"and {self.output_ratio!r}"
            )
        if self._random_samples is None:
            key = next_key(self, self.rng_collection, key, rngs)
        return fractional_max_pool(self._rank, input, key=key, **self._arguments("rng_collection"))


class FractionalMaxPool2d(_FractionalMaxPool[Flag]):
    """`torch.nn.FractionalMaxPool2d`. It draws as `jaxpad.linen.FractionalMaxPool` does."""

    _rank = 2


class FractionalMaxPool3d(_FractionalMaxPool[Flag]):
    """`torch.nn.FractionalMaxPool3d`. It draws as `jaxpad.linen.FractionalMaxPool` does."""

    _rank = 3
