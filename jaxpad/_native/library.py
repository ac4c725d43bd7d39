"""Finds the library that suits this CPU and this jaxlib."""

import contextlib
import ctypes
import functools
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

import jax

from jaxpad._plan.arguments import choice
from jaxpad._plan.errors import named
from jaxpad._plan.types import Level

LEVELS = ("jax", "baseline", "avx2", "avx512")
_NEWEST_API = (0, 6)  # Of XLA's interfaces, the newest that is known to take these kernels.
KERNELS = (
    "stencil",
    "window_max",
    "long_max",
    "pick",
    "place",
    "last_writers",
    "bands",
    "window_norm",
    "norm_gradient",
    "channel_sums",
    "moments",
    "splice",
    "dense",
    "dense_gradient",
    "winograd",
    "winograd_gradient",
    "depthwise",
    "depthwise_gradient",
    "planes",
    "planes_gradient",
    "dense_pack",
    "winograd_pack",
    "pointwise",
    "sample",
    "sample_spread",
    "sample_slopes",
    "item_stencil",
    "item_max",
    "sequence_stencil",
    "sequence_max",
)

_ceiling = jax.make_user_context(default_value=None)  # It is part of jit's cache key.
_registered: set[str] = set()
_refused: dict[str, str] = {}
_unloadable: dict[str, str] = {}


@named
def cpu_kernels() -> str:
    """Which code runs on one CPU device: "avx512", "avx2", "baseline", or "jax" for no kernels.

    The environment variable JAXPAD_CPU_KERNELS, read once, sets a ceiling by the same names.

    >>> jaxpad.cpu_kernels() in ("avx512", "avx2", "baseline", "jax")
    True
    """
    level = _best_level(_ceiling.value or _ceiling_in_environment())
    return "jax" if level in _refused else level


@named
def explain_cpu_kernels() -> str:
    """Says which kernels run or, if none do, why that is and what to do."""
    folder, baseline = Path(__file__).parent, _load("baseline")
    if is_ready():
        return f"The {cpu_kernels()} kernels run."
    if (_ceiling.value or _ceiling_in_environment()) == "jax":
        return f"{'limit_cpu_kernels' if _ceiling.value else 'JAXPAD_CPU_KERNELS'} turns them off."
    if "baseline" in _unloadable:
        return (
            f"They were built, but do not load here: {_unloadable['baseline']}. Reinstall jaxpad."
        )
    if baseline is None and (folder / "kernels").exists():
        return (
            f"jaxpad was imported from the checkout at {folder.parents[1]}, which has no kernels, "
            "and shadows any installed package. Run from another folder, or use "
            "`pip install -e .`, which builds them if there is a C++17 compiler."
        )
    if baseline is None:
        log = resources.files(__package__) / "failed_build.txt"
        cause = log.read_bytes().decode(errors="replace") if log.is_file() else "CMake did not run."
        return (
            "jaxpad was installed without them. Mend what follows, and then reinstall jaxpad with "
            f"`pip install -v --no-cache-dir`. {cause}"
        )
    built = baseline.jaxpad_api_major(), baseline.jaxpad_api_minor()
    cause = next(
        iter(_refused.values()), f"they use its interface {built}, and it has {_api_version()}"
    )
    return f"jaxlib refused them: {cause}. Upgrade jaxpad and jaxlib together."


@named
def limit_cpu_kernels(level: Level | str) -> contextlib.AbstractContextManager[Any]:
    """Programs that are compiled within this context use no kernels above `level`.

    XLA cannot count the work of a kernel, so use "jax" around `cost_analysis` or `nn.tabulate`.

    >>> with jaxpad.limit_cpu_kernels("jax"):
    ...     jaxpad.cpu_kernels()
    'jax'
    """
    return _ceiling(choice("level", level, LEVELS))


def register_early() -> None:
    """Lets a serialized program run as soon as jaxpad is imported.

    Until a back end starts, XLA only notes a target, and one that it refuses then stops JAX. So
    with a jaxlib that is too new to be known, this is left to the first lowering.
    """
    if os.environ.get("JAXPAD_CPU_KERNELS", "").lower() != "jax" and _api_version() <= _NEWEST_API:
        for level in LEVELS[1 : LEVELS.index(_best_level(LEVELS[-1])) + 1]:
            _register(level, starts_back_end=False)


def is_ready() -> bool:
    level = cpu_kernels()
    return level != "jax" and _register(level)


def has_pair_products() -> bool:
    """Whether this CPU multiplies two bfloat16 in a lane."""
    return cpu_kernels() == "avx512" and bool(_load("avx512").jaxpad_cpu_has_pairs())  # type: ignore[union-attr]


def has_matrix_unit() -> bool:
    """Whether this CPU has Intel's AMX. The first call asks the system for leave to use it."""
    return has_pair_products() and bool(_load(cpu_kernels()).jaxpad_cpu_has_matrix_unit())  # type: ignore[union-attr]


def target(name: str) -> str:
    return f"jaxpad_{name}_{cpu_kernels()}"


@functools.cache
def _ceiling_in_environment() -> str:
    return choice("JAXPAD_CPU_KERNELS", os.environ.get("JAXPAD_CPU_KERNELS") or LEVELS[-1], LEVELS)


@functools.cache
def _best_level(highest: str) -> str:
    baseline = None if highest == "jax" else _load("baseline")
    if baseline is None:
        return "jax"
    built, running = (baseline.jaxpad_api_major(), baseline.jaxpad_api_minor()), _api_version()
    if built[0] != running[0] or built > running:
        return "jax"
    supported = LEVELS[1 : min(LEVELS.index(highest), 1 + baseline.jaxpad_cpu_level()) + 1]
    return next(level for level in reversed(supported) if _load(level))


@functools.cache
def _load(level: str) -> ctypes.CDLL | None:
    file = resources.files(__package__) / f"libjaxpad_{level}.so"
    try:
        return ctypes.CDLL(str(file)) if file.is_file() else None
    except OSError as error:
        _unloadable[level] = str(error)
        return None


def _api_version() -> tuple[int, ...]:
    """That of the running jaxlib's foreign function interface, which only its headers tell."""
    header = Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text))) or (-1,)


def _register(level: str, starts_back_end: bool = True) -> bool:
    if level not in _registered | set(_refused):
        try:
            if starts_back_end:  # From then on, XLA refuses a target at once.
                jax.devices("cpu")
            for name in KERNELS:
                handler = jax.ffi.pycapsule(getattr(_load(level), f"jaxpad_{name}"))
                jax.ffi.register_ffi_target(f"jaxpad_{name}_{level}", handler, platform="cpu")
            _registered.add(level)
        except (RuntimeError, AttributeError) as error:
            _refused[level] = str(error)
    return level in _registered
