"""The lazy tensor: its copies on the models' permutations, and the Swin port beside PyTorch."""

from __future__ import annotations

import argparse
import ctypes
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import swin

import ggml_nd as nd
from benchmarks.common import cases, optional_torch, print_row
from ggml_nd.planner import permutation
from ggml_nd.runtime.building import new_context
from ggml_nd.runtime.graph import Graph
from ggml_nd.runtime.tuning import median_seconds


def _moves_alone(graph: Graph) -> Callable[[], object]:
    """Only the graph's copies and joins, in the memory that they use there."""
    lib, backend = graph._lib, graph._backend
    moves = [graph.tensors[node] for node in graph.nodes if node.is_copy or node.op in ("concat", "pad_ext", "roll")]
    ctx, memory = new_context(lib, lib.ggml_graph_overhead_custom(len(moves), False))
    part = lib.ggml_new_graph_custom(ctx, len(moves), False)
    for tensor in moves:
        lib.function("ggml_graph_add_node", None, ctypes.c_void_p, ctypes.c_void_p)(part, tensor)
    return lambda: (memory, lib.ggml_backend_graph_compute(backend.handle, part))


def _pytorch(torch: ModuleType, pixels: np.ndarray, threads: int) -> Callable[[], object]:
    from ggml_nd.tools.port.sources import allow_torchvision

    allow_torchvision()
    from transformers import SwinForImageClassification

    torch.set_num_threads(threads)
    model = SwinForImageClassification.from_pretrained(swin.MODEL).eval()
    return torch.no_grad()(lambda: model(torch.from_numpy(pixels)))


def _swin(path: Path, device: str, threads: int, native: bool, torch: ModuleType | None) -> list[float | str]:
    pixels = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    permutation.plan_copies.cache_clear()
    with nd.Context(device, threads, native=native) as ctx:
        model, start = swin.Swin(ctx, path), time.perf_counter()
        program = model.compile()
        graph = program._runner._build({"batch": 1}, {}).graph
        built = time.perf_counter() - start
        graph.compute()  # so that its memory holds numbers
        contestants = [lambda: program(pixels), lambda: program(pixels), _moves_alone(graph)]
        ours, control, moving, *theirs = median_seconds(
            contestants + ([_pytorch(torch, pixels, threads)] if torch else []), 4
        )
    return [
        ours / control,
        1e3 * built,
        1e3 * ours,
        1e3 * theirs[0] if theirs else "",
        100 * moving / ours,
        str(program.copies),
    ]


def run(arguments: argparse.Namespace) -> None:
    models = cases("models", arguments.only)
    with nd.Context(arguments.device) as ctx:
        moved = [
            ctx.input(c["in_shape"]).reshape(c["shape"]).permute(c["axes"]).reshape(c["out_shape"]) for c in models
        ]
        fewest = sum(tensor.copies == case["min_copies"] for tensor, case in zip(moved, models))
    print(f"\n{fewest} of {len(models)} permutations take the fewest copies")

    torch = optional_torch()
    with tempfile.TemporaryDirectory() as folder:
        swin.convert(swin.MODEL, path := Path(folder, "swin.gguf"))
        print("\nSwin-T at batch 1")
        print_row("", ["control", "build, ms", "run, ms", "PyTorch, ms", "moving, %", "copies"])
        for threads in arguments.threads:
            for native in (False, True) if arguments.device.lower() == "cpu" else (False,):
                name = f"threads = {threads}, {'one-pass operator' if native else 'stock calls'}"
                print_row(name, _swin(path, arguments.device, threads, native, torch))
