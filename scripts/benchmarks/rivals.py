"""Native programs beside ONNX Runtime, OpenVINO and PyTorch eager, each called from Python.

The rivals keep their defaults, except for the number of threads and for OpenVINO's precision, which is f32.
They are installed with `pip install onnx onnxruntime openvino`.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic

import ggml_nd as nd
from benchmarks.common import print_row, print_summary
from benchmarks.model_set import MAIN_MODELS, OTHER_MODELS, example
from benchmarks.models import ported
from ggml_nd.runtime.tuning import median_seconds

QUANTIZED = ("vit_small_patch16", "minilm")
_PAUSE = 0.1
Rows = dict[int, dict[str, list[float]]]


def _exported(model: Any, x: Any, folder: str) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), Path(folder, "model.onnx"), dynamo=False, input_names=["x"])
    return Path(folder, "model.onnx")


def _onnx_runtime(path: Path, x: Any, threads: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return partial(onnxruntime.InferenceSession(path, options).run, None, {"x": x.numpy()})


def _open_vino(path: Path, x: Any, threads: int) -> Callable[[], object]:
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return partial(openvino.Core().compile_model(path, "CPU", settings), x.numpy())


def _in_floats(model: Any, x: Any, path: Path, threads: int, seconds: float) -> list[float]:
    """The control, our speed over the fastest rival's, the error in millionths of the largest output, and the times."""
    torch.set_num_threads(threads)
    ours = partial(nd.from_torch(model, x, ctx=nd.Context(threads=threads, native=True)), x.numpy())
    eager = partial(torch.no_grad()(model), x)
    expected = eager().numpy()
    error = np.abs(ours() - expected).max() / np.abs(expected).max()
    contestants = [ours, ours, _onnx_runtime(path, x, threads), _open_vino(path, x, threads), eager]
    control, own, *rivals = median_seconds(contestants, seconds, warm=True, pause=_PAUSE)
    return [control / own, min(rivals) / own, 1e6 * error, *(1e3 * time for time in (own, *rivals))]


def _in_integers(model: Any, x: Any, path: Path, threads: int, seconds: float) -> list[float]:
    quantize_dynamic(path, path.with_stem("int8"))
    ours = ported(model, x, nd.Context(threads=threads, native=True), "cpu", "q8_0")
    contestants = [ours, ours, _onnx_runtime(path.with_stem("int8"), x, threads)]
    control, own, rival = median_seconds(contestants, seconds, warm=True, pause=_PAUSE)
    return [control / own, rival / own, 1e3 * own, 1e3 * rival]


def _table(
    title: str, names: Iterable[str], race: Callable[..., list[float]], heads: list[str], arguments: argparse.Namespace
) -> None:
    rows: Rows = {threads: {} for threads in arguments.threads}
    print(f"\n{title}")
    print_row("", ["control", "speed", *heads])
    for name in (name for name in names if arguments.only in name):
        with tempfile.TemporaryDirectory() as folder:
            model, x = example(name)
            path = _exported(model, x, folder)
            for threads in arguments.threads:
                found = race(model, x, path, threads, max(arguments.seconds, 6))
                rows[threads][name] = found[:2]
                print_row(f"{name}, threads = {threads}", found)
    for threads, own in rows.items():
        if own:
            print(f"threads = {threads}")
            print_summary(own)


def run(arguments: argparse.Namespace) -> None:
    heads = ["error, 1e-6", "ours, ms", "ORT", "OpenVINO", "PyTorch"]
    _table("in f32, over the fastest rival", MAIN_MODELS, _in_floats, heads, arguments)
    _table("other models", OTHER_MODELS, _in_floats, heads, arguments)
    _table("in q8_0, over ONNX Runtime's dynamic int8", QUANTIZED, _in_integers, ["ours, ms", "ORT"], arguments)
