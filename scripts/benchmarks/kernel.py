"""The one-pass operator against NumPy, PyTorch and a plain copy, all into a ready buffer."""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ggml_nd as nd
from benchmarks.common import Case, cases, optional_torch, print_row, print_summary
from ggml_nd.graph.node import leaf
from ggml_nd.graph.rules import call
from ggml_nd.runtime import library
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.memory import allocate
from ggml_nd.runtime.tuning import median_seconds
from ggml_nd.shapes.dtypes import dtype_of

_GROWN_BYTES = range(32 << 20, 128 << 20)  # out of the cache at both sizes
Results = dict[str, list[float]]


def _moves_innermost(case: Case) -> bool:
    axes = nd.collapse(case["shape"], case["axes"])[1]
    return axes[-1] != len(axes) - 1


def _buffer(shape: Sequence[int], dtype: type, offset: int) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return allocate((size + offset + (1 << 16),), np.dtype(np.uint8))[offset : offset + size].view(dtype).reshape(shape)


def _seconds(
    shape: Sequence[int], axes: Sequence[int], dtype: type, threads: int, arguments: argparse.Namespace, rivals: bool
) -> list[float]:
    """As nodes of a ggml graph, ours and twice a plain copy; then from Python, ours, NumPy and PyTorch."""
    x, out = (_buffer(sizes, dtype, arguments.offset) for sizes in (shape, [shape[axis] for axis in axes]))
    x.fill(1)
    source, backend = leaf(dtype_of(dtype), (x.size, 1, 1, 1)), Backend(library.default(), "cpu", threads)
    nodes = call("nd_permute", [source], tuple(shape), tuple(axes)), call("cont", [source])
    ours, plain = (Graph(backend, [node], {}, {source: x, node: out}).compute for node in nodes)
    contestants = [ours, plain, plain]
    if rivals:
        contestants += [
            lambda: nd.permute(x, axes, out=out, threads=threads),
            lambda: np.copyto(out, x.transpose(axes)),
        ]
    if rivals and (torch := optional_torch()):
        torch.set_num_threads(threads)
        target, view = torch.from_numpy(out), torch.from_numpy(x).permute(*axes)
        contestants.append(lambda: target.copy_(view))
    return median_seconds(contestants, arguments.seconds, least_rounds=7, warm=True)


def _table(title: str, chosen: list[Case], threads: int, arguments: argparse.Namespace) -> Results:
    print(f"\n{title}, threads = {threads}")
    print_row("", ["control", "over rivals", "of a copy", "GB/s"])
    rows = {}
    for case in chosen:
        for dtype in (np.float32, np.float16):
            node, plain, control, ours, *rivals = _seconds(case["shape"], case["axes"], dtype, threads, arguments, True)
            name, size = f"{case['name']} {dtype_of(dtype).name}", math.prod(case["shape"]) * np.dtype(dtype).itemsize
            rows[name] = [plain / control, min(rivals) / ours, plain / node, size / node / 1e9]
            print_row(name, rows[name])
    print_summary(rows)
    return rows


def _growth(chosen: list[Case], threads: int, arguments: argparse.Namespace) -> None:
    print(f"\nTime per byte at ten times the size, over that at the size, threads = {threads}")
    print_row("", ["ours", "plain copy"])
    rows = {}
    for case in (case for case in chosen if 4 * math.prod(case["shape"]) in _GROWN_BYTES):
        shape, grown = case["shape"], list(case["shape"])
        grown[shape.index(max(shape))] *= 10
        small, large = (
            _seconds(sizes, case["axes"], np.float32, threads, arguments, False) for sizes in (shape, grown)
        )
        rows[case["name"]] = [large[index] / 10 / small[index] for index in (0, 1)]
        print_row(case["name"], rows[case["name"]])
    print_summary(rows)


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
    models, results = cases("models", arguments.only), {}
    elements, rows = ([case for case in models if _moves_innermost(case) == moves] for moves in (True, False))
    for threads in arguments.threads:
        results[threads] = _table("The innermost axis moves", elements, threads, arguments)
        _table("Whole rows move", rows, threads, arguments)
    _growth(elements, arguments.threads[-1], arguments)
    if arguments.chart:
        _draw(results, arguments.chart)
