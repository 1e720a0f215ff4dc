"""Plans against the hand-written steps of public ports, on the same ggml."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from types import ModuleType

import numpy as np

from benchmarks.common import Case, cases, clock_for, hand_written, optional_torch, print_row, print_summary
from ggml_nd import plan
from ggml_nd.runtime import library
from ggml_nd.runtime.chain import Buffers, Chain
from ggml_nd.runtime.devices import Backend
from ggml_nd.runtime.memory import allocate
from ggml_nd.runtime.tuning import median_seconds


def _torch_on_cuda(torch: ModuleType, case: Case) -> Callable[[], object]:
    x = torch.ones(case["shape"], device="cuda")
    return lambda: (x.permute(case["axes"]).contiguous(), torch.cuda.synchronize())


def _race(case: Case, backend: Backend, seconds: float, torch: ModuleType | None) -> list[float]:
    # Aligned as ggml's tensors are: on AMD, memcpy between buffers 16 bytes out of step can be nine times slower.
    data = allocate((math.prod(case["shape"]),), np.dtype(np.float32))
    data.fill(1)
    options = [{"target": backend.device.backend.lower()}, {}]
    if backend.device.is_cpu:
        options += [{"target": "cpu", "ggml": "1.0"}, {"native": True}]
    plans = [plan(case["shape"], case["axes"], threads=backend.threads, **option)._rewrite for option in options]
    ends = [hand_written(case), hand_written(case), *((rewrite.source, rewrite.result) for rewrite in plans)]
    buffers: Buffers = {}
    chains = [Chain(backend, source, result, data, buffers) for source, result in ends]
    contestants = [chain.graph.compute for chain in chains] + ([_torch_on_cuda(torch, case)] if torch else [])
    clock = clock_for(backend.threads) if backend.device.is_cpu else time.perf_counter
    by_hand, *others = median_seconds(contestants, seconds, warm=True, clock=clock)
    return [by_hand / other for other in others]


def run(arguments: argparse.Namespace) -> None:
    ports = cases("ports", arguments.only)
    for threads in arguments.threads:
        backend = Backend(library.default(), arguments.device, threads)
        torch = optional_torch() if backend.device.backend == "CUDA" else None
        print(f"\nSpeed over the hand-written steps on {backend.device.description}, threads = {threads}")
        last = ["ggml 1.0", "one-pass"] if backend.device.is_cpu else ["PyTorch"] if torch else []
        print_row("", ["control", f"for {backend.device.backend}", "default", *last])
        rows = {}
        for case in (case for case in ports if case["copies"] > 1):
            rows[case["name"]] = _race(case, backend, arguments.seconds, torch)
            print_row(case["name"], rows[case["name"]])
        print_summary(rows)
    ours = sum(plan(case["shape"], case["axes"]).copies for case in ports)
    print(f"\nCopies over all {len(ports)} cases: {ours}, against {sum(case['copies'] for case in ports)} by hand")
