"""Times jaxpad beside plain JAX and PyTorch, and prints Markdown tables. Run nothing beside it."""

import argparse
import os
import pkgutil
from pathlib import Path

import jax
import torch

import jaxpad
from benchmarks import (
    layers,
    memory,
    models,
    ragged,
    reading,
    report,
    sampling,
    situations,
    streams,
    timing,
)

SUITES = (
    "models",
    "requests",
    "ported",
    "bfloat16",
    "convolutions",
    "layers",
    "resampling",
    "sampling",
    "more",
    "shapes",
    "growth",
    "ragged",
    "situations",
    "streams",
    "reading",
    "memory",
    "scenes",
    "budgets",
    "items",
    "scaling",
)
TABLES = {
    "situations": situations,
    "ragged": ragged,
    "streams": streams,
    "reading": reading,
    "memory": memory,
}
PORTED = [
    {"name": "timm's ResNet-18", "timm": "resnet18", "shape": [1, 3, 224, 224]},
    {"name": "timm's MobileNetV3", "timm": "mobilenetv3_large_100", "shape": [1, 3, 224, 224]},
    {"name": "80 ms of Mimi's encoder, streamed", "shape": [1, 1, 1920]},
]
# These need more packages, and are imported only when they are asked for.
WHOLE_TABLES = {
    "scenes": "benchmarks.scenes:lines",
    "budgets": "benchmarks.ported:tile_lines",
    "items": "benchmarks.ported:ragged_lines",
}
ON_REQUEST = ("ported", "bfloat16", *WHOLE_TABLES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", choices=SUITES, action="append", help=f"default: all but {ON_REQUEST}"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="rows with this in their name")
    parser.add_argument("--batch-factor", type=int, default=1, help="enlarges batches, for a GPU")
    parser.add_argument(
        "--without",
        choices=("plain", "compile", "hand"),
        nargs="+",
        default=[],
        help="leaves out plain JAX or torch.compile, which are slow, or layers swapped by hand",
    )
    parser.add_argument("--chart", type=Path, help="where to draw the 'layers' suite")
    return parser.parse_args()


def enlarged(spec: layers.Spec, batch: int, height: int = 1) -> layers.Spec:
    items, rows, *rest = spec["shape"]
    return spec | {"shape": [items * batch, rows * height, *rest]}


def build(spec: layers.Spec, batch: int, height: int = 1) -> layers.Row:
    spec = enlarged(spec, batch, height)
    jax.clear_caches()  # Compile times must not profit from an earlier row.
    if "lattice" in spec:
        return sampling.build(**spec)
    return models.build(**spec) if "model" in spec else layers.build(spec)


def run(specs: list[layers.Spec], batch: int, with_plain: bool) -> list[timing.Result]:
    print(report.HEADER)
    results = []
    for spec in specs:
        row = build(spec, batch)
        row.plain = row.plain if with_plain else None
        results.append(timing.measure(row, with_plain and spec.get("without_kernels", False)))
        print(report.line(results[-1]), flush=True)
    print(report.mean_line(results), report.without_kernels_line(results), sep="\n")
    return results


def run_models(suite: str, specs: list[layers.Spec], batch: int, left_out: list[str]) -> None:
    if suite == "requests":
        from benchmarks.requests import compare  # Only this suite needs the runtimes.
    elif suite == "ported":
        from benchmarks.ported import compare
    else:
        compare = models.compare if suite == "models" else models.compare_in_bfloat16
    rows = (compare(enlarged(spec, batch), left_out) for spec in specs)
    for line in report.comparison_lines(rows):
        print(line, flush=True)


def with_tenfold(specs: list[layers.Spec]) -> list[layers.Spec]:
    """Each row, and after it the same row on an axis ten times as long."""
    return [
        spec | {"name": f"{spec['name']}, {length:,} samples", "shape": [items, length, channels]}
        for spec in specs
        for items, usual, channels in [spec["shape"]]
        for length in (usual, 10 * usual)
    ]


def run_scaling(specs: list[layers.Spec], batch: int) -> None:
    print(report.SCALING_HEADER)
    for spec in specs:
        rows = build(spec, batch), build(spec, 10 * batch), build(spec, batch, height=10)
        print(report.scaling_line(spec["name"], timing.growth(*rows)), flush=True)


def main() -> None:
    arguments = parse_arguments()
    if arguments.batch_factor < 1:
        raise SystemExit(f"--batch-factor must be at least 1, got {arguments.batch_factor}")
    suites = layers.read_specs("more_workloads.json")
    suites["more"] += models.MORE
    suites["models"], suites["situations"] = models.SPECS, situations.SPECS
    suites["streams"], suites["bfloat16"] = streams.SPECS, models.SPECS
    suites["requests"], suites["sampling"] = models.REQUESTS, sampling.SPECS
    suites |= {"ported": PORTED, **{name: [{"name": name}] for name in WHOLE_TABLES}}
    suites["memory"], suites["reading"] = memory.SPECS, reading.SPECS
    suites["convolutions"] = layers.read_specs("workloads-conv.json")
    suites["growth"] = with_tenfold(suites["growth"])
    suites["scaling"] = layers.read_specs("workloads.json")
    suites["layers"] = [spec | {"without_kernels": True} for spec in suites["scaling"]]
    suites["layers"] += layers.read_specs("workloads-wide.json")
    suites["resampling"] = layers.read_specs("workloads-resampling.json")
    chosen = {}
    for suite in arguments.suite or [name for name in SUITES if name not in ON_REQUEST]:
        if specs := [s for s in suites[suite] if arguments.only.lower() in s["name"].lower()]:
            chosen[suite] = specs
    if not chosen:
        raise SystemExit(f"--only {arguments.only!r} matches no row; see benchmarks/*.json")

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, PyTorch {torch.__version__}")
    print(f"{os.cpu_count()} cores, kernels: {jaxpad.cpu_kernels()}")
    for suite, specs in chosen.items():
        print(f"\n## {suite}\n")
        if suite == "scaling":
            run_scaling(specs, arguments.batch_factor)
            continue
        if suite in WHOLE_TABLES:
            print(*pkgutil.resolve_name(WHOLE_TABLES[suite])(), sep="\n")
            continue
        if suite in ("models", "requests", *ON_REQUEST):
            run_models(suite, specs, arguments.batch_factor, arguments.without)
            continue
        if table := TABLES.get(suite):
            print(table.HEADER)
            for spec in specs:
                print(table.line(spec), flush=True)
            continue
        results = run(specs, arguments.batch_factor, "plain" not in arguments.without)
        if suite == "layers" and arguments.chart:
            report.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
