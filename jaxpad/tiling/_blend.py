"""The weighted mean of a function over overlapping patches, each of which it sees alone."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpad._arrays.axes import along, varying_over
from jaxpad._arrays.dtypes import accumulator, inexact
from jaxpad._plan.arguments import choice, per_axis, real
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError, named
from jaxpad._plan.layout import with_lengths
from jaxpad._program.meshes import with_marks_of
from jaxpad._program.read.calls import constants_in
from jaxpad.tiling import _grids
from jaxpad.tiling._boxes import Boxes, Indices, Row
from jaxpad.tiling._devices import Operand, Program, read_devices, run_tiles
from jaxpad.tiling._grids import slices

# These are MONAI's: the Gaussian's deviation as a share of the patch, and the least weight.
_DEVIATION, _LEAST_WEIGHT = 0.125, 1e-3


@named
def blend(
    f: Callable[[Any], Any],
    x: Any,
    patch: SupportsIndex | Sequence[SupportsIndex | None] | np.ndarray,
    *,
    overlap: float | Sequence[float] = 0.5,
    weights: Literal["gaussian", "constant"] | str = "gaussian",
    devices: Sequence[Any] | None = None,
    out: Any = None,
    progress: Callable[[Any], Iterable[Any]] | None = None,
    channels_first: bool = False,
) -> Any:
    """`f` of each patch alone, averaged where patches overlap, as MONAI's sliding window gives it.

    This is for a model that was trained on patches. It is not `f(x)`, which `apply` gives.

    >>> centre = lambda x: x - x.mean(1, keepdims=True)
    >>> jaxpad.tiling.blend(centre, jnp.arange(4.0).reshape(1, 4, 1), (2,), overlap=0).ravel()
    Array([-0.5,  0.5, -0.5,  0.5], dtype=float32)

    Args:
        f: A JAX function of one patch. It returns a grid in the same layout, or a tree of them,
            at any scale. Integers are averaged as floats.
        x: An array of shape (*batch, *spatial, channels). If it is smaller than a patch, it is
            padded with zeros on both sides. A Dask array gives a lazy one, as in `apply`.
        patch: The length of a patch on each spatial axis. None keeps an axis whole.
        overlap: The share of a patch that its neighbour covers, from 0 to below 1.
        weights: "gaussian" trusts the middle of a patch more than its edges; "constant" does not.
        devices, out, progress, channels_first: As in `apply`.
    """
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function of one array, got {type(f).__name__}")
    grids, structure = _grids.read_grids(x)
    if structure.num_nodes > 1:
        raise ArgumentValueError("x must be one array; join several along their channels")
    (x,), is_gaussian = grids, choice("weights", weights, ("gaussian", "constant")) == "gaussian"
    lengths = _grids.read_lengths("patch", patch, x, channels_first)
    shares = [real("overlap", share) for share in per_axis("overlap", overlap, len(lengths))]
    if not all(0 <= share < 1 for share in shares):
        raise ArgumentValueError(f"overlap must be from 0 to below 1, got {overlap!r}")
    axes = [_Patches(d, x.shape[d], n, share) for (d, n), share in zip(lengths.items(), shares)]
    shape = with_lengths(x.shape, lengths.items())
    workers, counts = read_devices(devices), [len(axis.starts) for axis in axes]
    rows = {
        a.dim: Row.of_spans(n, a.starts - a.before, a.patch, a.length) for n, a in enumerate(axes)
    }
    patches = Boxes(tuple(x.shape), shape, _grids.type_of(x).dtype, rows)
    trace = jax.make_jaxpr(lambda _, patch: with_marks_of(x, f)(patch), return_shape=True)
    traced, patch_types = trace(
        jax.ShapeDtypeStruct((len(axes),), np.int32), jax.ShapeDtypeStruct(shape, patches.dtype)
    )
    blends = [_Blend(t, axes, len(shape), is_gaussian) for t in jax.tree.leaves(patch_types)]
    types = jax.tree.unflatten(jax.tree.structure(patch_types), [b.type for b in blends])

    if _grids.is_tracing(x, *traced.consts):
        _grids.refuse_when_traced(out=out, devices=devices)
        results = _in_a_scan(f, _grids.as_traced(x), axes, blends)
        return jax.tree.unflatten(jax.tree.structure(types), results)
    if _grids.is_lazy(grids, out):
        _grids.refuse_when_lazy(devices=devices, progress=progress)
        results = _lazily(Program(traced), counts, Operand(x, patches), blends)
        return jax.tree.unflatten(jax.tree.structure(types), results)
    targets = _grids.targets_for(out, types, grids, constants_in(traced))
    ticks = iter((progress or iter)(range(math.prod(counts))))
    run_tiles(
        Program(traced), counts, [Operand(x, patches)], _adder(blends, targets), workers, ticks
    )
    next(ticks, None)
    if out is None:
        targets = [np.asarray(target, b.dtype) for target, b in zip(targets, blends)]
    return _grids.result_of(out, targets, types)


@dataclass(frozen=True)
class _Patches:
    """Those along one axis."""

    dim: int
    length: int
    patch: int
    overlap: float

    @property
    def before(self) -> int:
        """The zeros before a short input."""
        return max(self.patch - self.length, 0) // 2

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The last patch slides inward."""
        last = max(self.length - self.patch, 0)
        return np.append(np.arange(0, last, max(int(self.patch * (1 - self.overlap)), 1)), last)


