"""A call of either convolution: read once, and run on whole arrays or on items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxpad._arrays.arguments import Sizes, as_array
from jaxpad._arrays.axes import add_along, keep
from jaxpad._arrays.dtypes import promote, read_dtype
from jaxpad._arrays.items import sizes_after, trimmed
from jaxpad._arrays.precision import read_precision
from jaxpad._ops.borders import inner, inner_sizes, surround
from jaxpad._ops.compiled import compiled
from jaxpad._ops.item_pad import refuse_poles
from jaxpad._ops.kernels import read_groups, read_kernel
from jaxpad._ops.sharding import is_split
from jaxpad._ops.sizes import read_sizes
from jaxpad._plan.arguments import Padding, integer
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, arg
from jaxpad._plan.items import ItemWindows
from jaxpad._plan.layout import Layout, read_layout
from jaxpad._plan.limits import check_elements
from jaxpad._plan.window import AxisPadding, Window, read_padding
from jaxpad._primitives.convolution import conv, conv_transpose
from jaxpad._primitives.tools import saveable


@dataclass(frozen=True)
class Call:
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    plan: Convolution
    paddings: tuple[AxisPadding, ...]
    upsamples: bool
    dtype: np.dtype

    @property
    def layout(self) -> Layout:
        return self.plan.layout(self.x.shape)

    def with_outputs_first(self) -> Call:
        """For a kernel that lay in memory as PyTorch's does, and so need not be turned."""
        if self.upsamples or self.plan.groups > 1:
            return self
        kernel = jnp.flip(
            self.kernel.mT, [a for a, w in enumerate(self.plan.windows) if w.size > 1]
        )
        return replace(self, kernel=kernel, plan=replace(self.plan, transpose_kernel=False))

    def run(self) -> jax.Array:
        return self._run(None, self.plan.windows)

    def run_within(self, coarse: Sequence[Any], fine: Sequence[Any]) -> jax.Array:
        """For items that all have these traced lengths. The borders must be constant."""
        shape = (*self.layout.batch, self.layout.rank)
        sizes = (jnp.broadcast_to(jnp.array(own, jnp.int32), shape) for own in (coarse, fine))
        return self._run(tuple(sizes), self.plan.windows)

    def run_on_items(self, sizes: Sizes) -> tuple[jax.Array, jax.Array]:
        self.layout.require_known("a ragged batch")
        refuse_poles(self.plan.windows)
        items = read_sizes(sizes, self.layout)
        given, windows = items.sizes, self.plan.windows
        if self.upsamples:
            # An item's output is shorter than the stored one by a stride for each missing input.
            missing = zip(windows, jnp.unstack(given, axis=-1))
            lengths = [jnp.maximum(w.length - (w.count - n) * w.stride, 0) for w, n in missing]
            coarse, fine = given, keep(given > 0, jnp.stack(lengths, -1))
            paddings: Any = [(max(w.before, 0), max(w.after, 0)) for w in windows]
        else:
            paddings = self.paddings
        regions = tuple(
            ItemWindows(replace(w, before=0, after=0), padding, ceil_mode=False, aligns=True)
            for w, padding in zip(windows, paddings)
        )
        if not self.upsamples:
            coarse, fine = sizes_after(given, regions), given
        y = items.spoil(self._run((coarse, fine), regions))
        return y, fine if self.upsamples else coarse

    def _run(self, sizes: Any, regions: tuple[Any, ...]) -> jax.Array:
        plan: Any = {"plan": self.plan, "upsamples": self.upsamples, "dtype": self.dtype}
        arrays = self.x, self.kernel, self.bias, sizes
        return _convolve(*arrays, layout=self.layout, regions=regions, **plan)


def read_factors(
    x: ArrayLike, kernel: ArrayLike, channels_first: bool
) -> tuple[jax.Array, jax.Array, Layout]:
    x, kernel = as_array("x", x), read_kernel("kernel", kernel)
    source = f"{arg('kernel')} {kernel.shape}"
    return x, kernel, read_layout(x.shape, kernel.ndim - 2, channels_first, source)


