"""The three convolutions. Each call goes to the kernel that `blocking` expects to be fastest."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import add_along
from jaxpad._native import blocking, library, rates, seam
from jaxpad._native.steps import Steps
from jaxpad._plan.convolution import Convolution
from jaxpad._plan.lengths import ceil_div
from jaxpad._plan.window import Window

_LANES = {"baseline": 4, "avx2": 8, "avx512": 16}
_MOST_PHASES = 2**16
_FEWEST_FOR_MATRICES = 16  # Channels and columns. AMX pads both to 32.
FEWEST_PACKED = 2**11  # Fewer weights take no time to pack in each call.
_MOST_POINTS = 2**23  # Winograd's forms multiply the weights, and a program holds no more of those.


def conv_transpose(
    x: jax.Array,
    kernel: jax.Array,
    sizes: Any,
    bias: Any,
    plan: Convolution,
    epilogue: Steps | None = None,
) -> Any:
    if plan.inner != plan and epilogue and epilogue.steps:
        return None
    # A border is added onto stored results, which must be unrounded and without the bias.
    if plan.inner != plan and (bias is not None or x.dtype == jnp.bfloat16) and _suits(x, plan):
        y = conv_transpose(x.astype("float32"), kernel.astype("float32"), sizes, None, plan)
        if y is not None and bias is not None:
            y = add_along(y, bias, plan.layout(()).channel_axis)
        return y if y is None else y.astype(x.dtype)
    fine = jax.ShapeDtypeStruct(plan.grid_shape(x.shape, kernel.shape, is_fine=True), x.dtype)
    return _call("fine", x, fine, kernel, sizes, bias, plan, epilogue)


def conv(
    y: jax.Array,
    kernel: jax.Array,
    sizes: Any,
    bias: Any,
    plan: Convolution,
    epilogue: Steps | None = None,
) -> Any:
    coarse = jax.ShapeDtypeStruct(plan.grid_shape(y.shape, kernel.shape, is_fine=False), y.dtype)
    return _call("coarse", coarse, y, kernel, sizes, bias, plan, epilogue)


def conv_kernel_gradient(x: jax.Array, y: jax.Array, sizes: Any, _: None, plan: Convolution) -> Any:
    kernel = jax.ShapeDtypeStruct(plan.kernel_shape(x.shape, y.shape), x.dtype)
    return _call("kernel", x, y, kernel, sizes, None, plan)


def _call(
    made: str,
    coarse: Any,
    fine: Any,
    kernel: Any,
    sizes: Any,
    bias: Any,
    plan: Convolution,
    epilogue: Steps | None = None,
) -> jax.Array | None:
    """`made` names the one of the three that is only a type. A NumPy `kernel` is packed now."""
    if not _suits(coarse, plan):
        return None
    stacks, items = math.prod(kernel.shape[: plan.stacks]), math.prod(plan.layout(fine.shape).batch)
    windows, items = _simplified(plan, items, stacks)
    channels = plan.channels(kernel.shape)
    job = _describe(made, windows, items // stacks, stacks, channels, plan, coarse.dtype.name)
    is_fixed = isinstance(kernel, np.ndarray) and kernel.dtype == np.float32
    job = replace(job, is_packed=is_fixed and kernel.size >= FEWEST_PACKED)
    choice, epilogue = blocking.choose(job), epilogue if epilogue and epilogue.steps else None
    packs_points = choice and choice.kernel == "winograd" and job.is_packed
    if packs_points and math.prod(_packed_shape(job, choice)) > _MOST_POINTS:
        job = replace(job, is_packed=False)
        choice = blocking.choose(job)
    if choice is None or (epilogue and choice.kernel == "planes"):
        return None
    depth, height, width = (w.size for w in windows)
    buffers = {
        "coarse": seam.Buffer(coarse, (items, *(w.count for w in windows), channels[0])),
        "fine": seam.Buffer(fine, (items, *(w.length for w in windows), channels[1])),
        "kernel": seam.Buffer(kernel, (stacks * depth, height, width, *kernel.shape[-2:])),
    }
    fields = {
        "windows": seam.windows(windows),
        "groups": plan.groups,
        "stacks": stacks,
        "transpose_kernel": plan.transpose_kernel,
        "channels_first": plan.channels_first,
        "blocking": choice.blocking,
        "height_form": choice.forms[1],
        "width_form": choice.forms[2],
        **({} if made == "kernel" else {"upsamples": made == "fine"}),
    }
    if job.is_packed and choice.kernel in ("dense", "winograd"):
        buffers["packed"] = _packed(job, choice, buffers, fields)
        if choice.kernel == "dense":  # Winograd's forms leave some results to the direct sum.
            fields["kernel"] = seam.outline(buffers.pop("kernel"))
    if sizes is not None:
        missing = [(0, 0)] * (sizes.ndim - 1) + [(seam.RANK - len(plan.windows), 0)]
        buffers["sizes"] = seam.flat(jnp.pad(sizes, missing, constant_values=1))
    if bias is not None:
        buffers["bias"] = seam.flat(bias)
    if epilogue:
        buffers |= epilogue.buffers(after_a_convolution=True)
    result = buffers.pop(made)
    name = f"{choice.kernel}_gradient" if made == "kernel" else choice.kernel
    return seam.call(name, buffers, {made: result}, **fields)[0]


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """JAX computes at once and on the CPU, even while a program is being lowered."""
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def _packed_shape(job: blocking.Job, choice: Any) -> tuple[int, int]:
    """A row for each share of the weights, with room for the gaps that the kernels leave."""
    b, forms = choice.blocking, choice.forms
    shares = job.groups * ceil_div(job.columns, b.columns) * ceil_div(job.channels, b.channels)
    points = math.prod(form.outputs + form.taps - 1 for form in forms)
    chunks = math.prod(ceil_div(axis.size, form.taps) for axis, form in zip(job.axes, forms))
    vectors = chunks * b.channels * ceil_div(b.columns, job.lanes)
    vectors = vectors if choice.kernel == "dense" else points * (vectors + 1) + 1
    return job.stacks * shares, vectors * job.lanes


def _packed(
    job: blocking.Job, choice: blocking.Choice, buffers: dict[str, seam.Buffer], fields: Any
) -> seam.Buffer:
    shares, floats = shape = _packed_shape(job, choice)
    axes = shares, 1, 1, 1, floats
    rows = seam.Buffer(jax.ShapeDtypeStruct(shape, np.float32), axes)
    outlines = {name: seam.outline(buffers[name]) for name in ("coarse", "fine")}
    with on_the_host():
        arguments = {"kernel": buffers["kernel"]}
        (packed,) = seam.call(
            f"{choice.kernel}_pack", arguments, {"packed": rows}, **fields | outlines
        )
    return seam.Buffer(np.asarray(packed), axes)


def _suits(x: Any, plan: Convolution) -> bool:
    is_served = x.dtype.name in seam.FLOATS and len(plan.windows) <= seam.RANK
    widening = math.prod(
        max(w.span, w.padded_length) / w.length for w in plan.windows if w.inner != w
    )
    has_few_phases = math.prod(w.stride for w in plan.windows) <= _MOST_PHASES
    return is_served and has_few_phases and widening <= 64


def _simplified(plan: Convolution, items: int, stacks: int) -> tuple[list[Window], int]:
    """Three windows, and the number of items. Without neighbours, all pixels make one line."""
    windows = list(plan.windows)
    if not plan.is_ragged and all(
        (w.size, w.stride, w.before, w.after) == (1, 1, 0, 0) for w in windows
    ):
        merged = 1 if plan.channels_first else items // stacks
        windows = [Window(0, merged * math.prod(w.length for w in windows), 1)]
        items = items // merged
    return [*seam.per_axis(windows, Window(0, 1, 1)).values()], items


def _describe(
    made: str,
    windows: list[Window],
    items: int,
    stacks: int,
    channels: tuple[int, int],
    plan: Convolution,
    dtype: str,
) -> blocking.Job:
    def axis(w: Window) -> blocking.Axis:
        is_centred = w.is_centred or plan.was_centred
        down = blocking.Axis(w.count, w.size, w.dilation, w.stride, 1, w.extent, is_centred)
        blocks = ceil_div(max(w.inner.length, w.span * (w.inner != w)), w.stride)
        up = replace(
            down, blocks=blocks, step=1, stride=w.stride, reach=ceil_div(w.extent - 1, w.stride) + 1
        )
        return up if made == "fine" else down

    columns, sources = (n // plan.groups for n in channels[:: -1 if made == "fine" else 1])
    pairs = dtype == "bfloat16" and library.has_pair_products()
    fills_registers = min(columns, sources) >= _FEWEST_FOR_MATRICES
    return blocking.Job(
        axes=tuple(map(axis, windows)),
        items=items,
        stacks=stacks,
        groups=plan.groups,
        channels=sources,
        columns=columns,
        lanes=_LANES[library.cpu_kernels()],
        is_gradient=made == "kernel",
        is_exact=lax.Precision.HIGHEST in jax.tree.leaves(plan.precision),
        channels_first=plan.channels_first,
        columns_are_last=plan.transpose_kernel != (made == "fine"),
        pairs=pairs,
        rates=rates.BY_LEVEL[library.cpu_kernels()],
        matrix_unit=pairs and fills_registers and library.has_matrix_unit(),
    )
