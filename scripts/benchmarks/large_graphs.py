"""The lazy tensor at real sizes: the memory of large operations, and how its own time grows with the graph."""

from __future__ import annotations

import argparse
import gc
import math
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import ggml_nd as nd
import ggml_nd.functional as F
from benchmarks.common import optional_torch, print_row

_VIDEO, _TOKENS = [(1, 96, 17, 256, 256), (96, 96, 3, 3, 3)], [(1, 4, 16384, 64)] * 3
# The function, the shapes of its operands, how many of them are inputs and not weights, and its keywords.
_LARGE: dict[str, tuple[str, list[tuple[int, ...]], int, dict[str, Any]]] = {
    "conv3d": ("conv3d", _VIDEO, 1, {"padding": 1}),
    "attention": ("scaled_dot_product_attention", _TOKENS, 3, {}),
    "causal attention": ("scaled_dot_product_attention", _TOKENS, 3, {"is_causal": True}),
}
_BLOCKS = 20


def _peak_bytes() -> int:
    """From Linux. getrusage would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _once(name: str, target: str | None, threads: int) -> tuple[float, float, np.ndarray]:
    """CPU seconds, peak memory over that of the operands and the result, and a sample. No target means PyTorch."""
    function, shapes, count, keywords = _LARGE[name]
    torch = None if target else optional_torch()
    before, rng = _peak_bytes(), np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    start = time.process_time()
    if torch:
        torch.set_num_threads(threads)
        result = getattr(torch.nn.functional, function)(*map(torch.from_numpy, arrays), **keywords).numpy()
    else:
        with nd.Context(threads=threads, target=target) as ctx:
            operands = [*map(ctx.input, shapes[:count]), *map(ctx.tensor, arrays[count:])]
            result = ctx.compile(operands[:count], getattr(F, function)(*operands, **keywords))(*arrays[:count])
    seconds, data = time.process_time() - start, sum(array.nbytes for array in (*arrays, result))
    return seconds, (_peak_bytes() - before) / data, result.ravel()[::9973].copy()


def _alone(*arguments: Any) -> tuple[float, float, np.ndarray]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_once, *arguments).result()


def _stages(blocks: int, has_scopes: bool) -> list[float]:
    """CPU seconds to build, compile with a first run, and print a model with four weights in each block."""
    weight, marks = np.eye(8, dtype=np.float32), []
    gc.collect()
    with nd.Context(threads=1) as ctx:
        marks.append(time.process_time())
        y = x = ctx.input(("batch", 4, 8))
        for block in range(blocks):
            with ctx.scope(f"blocks.{block}" if has_scopes else "model"):
                hidden = F.gelu(F.linear(F.layer_norm(y, 8, ctx.tensor(weight[0])), weight, weight[1]))
                y = y + (hidden @ hidden.mT * 0.5).softmax(-1) @ hidden @ ctx.tensor(weight)
        marks.append(time.process_time())
        program = ctx.compile(x, y)
        program(np.ones((1, 4, 8), np.float32))
        marks.append(time.process_time())
        program.to_c()
    return np.diff([*marks, time.process_time()]).tolist()


def run(arguments: argparse.Namespace) -> None:
    threads = min(arguments.threads)
    print(f"\nWith threads = {threads}; memory is the process's peak over the size of operands and result")
    print_row("", ["CPU seconds", "memory", "error, ppm"])
    for name in (name for name in _LARGE if arguments.only in name):
        reference = _alone(name, None, threads) if optional_torch() else None
        if reference:
            print_row(f"{name}, PyTorch", reference[:2])
        for target in ("cpu", "any"):
            seconds, memory, sample = _alone(name, target, threads)
            error = np.abs(sample - reference[2]).max() / np.abs(sample).max() if reference else math.nan
            print_row(f"{name}, for {target}", [seconds, memory, 1e6 * float(error)])

    if arguments.only in "growth":
        print(f"\nGrowth from {_BLOCKS} to {10 * _BLOCKS} blocks")
        print_row("", ["building", "compiling", "printing"])
        for has_scopes in (False, True):
            rounds = [[_stages(n, has_scopes) for n in (_BLOCKS, _BLOCKS, 10 * _BLOCKS)] for _ in range(3)]
            small, control, large = ([statistics.median(stage) for stage in zip(*runs)] for runs in zip(*rounds))
            name = "a scope for each block" if has_scopes else "one scope"
            print_row(f"{name}, seconds", large)
            print_row(f"{name}, growth", [a / b for a, b in zip(large, small)])
            print_row(f"{name}, control", [a / b for a, b in zip(control, small)])
