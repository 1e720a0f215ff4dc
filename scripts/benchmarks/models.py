"""Ports of stock calls beside PyTorch eager: the calls that `port` prints, on its file."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import ggml_nd as nd
from benchmarks.common import optional_torch, print_row, print_summary
from ggml_nd.runtime.saved_port import Port
from ggml_nd.runtime.tuning import median_seconds

MODELS = ("vit_small_patch16", "resnet50", "convnext_tiny", "swin_tiny_patch4_window7")
TARGETS = ("any", "cpu")


def ported(model: Any, x: Any, ctx: nd.Context, target: str, weights: str = "f32") -> Callable[[], Any]:
    port = Port(nd.from_torch(model, x, ctx=ctx)._entries, "model", target, weights, False)
    runner, arrays = port.runners(is_narrowed=True)["forward"], [x.numpy()]
    return lambda: runner(arrays, None)[0]


def run(arguments: argparse.Namespace) -> None:
    if (torch := optional_torch()) is None:
        return
    from benchmarks.model_set import example

    for threads in arguments.threads:
        torch.set_num_threads(threads)
        print(f"\nspeed over PyTorch eager, on {threads} threads")
        print_row("", ["control", *TARGETS, "PyTorch, ms"])
        rows = {}
        for name in (name for name in MODELS if arguments.only in name):
            model, image = example(name)
            eager = torch.no_grad()(lambda model=model, image=image: model(image))
            ours = [ported(model, image, nd.Context(threads=threads), target) for target in TARGETS]
            theirs, *others = median_seconds([eager, eager, *ours], max(arguments.seconds, 8))
            rows[name] = [*(theirs / seconds for seconds in others), 1e3 * theirs]
            print_row(name, rows[name])
        print_summary(rows)
