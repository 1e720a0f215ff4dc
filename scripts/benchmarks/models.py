"""Ported models beside PyTorch eager, at batch 1 with random weights: the calls that `port` prints, on its file."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import ggml_nd as nd
from benchmarks.common import optional_torch, print_row, print_summary
from ggml_nd.runtime.saved_port import Port
from ggml_nd.runtime.tuning import median_seconds

MODELS = ("vit_small_patch16_224", "resnet50", "convnext_tiny", "swin_tiny_patch4_window7_224")
_PORTS = {"any": ("any", False), "cpu": ("cpu", False), "native": ("cpu", True)}


def ported(model: Any, image: Any, threads: int, kind: str) -> Callable[[], object]:
    target, native = _PORTS[kind]
    program = nd.from_torch(model, image, ctx=nd.Context(threads=threads, native=native))
    port = Port(program._entries, "model", target, None, False)
    runner, arrays = port.runners(is_narrowed=False)["forward"], [image.numpy()]
    return lambda: runner(arrays, None)


def run(arguments: argparse.Namespace) -> None:
    if (torch := optional_torch()) is None:
        return
    from ggml_nd.tools.port.sources import allow_torchvision

    allow_torchvision()
    import timm

    for threads in arguments.threads:
        torch.set_num_threads(threads)
        print(f"\nspeed over PyTorch eager, on {threads} threads")
        print_row("", ["control", *_PORTS, "PyTorch, ms"])
        rows = {}
        for name in (name for name in MODELS if arguments.only in name):
            model, image = timm.create_model(name).eval(), torch.randn(1, 3, 224, 224)
            eager = torch.no_grad()(lambda model=model, image=image: model(image))
            ours = [ported(model, image, threads, kind) for kind in _PORTS]
            theirs, *others = median_seconds([eager, eager, *ours], max(arguments.seconds, 8))
            rows[name] = [*(theirs / seconds for seconds in others), 1e3 * theirs]
            print_row(name, rows[name])
        print_summary(rows)
