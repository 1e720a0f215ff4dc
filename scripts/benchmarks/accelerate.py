"""ggml_nd_accelerate on a decoder of images and one of videos, compiled as a port would compile it."""

from __future__ import annotations

import argparse
import os
import shlex
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import print_row
from ggml_nd.runtime import library

_ROOT = Path(__file__).parents[2]
_DECODERS = {"image": (16, 128), "video": (6, 96)}  # the latent's side, and the last stage's channels
_ROUNDS = 3


def _compiled(folder: str) -> Path:
    program, ggml = Path(folder, "decoder"), library.bundled_folder()
    compiler = shlex.split(os.environ.get("CC", "cc"))
    sources = ["-I", _ROOT / "ggml_nd" / "include", "-I", ggml / "include", _ROOT / "tests" / "c" / "decoder_test.c"]
    libraries = ["-L", ggml, "-lggml_nd_native", "-lm", f"-Wl,-rpath,{ggml}"]
    subprocess.run([*compiler, "-O2", *sources, "-o", program, *libraries], check=True)
    return program


def run(arguments: argparse.Namespace) -> None:
    print("\nDecoders with and without ggml_nd_accelerate, whose bytes are compared")
    print_row("", ["control", "nodes taken", "stock, ms", "ours, ms", "speed"])
    with tempfile.TemporaryDirectory() as folder:
        program = _compiled(folder)
        for kind in (kind for kind in _DECODERS if arguments.only in kind):
            for threads in arguments.threads:
                command = map(str, (program, kind, "allocator", *_DECODERS[kind], threads, _ROUNDS))
                taken, *times = subprocess.check_output(list(command), text=True).split()
                stock, ours, control = (statistics.median(map(float, times[turn::3])) for turn in range(3))
                print_row(
                    f"{kind}, threads = {threads}", [stock / control, taken, 1e3 * stock, 1e3 * ours, stock / ours]
                )
