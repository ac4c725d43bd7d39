"""How PyTorch spells ranks, inputs and sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

import jax
from jax.typing import ArrayLike

from jaxpad._arrays.arguments import as_array
from jaxpad._flax.module import Module
from jaxpad._plan.arguments import Ints, integers, is_sequence, on_host
from jaxpad._plan.errors import ArgumentValueError, named
from jaxpad._plan.layout import Layout, read_layout

P = ParamSpec("P")
R = TypeVar("R")

_SPELLINGS = {
    "x": "input",
    "kernel": "weight",
    "window_shape": "kernel_size",
    "strides": "stride",
    "window_dilation": "dilation",
    "kernel_dilation": "dilation",
    "feature_group_count": "groups",
    "scale": "scale_factor",
    "divisor": "divisor_override",
}


class Layer(Module):
    """A `torch.nn` layer. Each family has a base class, and its subclasses set the rank."""

    _: KW_ONLY
    channels_first: bool = True

    _rank: ClassVar[int]


def in_torch_words(function: Callable[P, R], name: str = "") -> Callable[P, R]:
    """Makes errors name the arguments as PyTorch does."""
    return named(function, name, **_SPELLINGS)


def at_rank(function: Callable[Concatenate[int, P], R], rank: int, name: str) -> Callable[P, R]:
    """The public function `name`, which is `function` with its first argument fixed."""
    public = in_torch_words(functools.partial(function, rank), name)
    public.__name__ = public.__qualname__ = name
    public.__module__ = "jaxpad.torchlike.functional"
    public.__doc__ = f"`torch.nn.functional.{name}`. {function.__doc__}"
    return public


def read_input(input: ArrayLike, rank: int, channels_first: bool) -> tuple[jax.Array, Layout]:
    x = as_array("input", input)
    if x.ndim not in (rank + 1, rank + 2):
        raise ArgumentValueError(
            f"input of shape {x.shape} needs {rank + 2} axes, or {rank + 1} without a batch; "
            "use the layer of the matching rank, or jax.vmap for more batch axes"
        )
    return x, read_layout(x.shape, rank, channels_first, "the layer")


def unwrap(value: Any) -> Any:
    """A one-element tuple stands for all axes."""
    return on_host(value)[0] if is_sequence(value) and len(value) == 1 else value


def sizes(name: str, value: Ints, rank: int, minimum: int = 1) -> tuple[int, ...]:
    return integers(name, unwrap(value), rank, minimum)


def window(rank: int, kernel_size: Ints, stride: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A pool's size and stride. Without a stride, the windows lie side by side."""
    if stride is None or (is_sequence(stride) and len(stride) == 0):
        stride = kernel_size
    return sizes("kernel_size", kernel_size, rank), sizes("stride", stride, rank)


def spatial_size(output_size: Any, layout: Layout) -> tuple[int, ...]:
    """`output_size` may be a whole shape, with batch and channel entries."""
    if is_sequence(output_size) and len(output_size) in (layout.rank + 1, layout.rank + 2):
        if len(output_size) < len(layout.shape):
            raise layout.error(
                f"output_size {output_size!r} needs {layout.rank} entries, or one for every axis"
            )
        output_size = [on_host(output_size)[axis] for axis in layout.axes]
    return integers("output_size", output_size, layout.rank)