def read_call(
    x: jax.Array,
    kernel: jax.Array,
    layout: Layout,
    windows: tuple[Window, ...],
    padding: Padding,
    /,
    *,
    upsamples: bool,
    transposed: bool,
    bias: ArrayLike | None = None,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    **unknown: Any,
) -> Call:
    if unknown:
        raise ArgumentTypeError(f"there is no argument {next(iter(unknown))!r}")
    groups = integer("feature_group_count", feature_group_count, minimum=1)
    features = _output_channels(layout, kernel.shape, groups, upsamples, transposed)
    bias = None if bias is None else as_array("bias", bias)
    if bias is not None and bias.shape != (features,):
        raise ArgumentValueError(
            f"{arg('bias')} has shape {bias.shape} but needs ({features},), "
            "an entry per output channel"
        )
    plan = Convolution(windows, groups, transposed, read_precision(precision), is_split(x, layout))
    cause = (
        f"{arg('kernel')} {kernel.shape} with {arg('strides')} {tuple(w.stride for w in windows)}"
    )
    check_elements(cause, plan.grid_shape(x.shape, kernel.shape, upsamples))
    dtype = promote(x.dtype, kernel.dtype)
    if dtype == jnp.bool_:
        raise ArgumentTypeError(
            f"{arg('x')} and {arg('kernel')} are both bool; cast one to a number type"
        )
    if preferred_element_type is not None:
        dtype = read_dtype("preferred_element_type", preferred_element_type)
    return Call(x, kernel, bias, plan, read_padding(padding, layout.rank), upsamples, dtype)


def _output_channels(
    layout: Layout, shape: tuple[int, ...], groups: int, upsamples: bool, transposed: bool
) -> int:
    inputs, outputs, is_swapped = shape[-2] * groups, shape[-1], upsamples and transposed
    if is_swapped:
        inputs, outputs = outputs, inputs
    if inputs != layout.channels:
        if upsamples and shape[0] == layout.channels:
            advice = "it looks like a PyTorch weight, see kernel_from_torch"
        elif upsamples and outputs == layout.channels:
            advice = f"it would fit with transpose_kernel={not transposed}"
        else:
            axes = "out / groups, in" if is_swapped else "in / groups, out"
            advice = f"it must be (*window, {axes}), and {arg('feature_group_count')} is {groups}"
        raise layout.error(
            f"kernel {shape} does not fit {layout.channels} input channels; {advice}"
        )
    read_groups("feature_group_count", groups, shape[-1], f"kernel {shape}")
    return outputs


@compiled(mixes_channels=True)
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    sizes: tuple[jax.Array, jax.Array] | None,
    *,
    layout: Layout,
    regions: tuple[Any, ...],
    plan: Convolution,
    upsamples: bool,
    dtype: np.dtype,
) -> jax.Array:
    operands = promote(x.dtype, kernel.dtype, dtype)
    x, kernel = x.astype(operands), kernel.astype(operands)
    coarse, fine = sizes or (None, None)
    # The primitives read most borders themselves, but not the poles, nor an item's own.
    writes = (
        any(w.border.is_polar for w in plan.windows) if sizes is None else inner(regions) != regions
    )
    if writes:
        plan = replace(plan, windows=tuple(map(_over_border, plan.windows, regions)))
    both = sizes and jnp.stack([sizes[0], inner_sizes(sizes[1], regions)], -2)
    result = dtype if bias is None else promote(dtype, bias.dtype)
    is_fused = bias is not None and operands == dtype == result and not (writes and upsamples)
    fused = bias.astype(operands) if bias is not None and is_fused else None
    if upsamples:
        y = conv_transpose(x, kernel, both, fused, plan)
        y = surround(y, regions, fine, transposed=True) if writes else y
    else:
        y = conv(surround(x, regions, fine) if writes else x, kernel, both, fused, plan)
    y = saveable(y)
    if bias is None or is_fused:
        return y.astype(result)
    y = add_along(y.astype(result), bias, layout.channel_axis)
    return trimmed(y, fine if upsamples else coarse, layout.axes)


def _over_border(window: Window, regions: Window | ItemWindows) -> Window:
    if isinstance(regions, Window) or not regions.writes_border:
        return window.inner
    written = replace(window, length=regions.border.count, before=0, mode="constant")
    return written.with_count(window.count)
