"""Results as Markdown tables and as a chart."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.timing import Result

HEADER = (
    "| row | forward, ms | vs plain | vs PyTorch | both, ms | vs plain | vs PyTorch "
    "| compile, s | temporaries, MB | operands, MB |\n| --- |" + " ---: |" * 9
)
SCALING_HEADER = (
    "| row | batch: time | a copy's time | temporaries | pixels: time | a copy's time "
    "| temporaries |\n| --- |" + " ---: |" * 6
)


class Comparison(NamedTuple):
    """A row of a table that has a column for each rival."""

    name: str
    seconds: float
    ratios: dict[str, float]  # Each rival's time over jaxpad's.
    costs: dict[str, float]


def comparison_lines(rows: Iterable[Comparison]) -> Iterator[str]:
    done: list[Comparison] = []
    for row in rows:
        if not done:
            titles = ["ms", *(f"vs {rival}" for rival in row.ratios), *row.costs]
            yield _table_row(["model", *titles])
            yield _table_row(["---", *["---:"] * len(titles)])
        done.append(row)
        ratios = (f"{ratio:.2f}" for ratio in row.ratios.values())
        costs = (f"{cost:.1f}" for cost in row.costs.values())
        yield _table_row([row.name, f"{1000 * row.seconds:.1f}", *ratios, *costs])
    means = (geometric_mean(row.ratios[rival] for row in done) for rival in done[0].ratios)
    blanks = [""] * len(done[0].costs)
    yield _table_row(["**geometric mean**", "", *(f"**{mean:.2f}**" for mean in means), *blanks])


def speedup(result: Result, rival: str, measure: str) -> float | None:
    theirs = getattr(result, rival)
    return theirs and getattr(theirs, measure) / getattr(result.jaxpad, measure)


def line(result: Result) -> str:
    cells = [result.name]
    for measure in "forward", "both":
        cells.append(f"{1000 * getattr(result.jaxpad, measure):.2f}")
        cells += [_cell(speedup(result, rival, measure), ".2f") for rival in ("plain", "torch")]
    cells += [f"{result.jaxpad.compile_seconds:.2f}"]
    cells += [f"{size / 1e6:.1f}" for size in (result.jaxpad.temporary_bytes, result.operand_bytes)]
    return _table_row(cells)


def mean_line(results: Sequence[Result]) -> str:
    cells = ["**geometric mean**"]
    for measure in "forward", "both":
        cells.append("")
        for rival in "plain", "torch":
            ratios = [ratio for result in results if (ratio := speedup(result, rival, measure))]
            cells.append(f"**{geometric_mean(ratios):.2f}**" if ratios else "")
    return _table_row(cells + [""] * 3)


def without_kernels_line(results: Sequence[Result]) -> str:
    pairs = [(r.plain, r.without_kernels) for r in results if r.plain and r.without_kernels]
    ratios = [plain.both / ours.both for plain, ours in pairs]
    if not ratios:
        return ""
    return (
        f"\nWith the kernels off, both passes of {len(ratios)} rows run at "
        f"{geometric_mean(ratios):.2f} times plain JAX's speed, and at least {min(ratios):.2f}."
    )


def scaling_line(name: str, growth: np.ndarray) -> str:
    return _table_row([name, *("" if np.isnan(ratio) else f"{ratio:.1f}" for ratio in growth.flat)])


def _cell(number: float | None, style: str) -> str:
    return "" if number is None else format(number, style)


def _table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(10, 1.5 + 0.22 * len(results)), layout="constrained")
    panels, rows = figure.subplots(1, 2, sharex=True, sharey=True), np.arange(len(results))
    for panel, measure, title in zip(
        panels, ("forward", "both"), ("forward", "forward plus backward")
    ):
        ours = np.array([speedup(result, "torch", measure) for result in results], float)
        plain = ours / np.array([speedup(result, "plain", measure) for result in results], float)
        panel.plot(ours, rows, "o", color="tab:blue", label="jaxpad")
        if not np.isnan(plain).all():
            panel.hlines(rows, plain, ours, color="0.85", zorder=0)
            panel.plot(plain, rows, "s", color="tab:orange", markersize=4, label="plain JAX")
        panel.axvline(1, color="black", linewidth=1, label="PyTorch")
        panel.set(title=title, xscale="log", xlabel="speed relative to PyTorch (right is faster)")
        panel.xaxis.set_major_formatter("{x:g}")
    panels[0].set_yticks(rows, [result.name for result in results])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
