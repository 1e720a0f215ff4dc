"""How long the tool itself takes."""

from __future__ import annotations

import argparse
import compileall
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import ggml_nd as nd
from benchmarks.common import cases, print_row
from ggml_nd.planner import permutation, rewrite, search
from ggml_nd.runtime.tuning import median_seconds


def _uncached_ms(planner: Callable[[], object]) -> float:
    for cached in (rewrite.lower, permutation.plan_copies, search.fewest_copies, search._table):
        cached.cache_clear()
    start = time.perf_counter()
    planner()
    return 1e3 * (time.perf_counter() - start)


def _command_ms(*words: str) -> float:
    command = partial(subprocess.run, [sys.executable, "-m", "ggml_nd", *words], check=True, capture_output=True)
    return 1e3 * median_seconds([command], 0)[0]


def run(arguments: argparse.Namespace) -> None:
    rng, models = random.Random(0), cases("models", arguments.only)
    groups = {"models.json": [(case["shape"], case["axes"]) for case in models]}
    groups["rank 9"] = [([rng.choice((2, 3, 4)) for _ in range(9)], rng.sample(range(9), 9)) for _ in range(40)]
    groups["rank 64"] = [([f"n{axis}" for axis in range(64)], rng.sample(range(64), 64)) for _ in range(3)]
    print("\nMilliseconds")
    print_row("", ["median", "most"])
    for target in ("any", "cpu"):
        for name, problems in groups.items():
            times = [_uncached_ms(partial(nd.plan, shape, axes, target=target)) for shape, axes in problems]
            print_row(f"planning for {target}, {name}", [statistics.median(times), max(times)])
    compileall.compile_dir(Path(nd.__file__).parent, quiet=1)  # as pip does, except for an editable install
    print_row("explain, whole process", [_command_ms("explain", "b c (h p) (w q) -> b (c p q) h w", "p=2", "q=2")])
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            f'[ops.f{index}]\npattern = "{case["pattern"]}"\n' for index, case in enumerate((models * 100)[:100])
        ]
        Path(folder, "ops.toml").write_text("".join(entries))
        print_row("gen, 100 entries", [_command_ms("gen", f"{folder}/ops.toml", "-o", f"{folder}/ops.h")])

    x, out = np.zeros((2, 3, 4, 2), np.float32), np.zeros((2, 2, 3, 4), np.float32)
    calls = {
        "nd.permute": lambda: nd.permute(x, (0, 3, 1, 2), out=out),
        "nd.rearrange": lambda: nd.rearrange(x, "b c (h p) w -> b (c p) w h", p=2),
    }
    print("\nMicroseconds for a repeated call on a tiny array")
    for name, seconds in zip(calls, median_seconds(list(calls.values()), 0.5)):
        print_row(name, [1e6 * seconds])