class _Blend:
    """Where the patches of one result lie, and how much each of their positions counts."""

    def __init__(self, patch: Any, axes: list[_Patches], ndim: int, is_gaussian: bool) -> None:
        if patch.ndim != ndim:
            raise ArgumentValueError(
                f"f gives a result of shape {patch.shape}, but it needs the {ndim} axes of x"
            )
        self.dims, self.sizes = [a.dim for a in axes], [patch.shape[a.dim] for a in axes]
        self.starts, lengths, weights = [], [], np.ones((1,) * ndim, np.float32)
        for axis, size in zip(axes, self.sizes):
            scale = size / axis.patch
            self.starts.append((axis.starts * scale).astype(int) - round(axis.before * scale))
            lengths.append((axis.dim, int(axis.length * scale)))
            nearest = ((np.arange(size) + 0.5) / scale).astype(int)
            distances = (nearest - (axis.patch - 1) / 2) / (_DEVIATION * axis.patch)
            bell = np.exp(-(distances**2) / 2) if is_gaussian else np.ones(size)
            weights = weights * along(bell.astype(np.float32), axis.dim, ndim)
        self.weights = np.maximum(weights, _LEAST_WEIGHT)
        self.dtype = inexact(patch.dtype)
        self.type = jax.ShapeDtypeStruct(
            with_lengths(patch.shape, lengths), accumulator(self.dtype)
        )

    @property
    def boxes(self) -> Boxes:
        shape, each = self.type.shape, enumerate(zip(self.dims, self.starts, self.sizes))
        rows = {dim: Row.of_spans(n, starts, size, shape[dim]) for n, (dim, starts, size) in each}
        return Boxes(shape, with_lengths(shape, zip(self.dims, self.sizes)), self.type.dtype, rows)

    def term(self, indices: Indices, y: np.ndarray) -> np.ndarray:
        return np.asarray(y, self.type.dtype) * self._shares(indices)

    def _shares(self, indices: Sequence[int]) -> np.ndarray:
        """A patch's weights, over the sum of those of all the patches that cover each position."""
        ndim, total = self.weights.ndim, np.zeros_like(self.weights)
        distances = [starts - starts[index] for starts, index in zip(self.starts, indices)]
        near = [own[abs(own) < size] for own, size in zip(distances, self.sizes)]
        for offsets in itertools.product(*near):
            each = list(zip(self.dims, offsets, self.sizes))
            ours = slices(ndim, [(dim, max(d, 0), n - abs(d)) for dim, d, n in each])
            theirs = slices(ndim, [(dim, max(-d, 0), n - abs(d)) for dim, d, n in each])
            total[ours] += self.weights[theirs]
        return self.weights / total


