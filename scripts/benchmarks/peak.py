"""Each native kernel's share of the most arithmetic that the cores can do, which is measured in turn with it."""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import ggml_nd as nd
from benchmarks.common import print_row
from benchmarks.models import ported
from ggml_nd.runtime import library
from ggml_nd.runtime.tuning import median_seconds
from ggml_nd.tools.port.executable import compiler

_LAYERS = 12  # in a row, so that the call and the copies of the input and output hardly count


class KernelCase(NamedTuple):
    layer: Callable[[], nn.Module]
    shape: tuple[int, ...]
    multiply_adds: int  # for each element; Winograd's form does a quarter of them
    weights: str = "f32"


class _Attention(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(x, x, x)


def _linear() -> nn.Module:
    return nn.Linear(768, 768)


CASES = {
    **{
        f"product, {kind}": KernelCase(_linear, (256, 768), 768, kind)
        for kind in ("f32", "f16", "q8_0", "q4_0", "q4_k")
    },
    "1 x 1 convolution": KernelCase(lambda: nn.Conv2d(256, 256, 1), (1, 256, 28, 28), 256),
    "dilated convolution": KernelCase(lambda: nn.Conv1d(128, 128, 7, 1, 9, 3), (1, 128, 2048), 7 * 128),
    "3 x 3, by Winograd": KernelCase(lambda: nn.Conv2d(128, 128, 3, 1, 1), (1, 128, 56, 56), 9 * 128),
    "7 x 7 depthwise": KernelCase(lambda: nn.Conv2d(192, 192, 7, 1, 3, groups=192), (1, 192, 28, 28), 49),
    "attention": KernelCase(_Attention, (1, 6, 1024, 64), 2 * 1024),
}


def _peaks(folder: str) -> Any:
    root, lib, built = Path(__file__).parents[2], library.bundled_folder(), Path(folder, "peak.so")
    flags = ["-O2", "-shared", "-fPIC", "-I", root / "ggml_nd" / "include", "-I", lib / "include"]
    subprocess.run([*compiler(), *flags, Path(__file__).with_suffix(".c"), "-o", built], check=True)
    peaks = ctypes.CDLL(str(built))
    peaks.peak_in_floats.restype = peaks.peak_in_integers.restype = ctypes.c_double
    return peaks


def run(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        peaks = _peaks(folder)
        for threads in arguments.threads:
            print(f"\nbillions of operations a second, on {threads} threads; the peak is one core's times the threads")
            print_row("", ["kernel", "peak", "share"])
            for name, case in ((name, case) for name, case in CASES.items() if arguments.only in name):
                model, x = nn.Sequential(*(case.layer() for _ in range(_LAYERS))).eval(), torch.randn(case.shape)
                ours = ported(model, x, nd.Context(threads=threads, native=True), "cpu", case.weights)
                peak = peaks.peak_in_integers if case.weights.startswith("q") else peaks.peak_in_floats
                own, best = median_seconds([ours, peak], max(arguments.seconds, 1), warm=True)
                rates = [2e-9 * _LAYERS * x.numel() * case.multiply_adds / own, 1e-9 * threads * peak() / best]
                print_row(name, [*rates, rates[0] / rates[1]])
