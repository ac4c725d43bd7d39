"""The memory of a model in the tiles that a budget chooses. It needs Linux and glibc."""

import ctypes
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpad
from benchmarks import models, networks

HEADER = "| model | `memory`, MB | peak, MB | whole call, MB |\n| --- |" + " ---: |" * 3
SPECS = [
    {"name": name, "model": model, "shape": shape, "budget": budget}
    for name, model, shape in [
        ("the VAE decoder to 1024 x 1024", networks.decoder, (1, 128, 128, 4)),
        ("nnU-Net on 160 x 160 x 160", networks.nnunet, (1, 160, 160, 160, 1)),
    ]
    for budget in (150 * 10**6, 500 * 10**6)
]


def line(spec: dict[str, Any]) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sizes = spec["budget"], *pool.submit(_measure, **spec).result()
    return f"| {spec['name']} | {' | '.join(f'{size / 1e6:.0f}' for size in sizes)} |"


def _measure(name: str, model: Any, shape: tuple[int, ...], budget: int) -> tuple[int, int]:
    """The weights and what the process grows by once it has compiled; and XLA's plan for all."""
    row = models.build(name, model, shape, training=False)
    f = partial(jax.jit(lambda weights, x: row.jaxpad(x, weights)), *row.parameters)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        out = np.memmap(f"{folder}/out", np.float32, "w+", shape=jax.eval_shape(f, row.x).shape)
        run = partial(jaxpad.tiling.apply, f, row.x, memory=budget, out=out, scratch=folder)
        pool.submit(run).result()
        ctypes.CDLL(None).malloc_trim(0)  # The tiles could otherwise use freed memory unseen.
        before = peak = _resident_bytes()
        running = pool.submit(run)
        while not running.done():
            peak = max(peak, _resident_bytes())
            time.sleep(0.002)
        running.result()
    weights = sum(array.nbytes for array in jax.tree.leaves(row.parameters))
    whole: Any = jax.jit(f).lower(row.x).compile().memory_analysis()
    return weights + peak - before, weights + whole.temp_size_in_bytes + whole.output_size_in_bytes


def _resident_bytes() -> int:
    """Without the pages of files, which the system takes back when it needs them."""
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