def _adder(blends: list[_Blend], targets: list[Any]) -> Callable[[Indices, list[np.ndarray]], None]:
    """It clears the targets first, a patch at a time, as they may be on disk."""
    all_boxes = [own.boxes for own in blends]
    for target, own in zip(targets, blends):
        corners = (range(0, target.shape[dim], size) for dim, size in zip(own.dims, own.sizes))
        for corner in itertools.product(*corners):
            target[slices(len(target.shape), zip(own.dims, corner, own.sizes))] = 0

    def add(indices: Indices, results: list[np.ndarray]) -> None:
        for target, y, own, boxes in zip(targets, results, blends, all_boxes):
            for box, there in boxes.of(indices):
                target[there] = target[there] + own.term(indices, y)[box]

    return add


def _lazily(program: Program, counts: list[int], x: Operand, blends: list[_Blend]) -> list[Any]:
    from jaxpad.tiling._dask import layers

    weigh = functools.partial(_terms, blends)
    terms = layers.tile_layer(layers.sent([program]), 0, counts, [x], weigh)
    return [
        layers.collected(terms, len(counts), place, own.boxes, adds=True).astype(own.dtype)
        for place, own in enumerate(blends)
    ]


def _terms(blends: list[_Blend], indices: Indices, results: list[np.ndarray]) -> list[np.ndarray]:
    return [own.term(indices, y) for own, y in zip(blends, results)]


def _in_a_scan(f: Any, x: jax.Array, axes: list[_Patches], blends: list[_Blend]) -> list[jax.Array]:
    dims, counts = tuple(axis.dim for axis in axes), [len(axis.starts) for axis in axes]
    widths = [(0, 0)] * x.ndim
    for axis in axes:
        widths[axis.dim] = axis.before, max(axis.patch - axis.length, 0) - axis.before
    x, shape = jnp.pad(x, widths), with_lengths(x.shape, [(a.dim, a.patch) for a in axes])

    def corner_of(all_starts: list[np.ndarray], number: jax.Array) -> jax.Array:
        pairs = zip(all_starts, jnp.unravel_index(number, counts))
        return jnp.stack([jnp.asarray(s - s[0], jnp.int32)[index] for s, index in pairs])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run(number: jax.Array) -> list[jax.Array]:
        numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), dims)
        corner = corner_of([axis.starts for axis in axes], number)
        return jax.tree.leaves(f(lax.gather(x, corner, numbers, shape, mode="promise_in_bounds")))

    def step(sums: list[Any], number: jax.Array) -> tuple[list[Any], None]:
        numbers, added = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), dims), []
        for (total, weight), y, own in zip(sums, run(number), blends):
            corner, weights = corner_of(own.starts, number), jnp.asarray(own.weights, total.dtype)
            total = lax.scatter_add(total, corner, y.astype(total.dtype) * weights, numbers)
            added.append((total, lax.scatter_add(weight, corner, weights, numbers)))
        return added, None

    def blank(own: _Blend, y: Any) -> tuple[jax.Array, ...]:
        """On a mesh, it is split as `y` is."""
        covered = [(d, np.ptp(s) + n) for d, s, n in zip(dims, own.starts, own.sizes)]
        total, weight = (with_lengths(s, covered) for s in (own.type.shape, own.weights.shape))
        zeros = jnp.zeros(total, own.type.dtype, out_sharding=y.sharding)
        return varying_over(zeros, y.manual_axis_type.varying), jnp.zeros(weight, own.type.dtype)

    blanks = list(map(blank, blends, jax.make_jaxpr(run)(np.int32(0)).out_avals))
    sums = lax.scan(step, blanks, jnp.arange(math.prod(counts), dtype="int32"))[0]
    results = []
    for (total, weight), own in zip(sums, blends):
        box = [(dim, -starts[0], own.type.shape[dim]) for dim, starts in zip(dims, own.starts)]
        results.append((total / weight)[slices(x.ndim, box)].astype(own.dtype))
    return results
