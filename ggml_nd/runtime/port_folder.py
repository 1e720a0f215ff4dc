"""A port's folder: written whole or not at all, and never over someone's edits."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from ggml_nd.codegen.model.files import FORMAT_VERSION
from ggml_nd.errors import GgmlNdError
from ggml_nd.weights.atomic import write_together

MANIFEST = ".ggml-nd-port.json"


class _Digesting:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._file.write(data)


def _is_as_saved(path: Path, digest: str | None) -> bool:
    if digest is None or not path.is_file():
        return False
    if path.suffix != ".gguf":  # a checkout on Windows changes the ends of lines
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == digest
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            found.update(chunk)
    return found.hexdigest() == digest


def _saved_digests(folder: Path) -> dict[str, str]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        version, digests = int(manifest["version"]), dict(manifest["sha256"])
    except (OSError, ValueError, TypeError, KeyError):
        return {}
    if version > FORMAT_VERSION:
        raise GgmlNdError(f"{folder} holds a port of version {version}, from a later ggml-nd; choose another folder")
    return digests


def require_replaceable(folder: Path, names: Iterable[str], force: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise GgmlNdError(f"{folder} is not a folder")
    saved = _saved_digests(folder)
    present = (name for name in names if os.path.lexists(folder / name))
    if not force and (edited := [name for name in present if not _is_as_saved(folder / name, saved.get(name))]):
        raise GgmlNdError(
            f"{folder} has {', '.join(edited)}, with edits or of your own; --force (force=True) replaces them"
        )


def write_folder(folder: Path, writers: Mapping[str, Callable[[BinaryIO], Any]], force: bool) -> None:
    """Files of other names stay, such as another port's."""
    require_replaceable(folder, writers, force)
    digests = _saved_digests(folder)

    def write(name: str, file: BinaryIO) -> None:
        if name == MANIFEST:
            file.write(json.dumps({"version": FORMAT_VERSION, "sha256": digests}, indent=2).encode() + b"\n")
            return
        writers[name](cast(BinaryIO, digesting := _Digesting(file)))
        digests[name] = digesting.digest.hexdigest()

    write_together(
        {folder / name: partial(write, name) for name in (*writers, MANIFEST)}, may_mix=False, makes_folders=True
    )
