"""Measures ggml-nd side by side with what it replaces. Run it with nothing else busy.

Contestants stay alive and run in turn, and each figure is a ratio of medians. Every table has a control: a baseline
raced against itself.
"""

from __future__ import annotations

import argparse
import importlib
from pathlib import Path

PARTS = (
    "plans",
    "planning",
    "kernel",
    "accelerate",
    "threads",
    "tensor",
    "large_graphs",
    "models",
    "rivals",
    "peak",
    "files",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cpu", help="for the parts plans and tensor")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.4, help="for each race")
    parser.add_argument("--only", default="", help="only the cases whose name contains this")
    parser.add_argument("--chart", type=Path, help="where the part kernel draws its results; needs matplotlib")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}")
    for part in arguments.parts or PARTS:
        importlib.import_module(f"benchmarks.{part}").run(arguments)


if __name__ == "__main__":
    main()
