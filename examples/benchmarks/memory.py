"""The memory of a decoder in tiles, beside that of the whole call. It needs Linux."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax

import jaxpad
from benchmarks import models, networks

HEADER = "| model | tile | in tiles, MB | whole, MB | ratio |\n| --- |" + " ---: |" * 4
SPECS = [{"name": "the VAE decoder to 2048 x 2048", "shape": (1, 256, 256, 4), "tile": 16}]


def line(spec: dict[str, Any]) -> str:
    """A fresh process has no freed memory that the tiles could use unseen."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tiled, whole = pool.submit(_measure, **spec).result()
    cells = f"{tiled / 1e6:.0f} | {whole / 1e6:.0f} | {whole / tiled:.1f}"
    return f"| {spec['name']} | {spec['tile']} | {cells} |"


def _measure(name: str, shape: tuple[int, ...], tile: int) -> tuple[int, int]:
    """What the process grows by in tiles, with compilation; and what XLA plans for the whole."""
    row = models.build(name, networks.decoder, shape, training=False)
    f = partial(jax.jit(lambda weights, x: row.jaxpad(x, weights)), *row.parameters)
    before = peak = _resident_bytes()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        running = pool.submit(jaxpad.tiling.apply, f, row.x, tile, scratch=folder)
        while not running.done():
            peak = max(peak, _resident_bytes())
            time.sleep(0.005)
        running.result()
    whole: Any = jax.jit(f).lower(row.x).compile().memory_analysis()
    return peak - before, whole.temp_size_in_bytes + whole.output_size_in_bytes


def _resident_bytes() -> int:
    """Without the pages of files, which the system takes back when it needs them."""
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
