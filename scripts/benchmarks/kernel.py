"""The one-pass operator against NumPy, PyTorch and a plain copy, all into a ready buffer."""

from __future__ import annotations

import argparse
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy as np

import ggml_nd as nd
from benchmarks.common import Case, cases, optional_torch, print_row, print_summary
from ggml_nd.graph.node import leaf
from ggml_nd.graph.rules import call
from ggml_nd.runtime import library
from ggml_nd.runtime.chain import median_seconds
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.memory import allocate
from ggml_nd.shapes.dtypes import dtype_of

_GROWN_BYTES = range(32 << 20, 128 << 20)  # out of the cache at both sizes
Results = dict[str, list[float]]


def _moves_innermost(case: Case) -> bool:
    axes = nd.collapse(case["shape"], case["axes"])[1]
    return axes[-1] != len(axes) - 1


def _seconds(
    shape: Sequence[int], axes: Sequence[int], dtype: type, threads: int, budget: float, torch: ModuleType | None
) -> list[float]:
    """Ours, ggml's plain copy twice, NumPy and PyTorch."""
    x, out = allocate(tuple(shape), np.dtype(dtype)), allocate(tuple(shape[axis] for axis in axes), np.dtype(dtype))
    x.fill(1)
    source = leaf(dtype_of(dtype), (x.size, 1, 1, 1))
    copy = call("cont", [source])
    plain = Graph(Backend(library.default(), "cpu", threads), [copy], {}, {source: x, copy: out}).compute
    contestants = [lambda: nd.permute(x, axes, out=out, threads=threads), plain, plain]
    contestants.append(lambda: np.copyto(out, x.transpose(axes)))
    if torch:
        torch.set_num_threads(threads)
        target, view = torch.from_numpy(out), torch.from_numpy(x).permute(*axes)
        contestants.append(lambda: target.copy_(view))
    return median_seconds(contestants, budget, least_rounds=7, warm=True)


def _table(title: str, chosen: list[Case], threads: int, budget: float, torch: ModuleType | None) -> Results:
    print(f"\n{title}, threads = {threads}")
    print_row("", ["control", "over rivals", "of a copy", "GB/s"])
    rows = {}
    for case in chosen:
        for dtype in (np.float32, np.float16):
            ours, plain, control, *rivals = _seconds(case["shape"], case["axes"], dtype, threads, budget, torch)
            name, size = f"{case['name']} {dtype_of(dtype).name}", math.prod(case["shape"]) * np.dtype(dtype).itemsize
            rows[name] = [plain / control, min(rivals) / ours, plain / ours, size / ours / 1e9]
            print_row(name, rows[name])
    print_summary(rows)
    return rows


def _growth(chosen: list[Case], threads: int) -> None:
    print(f"\nTime per byte at ten times the size, over that at the size, threads = {threads}")
    print_row("", ["ours", "plain copy"])
    rows = {}
    for case in (case for case in chosen if 4 * math.prod(case["shape"]) in _GROWN_BYTES):
        shape, grown = case["shape"], list(case["shape"])
        grown[shape.index(max(shape))] *= 10
        small, large = (_seconds(sizes, case["axes"], np.float32, threads, 0, None) for sizes in (shape, grown))
        rows[case["name"]] = [large[index] / 10 / small[index] for index in (0, 1)]
        print_row(case["name"], rows[case["name"]])
    print_summary(rows)


def _draw(results: dict[int, Results], path: Path) -> None:
    from matplotlib import pyplot

    figure, plots = pyplot.subplots(1, len(results), figsize=(10, 3.6), sharey=True, squeeze=False, layout="tight")
    for plot, (threads, rows) in zip(plots[0], results.items()):
        ordered = sorted(rows.values(), key=lambda row: row[2] / row[1])
        for label, shares in (
            ("ggml_nd.h", [100 * row[2] for row in ordered]),
            ("the faster of NumPy and PyTorch", [100 * row[2] / row[1] for row in ordered]),
        ):
            plot.plot(shares, ".", label=f"{label}: {statistics.geometric_mean(shares):.0f}%")
        plot.axhline(100, color="grey", linewidth=0.8)
        plot.set(title=f"{threads} thread{'s' * (threads > 1)}", xticks=[], ylim=(0, 175))
        plot.set_xlabel("permutations that move the innermost axis, f32 and f16")
        plot.legend(title="geometric mean", loc="upper left", frameon=False, alignment="left")
    plots[0][0].set_ylabel("speed, % of a plain copy")
    figure.savefig(path, dpi=100)


def run(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or PyTorch's idle threads spin through the next one's turn
    models, torch, results = cases("models", arguments.only), optional_torch(), {}
    elements, rows = ([case for case in models if _moves_innermost(case) == moves] for moves in (True, False))
    for threads in arguments.threads:
        results[threads] = _table("The innermost axis moves", elements, threads, arguments.seconds, torch)
        _table("Whole rows move", rows, threads, arguments.seconds, torch)
    _growth(elements, arguments.threads[-1])
    if arguments.chart:
        _draw(results, arguments.chart)
