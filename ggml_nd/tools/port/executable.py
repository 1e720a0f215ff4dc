"""A saved port, built with the C compiler against our own ggml, and run."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggml_nd.errors import GgmlNdError
from ggml_nd.runtime import library
from ggml_nd.runtime.memory import Array, contiguous
from ggml_nd.runtime.replays import ExampleCall
from ggml_nd.runtime.workspace import as_stored
from ggml_nd.shapes.dtypes import I32, dtype_of
from ggml_nd.weights.model import read_model
from ggml_nd.weights.streaming import Pending, write_gguf
from ggml_nd.weights.true_shapes import true_shape

CALLS, INPUT_NAMES = "ggml_nd.calls", "ggml_nd.input_names"


def numbered_tensors(stem: str, arrays: Sequence[Array]) -> list[Pending]:
    """As `main` reads them."""

    def one(place: int, array: Array) -> Pending:
        stored = array.astype("f4", copy=False) if array.dtype.kind == "f" else as_stored(array, I32).view("i4")
        return Pending(f"{stem}.{place}", dtype_of(stored.dtype), stored.shape, lambda: [contiguous(stored)])

    return [one(*pair) for pair in enumerate(arrays)]


def listed_calls(calls: Sequence[ExampleCall]) -> tuple[dict[str, Any], list[Pending]]:
    """The keys and the tensors from which `main` makes these calls."""
    tensors = [x for number, call in enumerate(calls) for x in numbered_tensors(f"call.{number}.input", call.arrays)]
    return {CALLS: [call.entry for call in calls]}, tensors


def _run(command: Sequence[object]) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise GgmlNdError("\n".join(done.stderr.strip().splitlines()[:4]) or f"it ended with status {done.returncode}")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


class Executable:
    def __init__(self, folder: Path, name: str, scratch: Path, is_native: bool) -> None:
        self._weights, self._scratch, lib = folder.resolve() / f"{name}.gguf", scratch, library.bundled_folder()
        sources = [folder.resolve() / "main.c", folder.resolve() / f"{name}.c"]
        flags = ["-O2" if is_native else "-O0", "-I", lib / "include", "-L", lib, f"-Wl,-rpath,{lib}"]
        _run([*compiler(), *flags, *sources, "-lggml_nd_native", "-lm", "-o", scratch / "main"])

    def _run(self, keys: Mapping[str, Any], tensors: Sequence[Pending]) -> dict[str, Array]:
        given, results = self._scratch / "in.gguf", self._scratch / "out.gguf"
        with given.open("wb") as file:
            write_gguf(file, keys, tensors)
        _run([self._scratch / "main", self._weights, given, results])
        return {
            entry.name: np.frombuffer(part.bytes_of(entry), entry.dtype.carrier).reshape(true_shape(part, entry)).copy()
            for part, entry in read_model(results).tensors()
        }

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self._run({}, numbered_tensors("input", inputs)).values())

    def on_calls(self, calls: Sequence[ExampleCall]) -> list[list[Array]]:
        """For each call, its outputs and then the inputs that it has written."""
        found: list[list[Array]] = [[] for _ in calls]
        for name, array in self._run(*listed_calls(calls)).items():
            found[int(name.split(".")[1])].append(array)
        return found
