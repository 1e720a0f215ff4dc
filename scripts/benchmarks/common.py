"""The cases, and how results are summed up."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ggml_nd.calls.builders import call
from ggml_nd.calls.node import Node, leaf
from ggml_nd.shapes.dtypes import F32

Case = dict[str, Any]


def cases(table: str, only: str = "") -> list[Case]:
    path = Path(__file__).parents[2] / "tests" / "cases" / f"{table}.json"
    return [case for case in json.loads(path.read_text(encoding="utf-8"))["cases"] if only in case["name"]]


def hand_written(case: Case) -> tuple[Node, Node]:
    """The input and the result of a port's own steps."""
    x = source = leaf(F32, case["in_ne"])
    for step in case["steps"]:
        x = call(step["op"], [x], *(tuple(step[key]) for key in ("ne", "axes") if key in step))
    return source, x


@cache
def optional_torch() -> ModuleType | None:
    try:
        import torch
    except ImportError:
        print("PyTorch is not installed, so it is left out")
        return None
    return torch


def clock_for(threads: int) -> Callable[[], float]:
    """One thread is timed by its own use of the CPU, which leaves out the turns of other processes."""
    return time.thread_time if threads == 1 else time.perf_counter


def print_row(name: str, values: Sequence[float | str]) -> None:
    cells = (f"{value:>12}" if isinstance(value, str) else f"{value:12.2f}" for value in values)
    print(f"{name:36}{''.join(cells)}", flush=True)


def print_summary(rows: Mapping[str, Sequence[float]]) -> None:
    columns = list(zip(*rows.values()))
    print_row(f"geometric mean of {len(rows)}", [statistics.geometric_mean(column) for column in columns])
    print_row("least", [min(column) for column in columns])
