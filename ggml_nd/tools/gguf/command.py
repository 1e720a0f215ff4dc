"""Prints a model's tensors, or writes a changed copy and reports on it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ggml_nd.errors import GgmlNdError
from ggml_nd.patterns.sizes import parse_assignments
from ggml_nd.tools.gguf import changes, rewriting
from ggml_nd.tools.prose import amount, count_of, table
from ggml_nd.weights.atomic import output_path
from ggml_nd.weights.model import GgufModel, read_model
from ggml_nd.weights.true_shapes import file_rejections, rejections, true_shape

_BAR_WIDTH = 40
_BAR_FROM_BYTES = 1 << 26


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _file_rejections(model: GgufModel) -> list[str]:
    return [
        f"{part.path.name}: {reason}" if model.is_split else reason
        for part in model.parts
        for reason in file_rejections(part)
    ]


def print_tensors(model: GgufModel, as_json: bool) -> None:
    first = model.parts[0]
    entries = [(part, entry, true_shape(part, entry, first), rejections(entry)) for part, entry in model.tensors()]
    if as_json:
        tensors = [
            {"name": entry.name, "shape": shape, "ne": entry.ne, "type": entry.dtype.name, "rejected": reasons}
            | ({"file": part.path.name} if model.is_split else {})
            for part, entry, shape, reasons in entries
        ]
        print(json.dumps({"gguf_version": first.version, "rejected": _file_rejections(model), "tensors": tensors}))
        return
    numbers = {part.path: str(number) for number, part in enumerate(model.parts, 1)}
    rows = [["part", "name", "shape", "ne", "type", ""]]
    for part, entry, shape, reasons in entries:
        flag = f"ggml rejects the file: {'; '.join(reasons)}" if reasons else ""
        rows.append(
            [numbers[part.path], _printable(entry.name), str(shape), str(list(entry.ne)), entry.dtype.name, flag]
        )
    print("\n".join(table(rows if model.is_split else [row[1:] for row in rows])))
    for reason in _file_rejections(model):
        print(f"ggml rejects the file: {_printable(reason)}")


class _ProgressBar:
    def __init__(self) -> None:
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total
        if percent != self._shown and total >= _BAR_FROM_BYTES and sys.stderr.isatty():
            bar = f"[{'#' * (_BAR_WIDTH * percent // 100):{_BAR_WIDTH}}] {percent:3}% of {amount(total)}"
            print(f"\r{bar}", end="\n" if done == total else "", file=sys.stderr, flush=True)
        self._shown = percent


class Rearrangement(NamedTuple):
    """The arguments of `gguf rearrange`, as they were typed."""

    pattern: str
    sizes: Sequence[str]
    tensors: Sequence[str]
    rows: Sequence[str]


def write_copy(model: GgufModel, output: str, force: bool, rearrangement: Rearrangement | None) -> None:
    """Copies the model's files with each tensor folded to four dims, and some rearranged."""
    targets = model.paths_for(output_path(output))
    for target in targets:
        if os.path.lexists(target) and not force:
            raise GgmlNdError(f"{target} exists; pass --force to replace it")
    folds, moves = changes.folds(model), {}
    if rearrangement:
        sizes, rows = parse_assignments(rearrangement.sizes), [changes.parse_rows(text) for text in rearrangement.rows]
        moves = changes.rearrangements(model, rearrangement.pattern, sizes, rearrangement.tensors, rows)
    rewriting.write(model, folds | moves, targets, _ProgressBar())

    rearranged = f"rearranged {count_of(len(moves), 'tensor')} and " if moves else ""
    folded = count_of(len(folds.keys() - moves), "tensor")
    files = f"{targets[0]} to {targets[-1].name}" if model.is_split else output
    print(f"wrote {files}: {rearranged}folded {folded}", file=sys.stderr)
    written = read_model(targets[0])
    remaining = [f"{entry.name}: {reason}" for _, entry in written.tensors() for reason in rejections(entry)]
    for reason in [*_file_rejections(written), *remaining][:10]:
        print(f"warning: stock ggml still rejects the file: {_printable(reason)}", file=sys.stderr)
