"""nd.permute as Python calls it, on NumPy's own arrays, against NumPy, PyTorch and PyTorch's plain copy."""

from __future__ import annotations

import argparse
import math
import statistics
from pathlib import Path
from types import ModuleType

import numpy as np

import ggml_nd as nd
from benchmarks.common import Case, cases, clock_for, optional_torch, print_row, print_summary
from ggml_nd.runtime.tuning import median_seconds

_ELEMENTS = range(200_000, 50_000_001)
Results = dict[str, list[float]]


def _moves_innermost(case: Case) -> bool:
    axes = nd.collapse(case["shape"], case["axes"])[1]
    return axes[-1] != len(axes) - 1


def _race(case: Case, dtype: type, threads: int, seconds: float, torch: ModuleType) -> list[float]:
    x, axes = np.ones(case["shape"], dtype), case["axes"]
    out = np.empty(x.transpose(axes).shape, dtype)
    source, target = torch.from_numpy(x), torch.from_numpy(out)
    permuted, unmoved = source.permute(*axes), source.view(out.shape)
    contestants = [
        lambda: nd.permute(x, axes, out=out, threads=threads),
        lambda: target.copy_(unmoved),
        lambda: np.copyto(out, x.transpose(axes)),
        lambda: target.copy_(permuted),
        lambda: target.copy_(unmoved),
    ]
    ours, plain, *rivals, control = median_seconds(contestants, seconds, warm=True, clock=clock_for(threads))
    return [plain / control, min(rivals) / ours, plain / ours, x.nbytes / ours / 1e9]


def _table(title: str, chosen: list[Case], threads: int, seconds: float, torch: ModuleType) -> Results:
    print(f"\n{title}, threads = {threads}")
    print_row("", ["control", "over rivals", "of a copy", "GB/s"])
    rows = {}
    for case in chosen:
        for type_name, dtype in (("f32", np.float32), ("f16", np.float16)):
            name = f"{case['name']} {type_name}"
            rows[name] = _race(case, dtype, threads, seconds, torch)
            print_row(name, rows[name])
    print_summary(rows)
    return rows


def _draw(results: dict[int, Results], path: Path) -> None:
    from matplotlib import pyplot

    figure, plots = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="tight")
    titles = ("times as fast as the faster of NumPy and PyTorch", "speed as a share of a plain copy's")
    for column, (plot, title) in enumerate(zip(plots, titles), 1):
        for threads, rows in results.items():
            ratios = sorted(row[column] for row in rows.values())
            mean = statistics.geometric_mean(ratios)
            plot.plot(ratios, ".", label=f"{threads} thread{'s' * (threads > 1)}: geometric mean {mean:.2f}")
        plot.axhline(1, color="grey", linewidth=0.8)
        plot.set(title=title, xticks=[], xlabel="permutations that move the innermost axis, sorted")
        plot.set_ylim(bottom=0)
        plot.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=100)


def run(arguments: argparse.Namespace) -> None:
    if not (torch := optional_torch()):
        return
    models, results = [case for case in cases("models", arguments.only) if math.prod(case["shape"]) in _ELEMENTS], {}
    elements, rows = ([case for case in models if _moves_innermost(case) == moves] for moves in (True, False))
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        results[threads] = _table("The innermost axis moves", elements, threads, arguments.seconds, torch)
        _table("Whole rows move", rows, threads, arguments.seconds, torch)
    if arguments.chart:
        _draw(results, arguments.chart)
