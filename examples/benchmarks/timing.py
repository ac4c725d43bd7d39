"""Checks that the versions of a row agree, and times them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from benchmarks.layers import Function, Row, random
from jaxpad import limit_cpu_kernels

ROUNDS, SECONDS_PER_ROUND, WARM_UP_SECONDS = 7, 0.03, 0.02
_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


@dataclass
class Version:
    """The output and gradients come back as float32 arrays, channels last, for comparison."""

    forward: Callable[[], Any]
    both: Callable[[], Any]
    results: list[np.ndarray]
    compile_seconds: float = 0
    temporary_bytes: int = 0


@dataclass
class Timing:
    forward: float
    both: float
    compile_seconds: float
    temporary_bytes: int


@dataclass
class Result:
    name: str
    jaxpad: Timing
    plain: Timing | None
    torch: Timing
    without_kernels: Timing | None
    operand_bytes: int  # The input, the output and the parameters.


def measure(row: Row, without_kernels: bool = False) -> Result:
    x, cotangent = operands_of(row)
    versions = {"jaxpad": in_jax(row, row.jaxpad, x, cotangent)}
    if row.plain:
        versions["plain"] = in_jax(row, row.plain, x, cotangent)
    if without_kernels:
        with limit_cpu_kernels("jax"):
            versions["stock"] = in_jax(row, row.jaxpad, x, cotangent)
    for layout in torch_layouts(x.ndim):
        versions[str(layout)] = in_torch(row, layout, cotangent)
    for name, version in versions.items():
        if not (name == "plain" and row.plain_differs):
            check(f"{row.name}: jaxpad and {name}", versions["jaxpad"], version, row)

    forward = median_seconds([version.forward for version in versions.values()])
    both = median_seconds([version.both for version in versions.values()])
    timings = {
        name: Timing(forward[i], both[i], version.compile_seconds, version.temporary_bytes)
        for i, (name, version) in enumerate(versions.items())
    }
    ours, plain, stock = (
        timings.pop("jaxpad"),
        timings.pop("plain", None),
        timings.pop("stock", None),
    )
    fastest = Timing(
        min(t.forward for t in timings.values()), min(t.both for t in timings.values()), 0, 0
    )
    size = sum(array.nbytes for array in jax.tree.leaves((x, cotangent, row.parameters)))
    return Result(row.name, ours, plain, fastest, stock, size)


def _copy(*arrays: jax.Array) -> Callable[[], Any]:
    """Reads and writes as many bytes as `arrays` hold, on all threads."""
    source = torch.ones(sum(a.nbytes for a in arrays) // 4, device=_DEVICE)
    target = torch.empty_like(source)
    return lambda: (torch.neg(source, out=target), torch.get_device_module(_DEVICE).synchronize())


def growth(*rows: Row) -> np.ndarray:
    """Each later row against the first: its time, that of a bare copy, and its temporaries."""
    calls: list[Callable[[], Any]] = []
    temporaries = []
    for row in rows:
        operands = operands_of(row)
        version = in_jax(row, row.jaxpad, *operands)
        calls += [version.both, _copy(*operands)]
        temporaries.append(version.temporary_bytes or np.nan)
    costs = np.column_stack([np.array(median_seconds(calls)).reshape(-1, 2), np.array(temporaries)])
    return costs[1:] / costs[0]


def operands_of(row: Row) -> tuple[jax.Array, jax.Array]:
    """The input and a cotangent."""
    x = jnp.moveaxis(row.x, -1, 1) if row.channels_first else row.x
    output = jax.eval_shape(row.jaxpad, x, *row.parameters)
    return x, random(output.shape, output.dtype)


def wait_for(function: Function, *arguments: Any) -> Any:
    return jax.block_until_ready(function(*arguments))


def in_jax(row: Row, function: Function, x: jax.Array, cotangent: jax.Array) -> Version:
    def with_gradients(cotangent: jax.Array, *arrays: Any) -> Any:
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(cotangent)

    def step(state: Any, target: jax.Array, x: jax.Array, variables: Any) -> Any:
        gradients = jax.grad(lambda v: jnp.mean((function(x, v) - target) ** 2))(variables)
        updates, state = optax.adam(1e-4).update(gradients, state)
        return optax.apply_updates(variables, updates), state

    arrays = (x, *row.parameters)
    arguments: Any = (cotangent, *arrays)
    if row.trains:
        arguments = (optax.adam(1e-4).init(*row.parameters), *arguments)
    start = time.perf_counter()
    both = jax.jit(step if row.trains else with_gradients).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    forward = jax.jit(function).lower(*arrays).compile()

    y, dx, *others = (jax.jit(with_gradients) if row.trains else both)(cotangent, *arrays)
    results = [np.moveaxis(_host(a), 1 if row.channels_first else -1, -1) for a in (y, dx)]
    memory: Any = both.memory_analysis()
    return Version(
        partial(wait_for, forward, *arrays),
        partial(wait_for, both, *arguments),
        [*results, _sorted_entries(jax.tree.leaves(others))],
        compile_seconds,
        memory.temp_size_in_bytes,
    )


def torch_layouts(ndim: int) -> list[torch.memory_format]:
    channels_last = {4: [torch.channels_last], 5: [torch.channels_last_3d]}
    return [torch.contiguous_format, *channels_last.get(ndim, [])]


def tensor(array: jax.Array, grid_ndim: int, layout: torch.memory_format) -> torch.Tensor:
    result = torch.tensor(_host(array), dtype=getattr(torch, array.dtype.name), device=_DEVICE)
    return result.contiguous(memory_format=layout) if array.ndim == grid_ndim else result


def in_torch(row: Row, layout: torch.memory_format, cotangent: jax.Array) -> Version:
    of_parameters = layout if row.has_kernels else torch.contiguous_format
    tensors = [tensor(jnp.moveaxis(row.x, -1, 1), row.x.ndim, layout)]
    tensors += [tensor(array, row.x.ndim, of_parameters) for array in row.torch_parameters]
    tensors = [each.requires_grad_() for each in tensors]
    cotangent = cotangent if row.channels_first else jnp.moveaxis(cotangent, -1, 1)
    target = tensor(cotangent, row.x.ndim, layout)
    optimizer = torch.optim.Adam(tensors[1:], 1e-4, fused=True) if row.trains else None

    def forward() -> None:
        with torch.no_grad():
            row.torch(*tensors)
        torch.get_device_module(_DEVICE).synchronize()

    def both() -> None:
        if optimizer:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(
                row.torch(tensors[0].detach(), *tensors[1:]), target
            ).backward()
            optimizer.step()
        else:
            torch.autograd.grad(row.torch(*tensors), tensors, target)
        torch.get_device_module(_DEVICE).synchronize()

    output = row.torch(*tensors)
    y, dx, *others = (
        t.detach().float().cpu() for t in (output, *torch.autograd.grad(output, tensors, target))
    )
    results = [t.movedim(1, -1).numpy() for t in (y, dx)]
    return Version(forward, both, [*results, _sorted_entries(others)])


def _host(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float32, copy=False)


def _sorted_entries(gradients: list[Any]) -> np.ndarray:
    """Sorting lets parameter gradients be compared whatever their layout."""
    return np.sort(np.concatenate([np.zeros(0), *(_host(g).ravel() for g in gradients)]))


def check(subject: str, ours: Version, theirs: Version, row: Row) -> None:
    usual = max(2e-3, 2 * float(jnp.finfo(row.x.dtype).eps))
    for part, a, b in zip(
        ("output", "input gradient", "kernel gradient"), ours.results, theirs.results
    ):
        # In a deep model, rounding flips a few ReLUs, and each flip changes the gradients.
        tolerance = 10 * usual if row.trains and part != "output" else usual
        require_close(f"{subject}, on the {part},", a, b, tolerance)


def require_close(subject: str, a: np.ndarray, b: np.ndarray, tolerance: float) -> None:
    if a.shape != b.shape or not np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b):
        raise SystemExit(f"{subject} disagree")


def fastest(calls: Sequence[Callable[[], Any]]) -> int:
    """The place of the one that was fastest in a short trial."""
    return int(np.argmin([min(_repeat(call, 0.1) + _repeat(call, 0.1)) for call in calls]))


def median_seconds(calls: list[Callable[[], Any]]) -> list[float]:
    """The calls take turns, so that a slow spell of the machine falls on all of them."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, durations in zip(calls, samples):
            if sum(durations) > 1.5 and len(durations) >= 2:
                continue
            if not durations or durations[0] < 0.2:
                _repeat(call, WARM_UP_SECONDS)  # The last library's threads spin for a while.
            durations += _repeat(call, SECONDS_PER_ROUND)
    return [statistics.median(durations) for durations in samples]


def _repeat(call: Callable[[], Any], seconds: float) -> list[float]:
    durations, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        durations.append(time.perf_counter() - start)
    return durations
