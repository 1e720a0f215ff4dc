"""ggml-nd gguf"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from ggml_nd.emit.text import amount, count_of, table
from ggml_nd.errors import GgmlNdError
from ggml_nd.notation.sizes import parse_assignments
from ggml_nd.weights import rewriting
from ggml_nd.weights.header import Header, read_header
from ggml_nd.weights.true_shapes import file_rejections, refuse_shard, rejections, true_shape

_BAR_WIDTH = 40
_BAR_FROM_BYTES = 1 << 26


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _list(header: Header, as_json: bool) -> None:
    entries = [(entry, true_shape(header, entry), rejections(entry)) for entry in header.entries]
    if as_json:
        tensors = [
            {"name": entry.name, "shape": shape, "ne": entry.ne, "type": entry.dtype.name, "rejected": reasons}
            for entry, shape, reasons in entries
        ]
        print(json.dumps({"gguf_version": header.version, "rejected": file_rejections(header), "tensors": tensors}))
        return
    rows = [["name", "shape", "ne", "type", ""]]
    for entry, shape, reasons in entries:
        flag = f"ggml rejects the file: {'; '.join(reasons)}" if reasons else ""
        rows.append([_printable(entry.name), str(shape), str(list(entry.ne)), entry.dtype.name, flag])
    print("\n".join(table(rows)))
    for reason in file_rejections(header):
        print(f"ggml rejects the file: {_printable(reason)}")


class _ProgressBar:
    def __init__(self) -> None:
        self._shown = -1

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total
        if percent != self._shown and total >= _BAR_FROM_BYTES and sys.stderr.isatty():
            bar = f"[{'#' * (_BAR_WIDTH * percent // 100):{_BAR_WIDTH}}] {percent:3}% of {amount(total)}"
            print(f"\r{bar}", end="\n" * (done == total), file=sys.stderr, flush=True)
        self._shown = percent


def run(arguments: argparse.Namespace) -> int:
    header = read_header(arguments.file)
    if arguments.action == "ls":
        _list(header, arguments.json)
        return 0
    refuse_shard(header)
    if arguments.output.endswith(os.sep) or os.path.isdir(arguments.output):
        raise GgmlNdError(f"{arguments.output} names a folder, and OUT must be a file")
    if os.path.lexists(arguments.output) and not arguments.force:
        raise GgmlNdError(f"{arguments.output} exists; pass --force to replace it")
    folds, moves = rewriting.folds(header), {}
    if arguments.action == "rearrange":
        moves = rewriting.rearrangements(
            header, arguments.pattern, parse_assignments(arguments.sizes), arguments.tensor
        )
    rewriting.write(header, folds | moves, Path(arguments.output), _ProgressBar())

    rearranged = f"rearranged {count_of(len(moves), 'tensor')} and " if moves else ""
    folded = count_of(len(folds.keys() - moves), "tensor")
    print(f"wrote {arguments.output}: {rearranged}folded {folded}", file=sys.stderr)
    written = read_header(arguments.output)
    remaining = [f"{entry.name}: {reason}" for entry in written.entries for reason in rejections(entry)]
    for reason in [*file_rejections(written), *remaining][:10]:
        print(f"warning: stock ggml still rejects the file: {_printable(reason)}", file=sys.stderr)
    return 0
