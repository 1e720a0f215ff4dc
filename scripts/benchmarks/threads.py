"""Default threads against one thread: back to back, after a pause, and beside a busy process."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import ggml_nd as nd
from benchmarks.common import print_row
from ggml_nd.runtime.devices import available_cores

_PAUSE = 0.02
Job = Callable[[], object]


def _permute(megabytes: float, threads: int | None) -> Job:
    x = np.ones((int(megabytes * 16), 128, 128), np.float32)
    return partial(nd.permute, x, (0, 2, 1), out=x.copy(), threads=threads)


def _plan(megabytes: float, threads: int | None) -> Job:
    x = np.ones((int(megabytes * 16), 32, 2, 128, 2), np.float32)
    return partial(nd.plan(x.shape, (0, 2, 4, 1, 3)).run, x, threads=threads)


def _layers(width: int, threads: int | None) -> Job:
    ctx, values = nd.Context(threads=threads), np.full((width, width), 1 / width, np.float32)
    y = x = ctx.input(values.shape)
    weight = ctx.tensor(values)
    for _ in range(10):
        y = y @ weight.T + x
    return partial(ctx.compile(x, y), values)


_JOBS = {
    **{f"nd.permute, {size} MB": partial(_permute, size) for size in (0.5, 1, 4, 16, 64)},
    **{f"Plan.run, {size} MB": partial(_plan, size) for size in (0.25, 1, 8)},
    **{f"10 layers of width {width}": partial(_layers, width) for width in (16, 64, 128, 256, 512)},
}


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE) as hog:
        try:
            hog.stdout.readline()
            yield
        finally:
            hog.kill()


def _ratios(default: Job, single: Job, pause: float, seconds: float) -> list[float]:
    """Of the medians, and of the means, which show stalls that are rare."""
    times: tuple[list[float], list[float]] = [], []
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 10 or time.perf_counter() < deadline:
        for job, samples in zip((default, single), times):
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            job()
            samples.append(time.perf_counter() - start)
    return [average(times[0][1:]) / average(times[1][1:]) for average in (statistics.median, statistics.mean)]


def run(arguments: argparse.Namespace) -> None:
    print(f"\nTime with default threads over time with one, on {available_cores()} cores")
    print_row("", ["in a row", "mean", "after pause", "mean", "busy core", "mean"])
    for name, make in _JOBS.items():
        if arguments.only in name:
            race = partial(_ratios, make(None), make(1), seconds=arguments.seconds)
            quiet = race(0) + race(_PAUSE)
            with _busy_core():
                print_row(name, quiet + race(0))
