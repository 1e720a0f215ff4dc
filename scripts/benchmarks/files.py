"""gguf fold and gguf rearrange on a 4 GB file, against cp. Needs Linux, and 8 GB in the temporary folder."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import print_row

_SHAPE, _TENSORS, _ROUNDS = (64, 128, 2, 16, 128), 60, 7  # 67 MB each in f16


def _write(path: Path) -> None:
    writer, data = gguf.GGUFWriter(path, "benchmark"), np.ones(_SHAPE, np.float16)
    for index in range(_TENSORS):
        writer.add_tensor(f"blk.{index}.weight", data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _measure(command: list[str], output: Path) -> tuple[float, float]:
    """Seconds, and the most private memory seen, in MB."""
    os.sync()
    start, private = time.perf_counter(), 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            private = max([private, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.01)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    output.unlink()
    return seconds, private * 1024 / 1e6


def run(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.gguf"), Path(folder, "out.gguf")
        _write(source)
        files, ours = [str(source), str(output)], [sys.executable, "-m", "ggml_nd", "gguf"]
        commands = {
            "cp": ["cp", "--reflink=never", *files],
            "cp, as a control": ["cp", "--reflink=never", *files],
            "fold": [*ours, "fold", *files],
            "rearrange all, whole rows": [*ours, "rearrange", *files, "a b c d e -> a c b d e", "--tensor", "*"],
            "rearrange all, single elements": [*ours, "rearrange", *files, "a b c d e -> a e c d b", "--tensor", "*"],
        }
        rounds = [[_measure(command, output) for command in commands.values()] for _ in range(_ROUNDS)]
        print(f"\nA file of {source.stat().st_size / 1e9:.1f} GB, in {_TENSORS} tensors")
    print_row("", ["seconds", "over cp", "private MB"])
    medians = [statistics.median(seconds for seconds, _ in column) for column in zip(*rounds)]
    for name, median, column in zip(commands, medians, zip(*rounds)):
        print_row(name, [median, median / medians[0], max(private for _, private in column)])
