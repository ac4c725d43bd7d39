"""Calls a kernel. Everything that it is given has a name, which kernels/handlers.cc reads it by."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxpad._native import library
from jaxpad._plan.window import Window

AXES = ("depth", "height", "width")
RANK = len(AXES)
FLOATS = ("float32", "bfloat16")


class Buffer(NamedTuple):
    """An argument, or the type of a result, and the five axes that the kernel reads it by."""

    array: Any
    axes: Sequence[int]


def call(
    name: str, arguments: Mapping[str, Buffer], results: Mapping[str, Buffer], **fields: Any
) -> list[jax.Array]:
    """A field is an int, a string, or a mapping or a named tuple of those."""
    for kind, buffers in ("argument", arguments), ("result", results):
        for index, (key, buffer) in enumerate(buffers.items()):
            fields[key] = {kind: index, **outline(buffer)}
    types = [jax.ShapeDtypeStruct(b.array.shape, b.array.dtype) for b in results.values()]
    return send(name, [b.array for b in arguments.values()], types, _plain(fields))


def send(
    name: str, arrays: Sequence[Any], types: Sequence[Any], fields: Mapping[str, Any]
) -> list[jax.Array]:
    return list(jax.ffi.ffi_call(library.target(name), types)(*arrays, fields=_text(fields)))


def outline(buffer: Buffer) -> dict[str, int]:
    return dict(zip(("outer", *AXES, "inner"), buffer.axes))


def grid(array: Any, axes: Sequence[int]) -> Buffer:
    """As (outer, three spatial axes, inner), for neighbouring `axes` that count from the end."""
    shape = array.shape
    outer, inner = shape[: axes[0]], shape[len(shape) + axes[-1] + 1 :]
    spatial = (1,) * (RANK - len(axes)) + tuple(shape[axis] for axis in axes)
    return Buffer(array, (math.prod(outer), *spatial, math.prod(inner)))


def flat(array: Any) -> Buffer:
    return Buffer(array, (1, 1, 1, 1, math.prod(array.shape)))


def per_axis(entries: Sequence[Any], missing: Any) -> dict[str, Any]:
    """A lower rank gets `missing` for its leading axes."""
    return dict(zip(AXES, [*[missing] * (RANK - len(entries)), *entries]))


def windows(given: Sequence[Window]) -> dict[str, Any]:
    names = "size", "stride", "dilation", "before", "mode"
    return {
        axis: {name: getattr(w, name) for name in names}
        for axis, w in per_axis(given, Window(0, 1, 1)).items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping | tuple):
        items = value.items() if isinstance(value, Mapping) else value._asdict().items()  # type: ignore[attr-defined]
        return {key: _plain(entry) for key, entry in items}
    return value if isinstance(value, str) else int(value)


def _text(value: Any) -> str:
    """As kernels/fields.h reads it."""
    if isinstance(value, Mapping):
        return "".join(f"{key}({_text(entry)})" for key, entry in value.items())
    return str(value)
